"""The front of the broker: its settings, its supervisor, its router and its command line.

May import every other package of the distribution. `front` and `router` see only `workers.api`.
"""
