"""Takes each request from its client's session to the workers, and the merged reply back."""

import heapq
import itertools
import math
import time
from collections.abc import Sequence
from typing import cast

from tailrace._protocol import errors, wire
from tailrace._protocol.values import WorkerInfo
from tailrace.broker.front.calls import Call
from tailrace.broker.front.cluster_membership import ClusterMembership
from tailrace.broker.front.links import WorkerLinks
from tailrace.broker.front.metadata_cache import MetadataCache
from tailrace.broker.front.routing import ROUTES, Routing
from tailrace.workers.api.board import Board
from tailrace.workers.api.client_session import ClientSession, SessionHost
from tailrace.workers.api.extents import Extent
from tailrace.workers.api.kafka import Envelope
from tailrace.workers.api.leader_epochs import EpochsChanged, LeaderEpochs
from tailrace.workers.api.link import NO_SERIAL, Adrift, Body, Link, Request
from tailrace.workers.api.reports import FrontReport
from tailrace.workers.api.request_table import RequestRow, RouteTarget
from tailrace.workers.api.rights import Rights
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.tickets import WorkerEndpoint
from tailrace.workers.api.topics import Catalog, CatalogChange

STRAGGLER_SECONDS = 0.05
"""How long a fetch that has news waits for its other workers."""
_INFO_SECONDS = 1.0


class _WorkerSession(ClientSession):
    """A worker of this node, as the client of the other workers."""

    def __init__(self, host: SessionHost, link: Link) -> None:
        super().__init__(host, is_node=True)
        self.link: Link | None = link

    def deliver(self, request_id: int, reply: wire.Body, payloads: Sequence[memoryview]) -> bool:
        if self.link:
            self.link.send(request_id, cast(Body, reply))
        return self.link is not None


class Front:
    def __init__(
        self, settings: BrokerSettings, board: Board, rights: dict[str, Rights] | None
    ) -> None:
        self.clients = SessionHost(rights, in_cluster=bool(settings.cluster_etcd))
        self.links = WorkerLinks(settings.workers, self.clients)
        self._membership = ClusterMembership(settings, board) if settings.cluster_etcd else None
        self.metadata = MetadataCache(settings, self._membership)
        self._routing = Routing(board, self.metadata, self.links)
        self._worker_host = SessionHost()
        """Keeps the workers' own calls out of the clients' metrics."""
        self._worker_sessions: dict[int, _WorkerSession] = {}
        self._deadlines: list[tuple[float, int, Call]] = []
        self._tie_breaker = itertools.count()
        self._draining = False

    @property
    def serving(self) -> bool:
        all_up = len(self.metadata.endpoints) == len(self.metadata.workers)
        return all_up and self.metadata.catalog.version >= 0

    @property
    def idle(self) -> bool:
        return not any(self.links.subrequests)

    @property
    def needs_turn(self) -> bool:
        """Whether the front waits for a deadline or for room in a ring, not only for replies."""
        links = self.links.attached.values()
        return bool(self._deadlines) or any(link.channel.backlog_bytes for link in links)

    def report(self) -> FrontReport:
        times = time.monotonic(), time.process_time()
        counts = self.clients.requests_by_tag(), self.clients.errors
        return FrontReport(*times, self.metadata.workers, self.links.reports(), *counts)

    # From clients

    def submit(
        self, session: ClientSession, request_id: int, request: Request, payloads: list[memoryview]
    ) -> None:
        """Have the session reply to the request exactly once, now or later."""
        if isinstance(request, wire.Ping):
            session.ping(request_id, bool(self._membership and self._membership.is_stalled()))
            return
        envelope = None
        if isinstance(request, Envelope):
            envelope, request = request, request.request
        try:
            row, rights = session.admit(request, payloads)
            if request_id in session.subscriptions:
                raise errors.ProtocolError("a request with that id is still unanswered")
            self._check_available(session, row)
            call = Call(session, row, rights, envelope)
            ROUTES[type(request)](self._routing, call, request, payloads)
        except errors.TailraceError as error:
            session.reply(request_id, wire.Error.of(error))
            return
        session.pending[call] = request_id
        if row.route.target is RouteTarget.BROKER_INFO:
            self._set_deadline(call, _INFO_SECONDS)
        elif row.route.target is RouteTarget.SUBSCRIBE:
            session.subscriptions[request_id] = call
        self._progress(call)

    def _check_available(self, session: ClientSession, row: RequestRow) -> None:
        if self._membership and row.permission.check and not row.about_node:
            self._membership.check_in_touch()
        refused = self._draining and not isinstance(session, _WorkerSession)
        if refused or self.metadata.catalog.version < 0:
            raise errors.BrokerUnavailableError("the broker is starting or stopping")
        if row.route.cluster_only and not self._membership:
            raise errors.InvalidArgumentError(
                "this broker is in no cluster: it has no cluster_etcd"
            )

    def _progress(self, call: Call) -> None:
        if not call.serials:
            self._answer(call)
        elif call.merger.has_news and call in call.session.pending:
            self.cut_short(call)

    def cut_short(self, call: Call) -> None:
        """Answer a parked read soon, without the workers that are late."""
        self.links.hurry(call)
        self._set_deadline(call, STRAGGLER_SECONDS)

    def _answer(self, call: Call) -> None:
        if (request_id := call.session.pending.pop(call, None)) is not None:
            call.session.subscriptions.pop(request_id, None)
            call.session.reply(request_id, *call.merger.result(self.metadata.catalog.version))

    def _pass_on(
        self, call: Call, pushed: wire.Pushed, payloads: list[memoryview | Extent]
    ) -> None:
        """A subscription ends if one of its pushes is lost, so that no later one can follow."""
        if (request_id := call.session.pending.get(call)) is None:
            return
        pushed.catalog_version = self.metadata.catalog.version
        try:
            if not call.session.reply(request_id, pushed, self.links.keep(call, payloads)):
                raise errors.OverloadedError("too many answers wait to be read")
        except errors.TailraceError as error:
            self._fail(call, error)

    def _fail(self, call: Call, error: errors.TailraceError) -> None:
        """Answer a read now, and ignore what its workers still send."""
        self.links.hurry(call)
        request_id = call.session.pending.pop(call)
        call.session.subscriptions.pop(request_id, None)
        call.session.reply(request_id, wire.Error.of(error))

    def _set_deadline(self, call: Call, seconds: float) -> None:
        heapq.heappush(self._deadlines, (time.monotonic() + seconds, next(self._tie_breaker), call))

    def expire(self) -> float:
        """Answer the calls whose deadlines have passed. Return the seconds until the next one."""
        while self._deadlines:
            deadline, _, call = self._deadlines[0]
            if (left := deadline - time.monotonic()) > 0 and call.serials:
                return left
            heapq.heappop(self._deadlines)
            self._answer(call)
        return math.inf

    def hurry(self, session: ClientSession) -> None:
        """End the parked requests of a client that has gone."""
        for call in session.pending:
            self.links.hurry(call)

    def set_rights(self, rights: dict[str, Rights]) -> None:
        """Replace the allow-list, and fail the parked reads of each key whose rights changed."""
        changed = self.clients.set_rights(rights)
        error = errors.BrokerUnavailableError("the key's rights have changed; ask again")
        for call in self.links.calls():
            if call.row.reads and call.session.key in changed and call in call.session.pending:
                self._fail(call, error)

    def drain(self) -> None:
        """Refuse further requests from clients, and end the parked ones."""
        self._draining = True
        for call in self.links.calls():
            self.links.hurry(call)

    # From workers

    def attach(self, worker: WorkerInfo, link: Link) -> None:
        self.metadata.workers[worker.id] = worker
        self.links.attached[worker.id] = link
        self._worker_sessions[worker.id] = _WorkerSession(self._worker_host, link)
        if self._membership:  # The worker may have lost or found copies.
            self._membership.note_copies_changed()
        link.send(NO_SERIAL, self.metadata.catalog)
        if self._membership:
            link.send(NO_SERIAL, Adrift(self._membership.adrift))

    def detach(self, worker: WorkerInfo) -> None:
        """Take a dead worker's last replies, and fail its other subrequests."""
        self.metadata.workers[worker.id] = worker
        if worker.id in self.links.attached:
            self.receive(worker.id)
            self.links.attached.pop(worker.id).channel.close()
            self._worker_sessions.pop(worker.id).link = None
        self.metadata.forget_worker(worker.id)
        error = errors.OutcomeUnknownError(f"worker {worker.id} died before it answered")
        for serial in list(self.links.subrequests[worker.id]):
            self._progress(self.links.settle(worker.id, serial, wire.Error.of(error)))

    def receive(self, worker: int) -> None:
        """Take all that a worker has sent: announcements, its own requests, and replies."""
        link = self.links.attached[worker]
        link.channel.flush()
        for serial, body, payloads in link.receive():
            if serial == NO_SERIAL:
                self._on_announcement(worker, body)
            elif isinstance(body, wire.Pushed):
                self._pass_on(self.links.subrequests[worker][serial].call, body, payloads)
            elif isinstance(body, wire.Request):
                self.submit(
                    self._worker_sessions[worker], serial, body, cast(list[memoryview], payloads)
                )
            else:
                self._progress(self.links.settle(worker, serial, body, payloads))
        link.channel.release()

    def _on_announcement(self, sender: int, news: Body) -> None:
        if membership := self._membership:
            was_adrift = membership.adrift
            membership.adopt(news)
            for link in self.links.attached.values() if membership.adrift != was_adrift else ():
                link.send(NO_SERIAL, Adrift(membership.adrift))
        if isinstance(news, WorkerEndpoint):
            self.metadata.endpoints[sender] = news
        elif isinstance(news, LeaderEpochs):
            self.metadata.leader_epochs[sender] = news
        elif isinstance(news, EpochsChanged):
            self.metadata.leader_epochs[sender].apply(news)
        elif isinstance(news, Catalog | CatalogChange):
            self.metadata.adopt(news)
            # Rings keep order, so each worker has this before any request that relies on it.
            for worker, link in self.links.attached.items():
                if worker:
                    link.send(NO_SERIAL, news)
