"""A worker's calls to the owners of other partitions. They go through its front."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar

from tailrace import _wire as wire
from tailrace._errors import BrokerUnavailableError
from workers.api.link import NO_TICKET, Body, PeerRequest, Reply

Answer = TypeVar("Answer", bound=wire.Body)

PATIENCE_SECONDS = 10.0


class Peers:
    def __init__(self) -> None:
        self._send: Callable[[int, Body], None] | None = None
        self._tickets = itertools.count(NO_TICKET + 1)
        self._calls: dict[int, asyncio.Future[Reply]] = {}

    @property
    def attached(self) -> bool:
        return self._send is not None

    def attach(self, send: Callable[[int, Body], None]) -> None:
        self._send = send

    def detach(self) -> None:
        self._send = None
        for ticket in list(self._calls):
            self.settle(ticket, wire.Error.of(BrokerUnavailableError("the router is restarting")))

    def settle(self, ticket: int, reply: Reply) -> None:
        if (call := self._calls.pop(ticket, None)) and not call.done():
            call.set_result(reply)

    async def call(self, request: PeerRequest, kind: type[Answer]) -> Answer:
        """Any of these may be repeated, so one that fails need not say whether it took effect."""
        if self._send is None:
            raise BrokerUnavailableError("the router is restarting")
        ticket = next(self._tickets)
        call = self._calls[ticket] = asyncio.get_running_loop().create_future()
        try:
            self._send(ticket, request)
            async with asyncio.timeout(PATIENCE_SECONDS):
                reply = await call
        except TimeoutError:
            raise BrokerUnavailableError("another worker does not answer") from None
        finally:
            self._calls.pop(ticket, None)
        if isinstance(reply, wire.Error):
            raise reply.exception()
        assert isinstance(reply, kind)
        return reply
