"""Several machines. docs/cluster.md has the guarantees and the formats.

Ordering is apart from storage. A log's `sequencer` gives out offsets and sends each batch down a
`stream` to a copyset from the `fleet`. Each `member` keeps its copies as ordinary segments. The
`listing` in etcd says which segments there are. `takeover`, `reading` and `repair` work on that.
All of these do no I/O but through `ports`, so the tests run them in a simulated world.

`owned`, `partition`, `ephemeral`, `peers`, `operations` and `shelf` fit that to the seams of a
single node, by a `view` of etcd. The `caretaker` starts repairs, and the `sweeper` drops copies.

The rest is the real world: `etcd`, the `network`, the `copies` on this disk, and a node's
`identity`, `joining`, `founding` and `presence`. `service` puts a worker's share together.

A comment that starts with ★ marks a rule that looks optional and is not.
"""
