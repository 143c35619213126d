"""All of a broker but its workers: the supervisor, the fronts, the metrics and the command line.

May import every other package of the distribution. Of the workers, `front`, `router` and `kafka`
see only `workers.api`.
"""
