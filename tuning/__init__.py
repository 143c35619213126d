"""Fits the broker to its host. Imports neither `broker` nor `workers`."""
