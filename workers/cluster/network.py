"""A worker's connections to the nodes' routers, and the probes that tell its fleet who answers.

A request for this node's own copies does not leave the process.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tailrace import _wire as wire
from tailrace._client.keys import ClientKeys
from tailrace._client.loop_driver import LoopDriver
from tailrace._client.session import OnReply, Session, as_error
from tailrace._errors import BrokerUnavailableError, OutcomeUnknownError, TailraceError
from tailrace._limits import MIB
from tailrace._wire import Payload
from workers.api import link
from workers.api.copies import AppendCopies, AppendPart, CopyRequest, Probe, Vitals
from workers.api.roster import Node
from workers.cluster.fleet import Fleet
from workers.cluster.member import Member
from workers.cluster.ports import Answer, OnAppended

PROBE_SECONDS = 0.25
_SILENT_PROBES, _RESET_PROBES = 3, 12
"""After so many periods without an answer a node is silent, and then its socket is replaced."""
_CALL_SECONDS = 5.0
_REQUEST_BYTES, _REQUEST_PARTS = MIB, 1024


class _Append(NamedTuple):
    part: AppendPart
    batches: Payload
    on_reply: OnAppended


class Network:
    """`commit_soon` has `flush` called, and this node's copies synced."""

    def __init__(
        self,
        fleet: Fleet,
        member: Member,
        keys: ClientKeys | None,
        commit_soon: Callable[[], None],
    ) -> None:
        self._fleet = fleet
        self._member = member
        self._commit_soon = commit_soon
        self._session = Session(wire.DEFAULT_URL, keys=keys, decode=link.decode_reply)
        self._driver = LoopDriver(self._session, self._session.advance)
        self._appends: defaultdict[str, list[_Append]] = defaultdict(list)
        self._calls = defaultdict[str, set[asyncio.Future[Answer | TailraceError]]](set)
        self._probed: dict[str, int] = {}
        """For how many periods each URL has owed an answer."""
        self._urls: set[str] = set()

    def _post(
        self, url: str, request: link.Request, payloads: Sequence[Payload], on_reply: OnReply
    ) -> None:
        self._urls.add(url)
        self._session.reach(url)
        self._session.send(url, request, payloads, on_reply)

    def _answering(self, directory: str) -> Node:
        node = self._fleet.node(directory)
        if node is None or not self._fleet.vitals(directory):
            raise BrokerUnavailableError(f"{self._fleet.name(directory)} does not answer")
        return node

    # Appends

    def append(self, part: AppendPart, batches: Payload, on_reply: OnAppended) -> None:
        self._appends[part.directory].append(_Append(part, batches, on_reply))
        self._commit_soon()

    def flush(self) -> None:
        """The others' go first, so that they sync while this node does."""
        appends, self._appends = self._appends, defaultdict(list)
        own = appends.pop(self._fleet.own, [])
        for directory, waiting in appends.items():
            node, start, size = self._fleet.node(directory), 0, 0
            for stop, each in enumerate(waiting, 1):
                size += len(each.batches)
                if size >= _REQUEST_BYTES or stop - start >= _REQUEST_PARTS or stop == len(waiting):
                    self._send_appends(node, waiting[start:stop])
                    start, size = stop, 0
        if appends:
            self._driver.pump()
        for each in own:
            self._member.append(*each)

    def _send_appends(self, node: Node | None, appends: list[_Append]) -> None:
        def on_reply(reply: wire.Body | TailraceError, _: object) -> None:
            errors: Sequence[TailraceError | None]
            if isinstance(reply, wire.Produced):
                errors = [part.error.exception() if part.error else None for part in reply.parts]
            else:
                errors = [as_error(reply)] * len(appends)
            for callback, error in zip(callbacks, errors, strict=True):
                callback(error)

        callbacks = [each.on_reply for each in appends]
        if node and node.url:
            request = AppendCopies([each.part for each in appends])
            self._post(node.url, request, [each.batches for each in appends], on_reply)
        else:
            on_reply(BrokerUnavailableError("it has left the cluster"), ())

    # Calls

    async def call(self, request: CopyRequest, payload: Payload = b"") -> Answer:
        if request.to.directory == self._fleet.own:
            return await self._member.answer(request, payload)
        return await self.ask(request.to.directory, request, [payload])

    async def ask(
        self,
        directory: str,
        request: link.Request,
        payloads: Sequence[Payload] = (),
        seconds: float = _CALL_SECONDS,
    ) -> Answer:
        """It fails early if the node stops answering its probes."""
        node = self._answering(directory)
        call: asyncio.Future[Answer | TailraceError] = asyncio.get_running_loop().create_future()

        def on_reply(reply: wire.Body | TailraceError, frames: list[memoryview]) -> None:
            if not call.done():
                found = isinstance(reply, link.Reply)
                call.set_result(Answer(reply, *frames) if found else as_error(reply))  # type: ignore[arg-type]

        self._calls[node.url].add(call)
        try:
            self._post(node.url, request, payloads, on_reply)
            self._driver.nudge()
            await asyncio.wait([call], timeout=seconds)
        finally:
            self._calls[node.url].discard(call)
        outcome = call.result() if call.done() else _no_answer(node)
        if isinstance(outcome, TailraceError):
            raise outcome
        return outcome

    # Probes

    def probe(self, nodes: list[Node], *, counted: bool = True) -> None:
        """To be called each PROBE_SECONDS. Periods are counted, so a pause here blames nobody."""
        for url in self._urls - {node.url for node in nodes}:
            self._urls.remove(url)
            self._session.drop(url)
        for node in (node for node in nodes if node.url):
            if node.url not in self._probed:
                self._probed[node.url] = 0
                self._post(node.url, Probe(), (), functools.partial(self._on_vitals, node))
            elif counted:
                self._probed[node.url] += 1
                self._fleet.note_late(node.directory)
                if self._probed[node.url] >= _RESET_PROBES:
                    self._session.drop(node.url)
                elif self._probed[node.url] >= _SILENT_PROBES:
                    self._note_silent(node)
        self._driver.nudge()

    def _on_vitals(self, node: Node, reply: wire.Body | TailraceError, _: object) -> None:
        del self._probed[node.url]
        if isinstance(reply, Vitals):
            self._fleet.note(node.directory, reply)
        else:
            self._note_silent(node)

    def _note_silent(self, node: Node) -> None:
        self._fleet.note(node.directory, None)
        for call in self._calls[node.url]:
            if not call.done():
                call.set_result(_no_answer(node))

    def close(self) -> None:
        self._driver.close("the worker is stopping")


def _no_answer(node: Node) -> TailraceError:
    return OutcomeUnknownError(f"node {node.id} does not answer")
