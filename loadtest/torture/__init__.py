"""`make torture`: `traffic` while a `single` node or a `cluster` is hurt, and a check of every ack.

The seed fixes the faults and the records, though not how they interleave.
"""
