"""A log's files on this disk. docs/storage.md describes their formats.

`store` is the way in: it makes, writes, syncs and reads a partition's `segment`s. A segment is a
`.log` file of batches and an `index`. `manifest` lists the segments, `watermark` says how far the
last one is known to be synced, and `recovery` finds its end after a crash. `reader` finds offsets
and times, and steps over `damage`. `files` bounds the descriptors and mappings of them all.
`syncing` makes a round durable, through a `journal` if it is wide, which `replay` puts back after a
crash. `folders` keeps the manifests and the disk's room. `offline` reads it all without a broker.
"""
