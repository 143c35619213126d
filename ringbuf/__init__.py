"""A message channel between two processes, in shared memory. It knows nothing of brokers.

`layout` draws the bytes, `ring` moves messages one way, and `channel` pairs two rings and adds
waiting. Imports no other package of this project.
"""
