"""The ROUTER socket: it takes requests apart, and sends replies without ever blocking."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import zmq

from broker.front.account import Account
from broker.router.gate import Gate
from tailrace import _wire as wire
from tailrace._client.sockets import MORE, NOBLOCK, receive_message
from tailrace._errors import ProtocolError
from tailrace._limits import KIB, MAX_RECORD_BYTES
from workers.api import link

Submit = Callable[[Account, int, link.Request, list[memoryview]], None]

_MAX_FRAME_BYTES = 2 * MAX_RECORD_BYTES
"""ZeroMQ hangs up past this, without a reply. It is above our limits, so those give errors."""
_RECEIVE_QUEUE_MESSAGES = 4
"""For each client. Under a flood, every further one takes 10 MB for a thousand clients."""
_SEND_QUEUE_MESSAGES = 1024
_TRACKED_BYTES = 16 * KIB
"""A reply of this size is counted until it has left. The send queue bounds the smaller ones."""
_MESSAGES_PER_TURN = 64
_LINGER_MS = 1000


class Listener:
    """`on_message` is told the size of each request and each reply.

    The nodes of a cluster share one key, so a connection that has this broker's own is a node's.
    """

    def __init__(
        self,
        url: str,
        on_message: Callable[[int], None],
        secret_key: bytes | None,
        admits: Callable[[str], bool],
        in_cluster: bool,
    ) -> None:
        self._decode = link.decode_request if in_cluster else wire.decode_request
        self._node_key = zmq.curve_public(secret_key).decode() if secret_key and in_cluster else ""
        self._on_message = on_message
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.linger = 0
        socket.router_mandatory = True
        socket.maxmsgsize = _MAX_FRAME_BYTES
        socket.rcvhwm, socket.sndhwm = _RECEIVE_QUEUE_MESSAGES, _SEND_QUEUE_MESSAGES
        socket.backlog = 1024
        socket.tcp_keepalive = 1
        socket.ipv6 = url.startswith("tcp://[")
        self.gate = (
            Gate(socket, secret_key, lambda key: key == self._node_key or admits(key))
            if secret_key
            else None
        )
        socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        self.url = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._accounts: dict[bytes, Account] = {}
        self._unsent: dict[Account, deque[tuple[zmq.MessageTracker, int]]] = {}

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self, submit: Submit) -> bool:
        """Pass on some requests. Only after this returns False may the caller sleep."""
        for count in range(_MESSAGES_PER_TURN):
            frames = receive_message(self._socket)
            if frames is None:
                return count > 0
            self._on_message(sum(map(len, frames)))
            address = bytes(frames[0])
            account = self._accounts.get(address)
            key = str(cast(zmq.Frame, frames[1].obj).get("User-Id")) if self.gate else None
            if account is None or account.key != key:
                account = self._accounts[address] = Account(
                    address, key, is_node=key == self._node_key
                )
            elif account.unsent_bytes:
                self._count_sent(account)
            request_id, request = self._decode(frames[1])
            # Without keys, every client has every right anyway.
            account.is_node |= not self.gate and isinstance(request, link.PeerRequest)
            # ZeroMQ's own ids start with a zero. Under a chosen one, a later connection with any
            # key would get the replies that this one had left behind.
            if self.gate and address[0]:
                request = wire.Error.of(ProtocolError("with keys, do not set a routing id"))
            if isinstance(request, wire.Error):
                self.deliver(account, request_id, request, ())
            else:
                submit(account, request_id, request, frames[2:])
        return True

    def deliver(
        self, account: Account, request_id: int, reply: wire.Body, payloads: Sequence[memoryview]
    ) -> None:
        frames: list[wire.Payload] = [wire.encode_header(request_id, reply), *payloads]
        self._on_message(size := sum(map(len, frames)))
        try:
            self._socket.send(account.address, MORE)
        except zmq.ZMQError as cause:
            # It has gone, or has not read in a very long time. If it comes back, a ping tells it.
            if cause.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return
            raise
        # Frames leave in order, so the last one with bytes in it stands for them all.
        tracked = (
            max(n for n, frame in enumerate(frames) if frame) if size >= _TRACKED_BYTES else -1
        )
        for number, frame in enumerate(frames):
            flags = NOBLOCK if number == len(frames) - 1 else MORE
            if number == tracked:
                lent = zmq.Frame(frame, track=True, copy=False)
                self._socket.send(lent, flags)
                assert lent.tracker
                self._unsent.setdefault(account, deque()).append((lent.tracker, size))
                account.unsent_bytes += size
            else:
                self._socket.send(frame, flags, copy=len(frame) < zmq.COPY_THRESHOLD)
        if account.unsent_bytes:
            self._count_sent(account)

    def _count_sent(self, account: Account) -> None:
        unsent = self._unsent[account]
        while unsent and unsent[0][0].done:
            account.unsent_bytes -= unsent.popleft()[1]
        if not unsent:
            del self._unsent[account]

    def sweep(self) -> None:
        """Forget the clients that have nothing in flight: ZeroMQ does not say when one has gone."""
        for account in list(self._unsent):
            self._count_sent(account)
        self._accounts = {
            address: account
            for address, account in self._accounts.items()
            if account.unsent_bytes or not account.idle
        }

    def close(self) -> None:
        self._socket.close(_LINGER_MS)
        if self.gate:
            self.gate.close()
        self._context.term()
