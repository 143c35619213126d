"""Consumer groups: who reads which partition, and how far each group has got.

`coordinator`, with `members`, `offsets` and `assignor`, is a state machine that is given the time
and a log to append to. `host` runs one on a worker's loop.
"""
