"""What the coordinators of groups and of transactions stand on: their logs, and their peers."""
