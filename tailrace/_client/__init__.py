"""The clients: one core without I/O, under a blocking driver and an asyncio one.

The core is `session`; `admin` and `group_admin`; `producer` with `delivery` and `transactions`; and
`consumer` with `fetcher`, which `group_consumer` and `membership` extend. It puts messages in the
session's outbox, and is told of the replies. A call that has to wait is a *script*: a generator
that yields the time until which it can wait, and is resumed by then or on any news.

A driver (`thread_driver`, `loop_driver`) runs scripts and moves messages through `sockets`. The
public classes in `blocking` and `tailrace.aio` only pair a core with a driver.
"""
