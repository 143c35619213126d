"""A message channel between two processes, in shared memory. It knows nothing of brokers.

`layout` draws the bytes, `ring` moves messages one way through `atomics`, `channel` pairs two rings
and adds waiting, and `spin` says when to wait. `overwriting` is another ring, for one thread.
Imports no other package of this project.
"""
