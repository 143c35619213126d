"""The partitions that a worker owns, and the rules about their offsets.

`base` is what every partition does, with its `epochs` and `producers`. An `ephemeral` one keeps its
records in a ring, and a `segmented` one in segments, which `on_disk` holds for a single node.
`owned` is the set of them, and ends each round.
"""
