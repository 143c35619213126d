"""Splits each request among the workers that own its parts, and answers when they have."""

import heapq
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import msgspec

from broker.front.account import Account, Deliver
from broker.front.calls import Aligned, AlignedCall, Call, FetchCall, InfoCall, ListCall, LookupCall
from broker.front.directory import Directory
from broker.front.rights import Rights
from broker.front.standing import Standing
from broker.front.tally import Tally
from tailrace import _wire as wire
from tailrace._client.arguments import topic_name
from tailrace._errors import (
    AuthenticationError,
    BrokerUnavailableError,
    InvalidArgumentError,
    NotAuthorizedError,
    OutcomeUnknownError,
    ProtocolError,
    RecordTooLargeError,
    TailraceError,
)
from tailrace._limits import MAX_FETCH_BYTES, MAX_REQUEST_BYTES, MIB, format_bytes
from tailrace._values import WorkerInfo
from workers.api import kafka
from workers.api.board import ROUTER_SLOT, Board, slot_of
from workers.api.copies import AppendCopies, CopyRequest, Probe
from workers.api.extents import Extent, Mappings
from workers.api.link import (
    NO_TICKET,
    Body,
    CopiesChanged,
    Hurry,
    Inquire,
    Link,
    ListLogs,
    PeerRequest,
    Relayed,
    Reply,
    Request,
)
from workers.api.reports import FrontReport
from workers.api.roster import Roster
from workers.api.settings import BrokerSettings
from workers.api.topics import Catalog, coordinator_for

_MAX_BACKLOG_BYTES = 64 * MIB
"""Of requests that wait for room in the rings, shared out among the workers."""
_MAX_QUEUED_REQUESTS = 1024
"""At one worker, beside those that it parks. They bound the wait of a light client."""
_PARKING = wire.Fetch | kafka.Parking | Relayed
_ABOUT_THIS_NODE = (wire.GetInfo, wire.GetReports, wire.GetCluster)
_STRAGGLER_SECONDS = 0.05
"""How long a fetch that has news waits for its other workers."""
_INFO_SECONDS = 1.0
_MAPPINGS = 64
_LENT_PER_REPLY = 16
"""More mapped ranges than this are copied, since each holds a descriptor until it is sent."""


class _Share(NamedTuple):
    """What one worker was asked for one call."""

    call: Call
    indexes: Sequence[int]
    kind: type
    cost_bytes: int
    sent_at: float


class _PeerAccount(Account):
    """Of a worker that calls the others."""

    def __init__(self, link: Link) -> None:
        super().__init__(b"", is_node=True)
        self.link = link


class Front:
    """`rights` is by `Account.key`. Without it, every client may do everything."""

    def __init__(
        self,
        settings: BrokerSettings,
        board: Board,
        rights: dict[str, Rights] | None,
        deliver: Deliver,
    ) -> None:
        self._board = board
        self._rights = rights
        self._tally = Tally(settings.workers)
        self.links: dict[int, Link] = {}
        self.mappings = Mappings(_MAPPINGS)
        self._settings = settings
        self._deliver = deliver
        self._standing = Standing(settings, board) if settings.cluster_etcd else None
        self.directory = Directory(settings, self._standing)
        self._shares: list[dict[int, _Share]] = [{} for _ in range(settings.workers)]
        """For each worker, by ticket."""
        self._queued = [0] * settings.workers
        self._peers: dict[int, _PeerAccount] = {}
        self._tickets = itertools.count(NO_TICKET + 1)
        self._deadlines: list[tuple[float, int, Call]] = []
        self._draining = False

    @property
    def serving(self) -> bool:
        return len(self.links) == self._settings.workers and self.directory.catalog.version >= 0

    @property
    def idle(self) -> bool:
        return not any(self._shares)

    @property
    def restful(self) -> bool:
        """Only a worker's answer can give it something to do."""
        return not (self._deadlines or any(x.channel.backlog_bytes for x in self.links.values()))

    def is_congested(self, worker: int) -> bool:
        backlog_bytes = self.links[worker].channel.backlog_bytes * len(self._shares)
        return self._queued[worker] >= _MAX_QUEUED_REQUESTS or backlog_bytes > _MAX_BACKLOG_BYTES

    def report(self) -> FrontReport:
        for worker, each in enumerate(self._tally.links):
            each.ring_bytes = link.channel.queued_bytes() if (link := self.links.get(worker)) else 0
            each.unanswered = self._queued[worker]
        return self._tally.report(self.directory.workers)

    # Rights

    def admits(self, key: str) -> bool:
        return self._rights is None or key in self._rights

    def rights_of(self, account: Account) -> Rights | None:
        if self._rights is None or account.is_node:
            return None
        if rights := self._rights.get(account.key or ""):
            return rights
        raise AuthenticationError(f"the key {account.key} is no longer in the broker's allow-list")

    def set_rights(self, rights: dict[str, Rights]) -> None:
        """They hold from now on, also for the fetches that are parked."""
        before, self._rights = self._rights or {}, rights
        changed = {
            k for k, old in before.items() if k not in rights or rights[k].grant != old.grant
        }
        error = wire.Error.of(BrokerUnavailableError("the key's rights have changed; ask again"))
        for call in [share.call for shares in self._shares for share in shares.values()]:
            account = call.account
            if isinstance(call, FetchCall) and account.key in changed and call in account.pending:
                self._hurry(call)
                self._reply(account, account.pending.pop(call), error, ())

    # From clients

    def submit(
        self, account: Account, request_id: int, request: Request, payloads: list[memoryview]
    ) -> None:
        """Answer through `deliver`, now or later, exactly once."""
        if isinstance(request, wire.Ping):
            stalled = bool(self._standing and self._standing.is_stalled())
            oldest = min((request_id, *account.pending.values()))
            self._deliver(account, request_id, wire.Pong(oldest, stalled), ())
            return
        self._tally.requests[type(request)] += 1
        try:
            rights = self.rights_of(account)
            if isinstance(request, PeerRequest):
                if not account.is_node:
                    raise NotAuthorizedError("only the cluster's nodes may ask that")
            else:
                if rights:
                    rights.check(request)
                if self._standing and not isinstance(request, _ABOUT_THIS_NODE):
                    self._standing.check_in_touch()
            account.check_reading()
            refused = self._draining and not isinstance(account, _PeerAccount)
            if refused or self.directory.catalog.version < 0:
                raise BrokerUnavailableError("the broker is starting or stopping")
            call = self._start(account, rights, request_id, request, payloads)
        except TailraceError as error:
            self._reply(account, request_id, wire.Error.of(error), ())
            return
        account.pending[call] = request_id
        self._progress(call)

    def _start(
        self,
        account: Account,
        rights: Rights | None,
        request_id: int,
        request: Request,
        payloads: list[memoryview],
    ) -> Call:
        _check_payloads(request, payloads)
        call: Call
        if isinstance(request, Aligned):
            call = AlignedCall(account, request_id, request)
            self._scatter(call, rights, request, payloads)
        elif isinstance(request, wire.Fetch):
            call = FetchCall(account, request_id, request)
            self._scatter(call, rights, request, payloads)
        elif isinstance(request, wire.GetMetadata):
            names = request.topics
            call = LookupCall(account, request_id, lambda: self.directory.metadata(names, rights))
            missing = set(map(topic_name, names or ())) - self.directory.catalog.topics.keys()
            for name in missing if request.create and self._settings.auto_create_topics else ():
                if not rights or rights.may_create_by_use(name):
                    self._send(call, 0, wire.CreateTopic(name))
        elif isinstance(request, wire.GetReports):
            call = Call(account, request_id)
            posted = [self._board.read(slot_of(n)) for n in range(self._settings.workers)]
            call.absorb((), wire.Reports(self._board.read(ROUTER_SLOT), posted), ())
        elif isinstance(request, wire.GetInfo):
            call = InfoCall(account, request_id, self.directory.info)
            for worker in self.links:
                self._send(call, worker, request)
            self._set_deadline(call, _INFO_SECONDS)
        elif isinstance(request, wire.ListRequest | ListLogs):
            call = ListCall(account, request_id, rights)
            for worker in range(self._settings.workers):
                self._send(call, worker, request)
        elif isinstance(request, kafka.CoordinatorRequest | Inquire):
            call = Call(account, request_id)
            subject = request.producer.id if isinstance(request, Inquire) else request
            self._send(call, self.directory.owner(*coordinator_for(subject)), request)
        elif isinstance(request, wire.CatalogRequest):
            call = Call(account, request_id)
            self._send(call, 0, request)
        else:
            assert not isinstance(request, wire.Ping)
            call = Call(account, request_id)
            self._start_in_cluster(call, request, payloads)
        return call

    def _start_in_cluster(
        self,
        call: Call,
        request: wire.ClusterRequest | Probe | Relayed | CopyRequest,
        payloads: list[memoryview],
    ) -> None:
        if self._standing is None:
            raise InvalidArgumentError("this broker is in no cluster: it has no cluster_etcd")
        if isinstance(request, Probe):
            version = self.directory.catalog.version
            call.absorb((), self._standing.vitals(self.links, sum(self._queued), version), ())
        elif isinstance(request, wire.ClusterRequest):
            self._send(call, 0, request)
        else:
            place = request if isinstance(request, Relayed) else request.to
            self._send(call, self.directory.owner(place.topic, place.partition), request, payloads)

    def _scatter(
        self,
        call: Call,
        rights: Rights | None,
        request: Aligned | wire.Fetch,
        payloads: list[memoryview],
    ) -> None:
        by_worker: dict[int, list[int]] = {}
        internal = isinstance(request, PeerRequest)
        for index, part in enumerate(request.parts):
            try:
                if rights and not isinstance(request, PeerRequest):
                    rights.check_part(request, part.topic)
                worker = self.directory.locate(part, internal=internal)
                by_worker.setdefault(worker, []).append(index)
            except TailraceError as error:
                call.absorb([index], wire.Error.of(error), ())
        for worker, indexes in by_worker.items():
            share, its_payloads = request, payloads
            if len(indexes) < len(request.parts):
                share = msgspec.structs.replace(request, parts=[request.parts[i] for i in indexes])
                its_payloads = payloads and [payloads[index] for index in indexes]
                if isinstance(share, wire.Fetch):
                    share.max_bytes = min(share.max_bytes, MAX_FETCH_BYTES) // len(by_worker)
            self._send(call, worker, share, its_payloads, indexes)

    def _send(
        self,
        call: Call,
        worker: int,
        request: Request,
        payloads: Sequence[memoryview] = (),
        indexes: Sequence[int] = (),
    ) -> None:
        link, kind = self.links.get(worker), type(request)
        cost_bytes = wire.cost_bytes(request, payloads)
        try:
            if link is None:
                raise BrokerUnavailableError(f"worker {worker} is restarting")
            call.account.charge(worker, kind, cost_bytes, self.is_congested(worker))
        except TailraceError as error:
            call.absorb(indexes, wire.Error.of(error), ())
            return
        ticket, sent_at = next(self._tickets), time.perf_counter()
        link.send(ticket, request, payloads)
        self._shares[worker][ticket] = _Share(call, indexes, kind, cost_bytes, sent_at)
        self._queued[worker] += not issubclass(kind, _PARKING)
        call.tickets[ticket] = worker

    def _progress(self, call: Call) -> None:
        if not call.tickets:
            self._answer(call)
        elif call.impatient() and call in call.account.pending:
            self._hurry(call)
            self._set_deadline(call, _STRAGGLER_SECONDS)

    def hurry(self, account: Account) -> None:
        """End what is parked for a client that has gone."""
        for call in account.pending:
            self._hurry(cast(Call, call))

    def _hurry(self, call: Call) -> None:
        for ticket, worker in call.tickets.items():
            if link := self.links.get(worker):
                link.send(ticket, Hurry())

    def _set_deadline(self, call: Call, seconds: float) -> None:
        heapq.heappush(self._deadlines, (time.monotonic() + seconds, next(self._tickets), call))

    def _answer(self, call: Call) -> None:
        if call.account.pending.pop(call, None) is not None:
            reply, payloads = call.answer(self.directory.catalog.version)
            self._reply(call.account, call.request_id, reply, payloads)

    def _reply(
        self, account: Account, request_id: int, reply: Reply, payloads: Sequence[memoryview]
    ) -> None:
        if not isinstance(account, _PeerAccount):
            self._deliver(account, request_id, reply, payloads)
            self._tally.count_errors(reply)
        elif account.link in self.links.values():
            account.link.send(request_id, reply)

    def expire(self) -> float:
        """Answer the calls that have waited long enough. Return the seconds until the next has."""
        while self._deadlines:
            left = self._deadlines[0][0] - time.monotonic()
            call = self._deadlines[0][2]
            if left > 0 and call.tickets:
                return left
            heapq.heappop(self._deadlines)
            self._answer(call)
        return math.inf

    def drain(self) -> None:
        """Take no more requests, and end the fetches and heartbeats that are parked."""
        self._draining = True
        for shares in self._shares:
            for share in shares.values():
                self._hurry(share.call)

    # From workers

    def update(self, worker: WorkerInfo) -> None:
        self.directory.workers[worker.id] = worker

    def attach(self, worker: WorkerInfo, link: Link) -> None:
        self.links[worker.id] = link
        self._peers[worker.id] = _PeerAccount(link)
        self.update(worker)
        if self._standing:  # It may have lost or found copies.
            self._standing.note_news()
        link.send(NO_TICKET, self.directory.catalog)

    def detach(self, worker: WorkerInfo) -> None:
        """Take the dead worker's last answers, and fail the rest."""
        self.update(worker)
        if worker.id in self.links:
            self.receive(worker.id)
            self.links.pop(worker.id).channel.close()
        error = wire.Error.of(OutcomeUnknownError(f"worker {worker.id} died before it answered"))
        for ticket in list(self._shares[worker.id]):
            self._settle(worker.id, ticket, error, [])

    def receive(self, worker: int) -> None:
        link = self.links[worker]
        link.channel.flush()
        for ticket, body, payloads in link.receive():
            if isinstance(body, Catalog):
                self._adopt(body)
            elif self._standing and isinstance(body, Roster):
                self._standing.adopt(body)
            elif self._standing and isinstance(body, CopiesChanged):
                self._standing.note_news()
            elif isinstance(body, PeerRequest):
                self.submit(self._peers[worker], ticket, body, [])
            else:
                self._settle(worker, ticket, body, payloads)
        link.channel.release()

    def _adopt(self, catalog: Catalog) -> None:
        # Rings keep order, so each worker has this before any request that relies on it.
        self.directory.catalog = catalog
        if self._standing:
            self._standing.forget_topics()
        for worker, link in self.links.items():
            if worker:
                link.send(NO_TICKET, catalog)

    def _settle(
        self, worker: int, ticket: int, body: Body, payloads: list[memoryview | Extent]
    ) -> None:
        call, indexes, kind, cost_bytes, sent_at = self._shares[worker].pop(ticket)
        del call.tickets[ticket]
        call.account.refund(worker, kind, cost_bytes)
        self._queued[worker] -= not issubclass(kind, _PARKING)
        if kind is wire.Produce:
            self._tally.links[worker].acks.observe(time.perf_counter() - sent_at)
        kept: list[memoryview] = []
        try:
            if payloads:
                call.account.check_reading()
                kept = [
                    self._keep(each, lend=n < _LENT_PER_REPLY) for n, each in enumerate(payloads)
                ]
        except TailraceError as error:  # Only a fetch has payloads, and it can be asked again.
            body = wire.Error.of(error)
        call.absorb(indexes, body, kept)
        self._progress(call)

    def _keep(self, payload: memoryview | Extent, *, lend: bool) -> memoryview:
        """Return the payload in memory that outlives the ring's."""
        if isinstance(payload, memoryview):
            return memoryview(bytes(payload))
        try:
            view = self.mappings.view(payload.path, payload.inode, payload.position, payload.length)
        except OSError as cause:
            raise BrokerUnavailableError(f"cannot map a segment: {cause}") from None
        if len(view) < payload.length:
            raise BrokerUnavailableError(f"{payload.path} has become shorter")
        return view if lend else memoryview(bytes(view))


def _check_payloads(request: Request, payloads: list[memoryview]) -> None:
    if isinstance(request, CopyRequest):
        return
    expected = len(request.parts) if isinstance(request, wire.Produce | AppendCopies) else 0
    if len(payloads) != expected:
        raise ProtocolError(f"the request needs {expected} payload frames, not {len(payloads)}")
    if (size := sum(map(len, payloads))) > MAX_REQUEST_BYTES:
        limit = format_bytes(MAX_REQUEST_BYTES)
        raise RecordTooLargeError(f"a request of {format_bytes(size)} is over the limit of {limit}")
