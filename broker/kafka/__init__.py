"""The Kafka gateway: a second front, which speaks Kafka's protocol.

It only translates. Each call becomes requests to `broker.front`, so logs, offsets, transactions and
rights have the same rules as for Tailrace's own clients. `apis.py` lists the calls.
"""
