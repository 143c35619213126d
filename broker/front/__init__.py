"""What every front does, whatever protocol it speaks: routing, credit, and surviving workers.

A front never looks at a record, and never waits on a disk, a worker or a client. Of the workers it
sees only `workers.api`.
"""
