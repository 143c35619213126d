"""The partitions that a worker owns, and the rules about their offsets.

`base` is what every partition does. `on_disk` keeps its records in segments, and `ephemeral` in a
ring. `owned` is the set of them, and ends each round.
"""
