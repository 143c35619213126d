"""Several machines. docs/cluster.md has the guarantees and the formats.

Ordering is apart from storage. A log's `sequencer` gives out offsets and sends each batch down a
`stream` to a copyset from the `fleet`. Each `member` keeps its copies as ordinary segments. The
`listing` in etcd says which segments there are. `takeover`, `reading` and `repair` work on that.
All of these do no I/O but through `ports`, so the tests run them in a simulated world.

The rest is the real world: `etcd`, a `view` of it, the `network`, the `copies` on this disk, and a
node's `joining`, `founding` and `presence`. `service` puts a worker's share together, and `owned`,
`partition`, `peers`, `operations` and `shelf` fit it to the seams of a single node.

A comment that starts with ★ marks a rule that looks optional and is not.
"""
