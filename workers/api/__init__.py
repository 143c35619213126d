"""What the fronts and the supervisor share with the workers. Imports no other part of `workers`."""
