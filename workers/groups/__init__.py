"""Consumer groups: who reads which partition, and how far each group has got.

`coordinator`, with `members`, `offsets` and `assignor`, is a state machine that is given the time
and a log to append `entries` to. It hands Kafka's clients to `classic_groups`, each of which is a
`classic` group. `host` runs a coordinator on a worker's loop.
"""
