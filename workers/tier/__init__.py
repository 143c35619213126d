"""Keeps partitions' logs in a bucket. docs/tiering.md describes its formats and its rules.

`bucket` is the way to the object store, and `documents` and `ledger` are the manifests there and on
this disk. A partition's `remote` is a list of ranges, each read as a `segment` through the `cache`.
Each worker's `service` takes turns to `upload` and `merge` through a `packer`, to publish its
`shelf` and to `collect`, as far as `ownership` allows.
`restore` makes a data directory from the manifests.
"""
