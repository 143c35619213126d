"""Prometheus metrics and health, served by the supervisor from the board and its own state."""
