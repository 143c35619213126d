"""What one client has in flight. A ROUTER cannot pause one peer, so past a limit it is refused."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tailrace import _wire as wire
from tailrace._errors import OverloadedError
from tailrace._limits import CREDIT_BYTES, MIB, format_bytes

MAX_UNSENT_BYTES = 16 * MIB
"""Of answers that a client has not read. Past it, that client is refused until it reads."""

_NODE_FACTOR = 16

Deliver = Callable[["Account", int, wire.Body, Sequence[memoryview]], None]


class Account:
    def __init__(self, address: bytes, key: str | None = None, *, is_node: bool = False) -> None:
        self.address = address
        """What the front's transport knows the client by."""
        self.key = key
        """What it has proved to be its own: a public key, or a password's `login_key`."""
        self.is_node = is_node
        """A worker, here or on another node. Those bound themselves, and have every right."""
        self.pending: dict[object, int] = {}
        """The request id of each call that is not answered yet."""
        self.unsent_bytes = 0
        """Kept by the transport."""
        self._charged: defaultdict[int, int] = defaultdict(int)
        self._counts: defaultdict[tuple[int, type], int] = defaultdict(int)
        """Of the requests in flight, by worker and kind."""

    @property
    def idle(self) -> bool:
        return not self.pending and not any(self._charged.values())

    def charge(self, worker: int, kind: type, cost_bytes: int, congested: bool) -> None:
        """Take credit, or raise. A worker that is behind takes one request of each kind.

        So a parked heartbeat does not keep a light consumer from fetching and committing.
        """
        charged = self._charged[worker]
        if congested and not self.is_node and self._counts[worker, kind]:
            raise OverloadedError(f"worker {worker} is behind; wait for its answers")
        if charged and not self.is_node and charged + cost_bytes > CREDIT_BYTES:
            limit = format_bytes(CREDIT_BYTES)
            raise OverloadedError(
                f"over the credit of {limit} at worker {worker}; wait for answers"
            )
        self._charged[worker] = charged + cost_bytes
        self._counts[worker, kind] += 1

    def refund(self, worker: int, kind: type, cost_bytes: int) -> None:
        self._counts[worker, kind] -= 1
        self._charged[worker] -= cost_bytes

    def check_reading(self) -> None:
        if self.unsent_bytes > MAX_UNSENT_BYTES * (_NODE_FACTOR if self.is_node else 1):
            raise OverloadedError(f"{format_bytes(self.unsent_bytes)} of answers wait to be read")
