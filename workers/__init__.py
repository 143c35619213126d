"""The back of the broker: the processes that own partitions, and every rule about logs.

May import `ringbuf` and `tailrace`. Fronts import only `workers.api`.
"""
