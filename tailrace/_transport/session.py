"""A client's connections: which requests are unanswered, and which never will be answered.

ZeroMQ reconnects without a word, and what was in flight is then lost. So a connection with an old
request pings, and the pong names the oldest request that the broker still owes an answer.

In a cluster, requests that name no partition go to the *home* node, which can be any node. When a
node falls silent, the session picks another home if need be, and polls the metadata until the
cluster has moved the silent node's partitions.

A direct connection leads to one of a node's workers. It never reconnects: when it breaks, all that
was in flight on it fails.
"""

import copy
import math
import os
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    BrokerUnavailableError,
    ClosedError,
    NotEnlistedError,
    NotOwnerError,
    OutcomeUnknownError,
    ProtocolError,
    TailraceError,
)
from tailrace._protocol.keys import ClientKeys
from tailrace._protocol.retries import backoff_seconds

Result = TypeVar("Result")
Answer = TypeVar("Answer", bound=wire.Body)
Script = Generator[float, None, Result]
Urls = str | Sequence[str]
Outcome = wire.Reply | TailraceError
OnReply = Callable[[Outcome, list[memoryview]], None]

Direct = bool | Literal["ports"]

NEVER = math.inf
UNIX = "unix:"
"""The start of the URL of a worker's Unix socket."""
PING_SECONDS = 0.5
_DOUBT_SECONDS = 1.0
"""With a ping unanswered this long, new requests are held back, so that their fate is known."""
_RESET_SECONDS = 30.0
"""With a ping unanswered this long, the socket is replaced: TCP may not know that it is dead."""
_PORT_RESET_SECONDS = 3.0
"""The same for a worker's port, since the router may still be in reach."""
_PROBE_SECONDS = 5.0
"""How often a silent node is probed for another address, and for a refusal of the client's keys."""
_REFUSED_SECONDS = 1.0
"""How long requests fail at once after a refusal, before the node is called again."""
_METADATA_SECONDS = 0.2
_PAUSE_SECONDS = 2.0
"""A waiting client reads the clock with each ping. If it has not for this long, the client itself
was paused: its process was stopped, or its event loop was blocked."""
_MAX_NOTICES = 1000
_ELSEWHERE = (BrokerUnavailableError.code, NotOwnerError.code, OutcomeUnknownError.code)
_OF_THE_SESSION = frozenset((wire.Pong, wire.Metadata, wire.Error))
_UNREPEATABLE = wire.CatalogRequest | wire.ChangeNode | wire.DeleteGroup | wire.AbortTransaction


class ClientState(Enum):
    OPEN = auto()
    CLOSING = auto()
    """The client finishes what it has begun, and takes no more records."""
    CLOSED = auto()
    FORKED = auto()
    """This process is a child of the process that made the client."""


_FINAL_STATES = (ClientState.CLOSED, ClientState.FORKED)


class WorkerAddress(NamedTuple):
    """A node's URL and the number of one of its workers. Credit is counted for each address."""

    url: str
    worker: int


def as_error(reply: wire.Body | TailraceError) -> TailraceError:
    """Return the error that an unexpected reply stands for."""
    return reply if isinstance(reply, TailraceError) else ProtocolError(f"unexpected {reply}")


def copy_of(error: TailraceError) -> TailraceError:
    """Return a copy to raise. A traceback on the stored error would keep the client alive."""
    return copy.copy(error)


def _broken(url: str) -> TailraceError:
    return OutcomeUnknownError(f"the connection to {url} broke before the answer came")


def _listed(urls: Urls) -> list[str]:
    if isinstance(urls, str):
        return re.split(r"\s*,\s*(?=tcp://|ipc://)", urls)
    return list(urls) if isinstance(urls, Sequence) and urls else [str(urls)]


class _Connection:
    def __init__(self) -> None:
        self.calls: dict[int, tuple[float, OnReply]] = {}
        """When each unanswered request was sent, and who waits for it; oldest first."""
        self.subscriptions: dict[int, OnReply] = {}
        self.features: tuple[str, ...] = ()
        self.router: str | None = None
        """For a direct connection, the URL of its node."""
        self.on_drop: Callable[[], None] = lambda: None
        self.reset_seconds = _RESET_SECONDS
        self.heard = self.stalled = False
        self.pinged_at = -NEVER
        self.idle_ping_seconds = NEVER
        self.silent_since = NEVER
        """When the first ping was sent after which nothing has arrived."""
        self.probed_at = -NEVER
        self.refusal: TailraceError | None = None
        self.ends_at = NEVER
        """When `refusal` is forgotten."""

    def next_ping_at(self) -> float:
        if self.silent_since < NEVER or self.stalled:
            return self.pinged_at + PING_SECONDS
        for sent_at, _ in self.calls.values():
            return max(sent_at, self.pinged_at) + PING_SECONDS
        is_watched = self.idle_ping_seconds < NEVER and not self.refusal
        return self.pinged_at + self.idle_ping_seconds if is_watched else NEVER


class Session:
    def __init__(
        self,
        url: Urls,
        clock: Callable[[], float] = time.monotonic,
        keys: ClientKeys | None = None,
        decode: Callable[[wire.Payload], tuple[int, Any]] = wire.decode_reply,
        *,
        direct: Direct = True,
    ) -> None:
        self.direct = direct
        self.maps = False
        """Whether to ask a worker on this host for descriptors instead of large payloads."""
        self.addresses: dict[str, str] = {}
        """The address that answers, for each URL whose host's first address does not."""
        self.seeds = _listed(url)
        self.url = self.seeds[0]
        """The home node."""
        self.departures = 0
        """Counts the nodes that have left the cluster. Their partitions are elsewhere now."""
        self._nodes: list[str] = []
        """The URLs of a cluster's live nodes, from the latest metadata."""
        self._metadata_at = 0.0
        self._decode = decode
        self.clock = clock
        self.keys = keys
        self.suspects: set[str] = set()
        """The nodes that the driver is to probe. It calls `refuse` if it finds a refusal."""
        self.failed: list[tuple[OnReply, TailraceError]] = []
        """Requests that have failed locally. The driver reports them through `report_failed`."""
        self.outbox: list[tuple[str, list[wire.Payload] | None]] = []
        """Messages for the driver to send, by address. None closes that socket."""
        self.notifications = 0
        """Counts calls of `notify`. A driver resumes a script that has not seen the latest."""
        self.state = ClientState.OPEN
        self.closed = False
        """True in the states that a client never leaves."""
        self.notices: deque[tuple[int, str]] = deque(maxlen=_MAX_NOTICES)
        """Levels and messages for the driver to log."""
        self.after_fork: list[Callable[[], None]] = []
        self._connections: dict[str, _Connection] = {}
        self._last_id = 0
        self._notify_at = NEVER
        self._due_at = -NEVER
        """`advance` has nothing to do before this time."""
        self._decode_error: ProtocolError | None = None
        self._seen_at = self._paused_at = self._resumed_at = -NEVER
        _sessions.add(self)

    def notify(self) -> None:
        """Have the driver resume every waiting script, since what one waits for may have come."""
        self.notifications += 1

    def notify_at(self, when: float) -> None:
        self._notify_at = min(self._notify_at, when)
        self._due_at = min(self._due_at, when)

    def enter(self, state: ClientState) -> None:
        """Move to `state`, unless the client has ended already."""
        if self.state not in _FINAL_STATES:
            self.state = state
        self.closed = self.state in _FINAL_STATES
        self.notify()

    def closed_error(self) -> ClosedError:
        if self.state is ClientState.FORKED:
            return ClosedError(
                "this client or receipt was made before a fork, and stays the parent's; make a new "
                "client in the child, as in a pool's initializer or in gunicorn's post_fork hook"
            )
        return ClosedError("the client is closed")

    def check_open(self) -> None:
        if self.closed:
            raise self.closed_error()

    def _now(self) -> float:
        now = self.clock()
        if now - self._seen_at > _PAUSE_SECONDS:
            self._paused_at, self._resumed_at = self._seen_at, now
        self._seen_at = now
        return now

    def give_up_at(self, since: float, timeout: float) -> float:
        """Return when a wait for the broker ends. The wait restarts after the client was paused."""
        self._now()
        was_paused = since <= self._paused_at < since + timeout
        return (self._resumed_at if was_paused else since) + timeout

    def owners(self, metadata: wire.Metadata, topic: wire.TopicMetadata) -> list[WorkerAddress]:
        """Return the address of each partition's owner, from partition `topic.skipped` on."""
        urls = {node: url or self.url for node, url in metadata.nodes}
        addresses = {each: WorkerAddress(urls[each[0]], each[1]) for each in set(topic.owners)}
        return list(map(addresses.__getitem__, topic.owners))

    def reach(self, url: str) -> bool:
        """Return whether the node answers, and start connecting to it if it is new."""
        connection = self._connections.get(url)
        if connection is None or (connection.refusal and self.clock() >= connection.ends_at):
            connection = self._connections[url] = _Connection()
            self._ping(url, connection)
        if connection.silent_since == NEVER:
            return True
        return connection.heard and self.clock() - connection.silent_since < _DOUBT_SECONDS

    def is_in_contact(self) -> bool:
        """Whether the home node has answered, and has not fallen silent. Any thread may ask."""
        connection = self._connections.get(url := self.url)
        return bool(connection and connection.heard) and not (self.closed or self.is_silent(url))

    def keep_in_contact(self) -> None:
        """Ping the home node from now on, also while no request waits."""
        self.reach(self.url)
        self._connections[self.url].idle_ping_seconds, self._due_at = _DOUBT_SECONDS, -NEVER

    def make_contact(self) -> Script[bool]:
        """Ping the home node, and wait briefly. Return whether it has answered."""
        deadline, url = self.clock() + _DOUBT_SECONDS, None
        while True:
            if url != self.url or url not in self._connections:
                self.reach(url := self.url)
                if not (asked := self._connections[url]).refusal and asked.silent_since == NEVER:
                    self._ping(url, asked)
            if self._connections[url].silent_since == NEVER or self.clock() >= deadline:
                return self._connections[url].silent_since == NEVER and self.is_in_contact()
            yield deadline

    def supports(self, url: str, feature: str) -> bool:
        """Ask this of a node for which `reach` has just returned True."""
        connection = self._connections[url]
        return feature in connection.features

    def connect(self, url: str, router: str, on_drop: Callable[[], None]) -> None:
        """Begin a direct connection to a worker of that router."""
        self.drop(url)
        connection = self._connections[url] = _Connection()
        connection.router, connection.on_drop, connection.features = router, on_drop, wire.FEATURES
        # A Unix socket loses nothing in silence, so a slow worker is no reason to send again.
        connection.reset_seconds = NEVER if url.startswith(UNIX) else _PORT_RESET_SECONDS

    def is_direct(self, url: str) -> bool:
        return url in self._connections and self._connections[url].router is not None

    def send(
        self, url: str, request: wire.Body, payloads: Sequence[wire.Payload], on_reply: OnReply
    ) -> None:
        """Send to a node for which `reach` has just returned True. `on_reply` is called once."""
        connection = self._connections[url]
        if connection.refusal:
            self.failed.append((on_reply, copy_of(connection.refusal)))
        else:
            now = self.clock()
            connection.calls[self._post(url, request, payloads)] = (now, on_reply)
            if now + PING_SECONDS < self._due_at:
                self._due_at = now + PING_SECONDS

    def subscribe(self, url: str, request: wire.Subscribe, on_reply: OnReply) -> int:
        """Like `send`, but `on_reply` also gets each push. Return the subscription's id.

        No ping finds out that a subscription was lost. Its next `AddCredit` does.
        """
        connection = self._connections[url]
        if connection.refusal:
            self.failed.append((on_reply, copy_of(connection.refusal)))
            return 0
        connection.subscriptions[request_id := self._post(url, request, ())] = on_reply
        return request_id

    def unsubscribe(self, url: str, request_id: int) -> None:
        connection = self._connections.get(url)
        if connection and connection.subscriptions.pop(request_id, None):
            self._post(url, wire.Unsubscribe(request_id), ())

    def refuse(self, url: str, refusal: TailraceError) -> None:
        """Note that the node will not talk to this client, and fail what waits for it."""
        old = self._connections.get(url)
        if old is None or old.silent_since == NEVER:
            return
        new = self._connections[url] = _Connection()
        new.refusal, new.ends_at = refusal, self.clock() + _REFUSED_SECONDS
        self.outbox.append((url, None))
        self.notify()
        # These were sent before it refused the key.
        for on_reply in (*(call[1] for call in old.calls.values()), *old.subscriptions.values()):
            error = copy_of(refusal)
            error.maybe_written = True
            self.failed.append((on_reply, error))

    def reconnect(self, url: str) -> bool:
        """Start the connection over, unless the node has answered meanwhile."""
        old = self._connections.get(url)
        if old is None or old.silent_since == NEVER:
            return False
        self.drop(url)
        return True

    def report_failed(self) -> None:
        failed, self.failed = self.failed, []
        self.notify()
        for on_reply, error in failed:
            on_reply(error, [])

    def _post(self, url: str, request: wire.Body, payloads: Sequence[wire.Payload]) -> int:
        self._last_id += 1
        self.outbox.append((url, [wire.encode_header(self._last_id, request), *payloads]))
        return self._last_id

    def _ping(self, url: str, connection: _Connection) -> None:
        connection.pinged_at = self.clock()
        connection.silent_since = min(connection.silent_since, connection.pinged_at)
        self._post(url, wire.Ping(), ())
        self._due_at = -NEVER
        if connection.router:
            return
        now, timeout = connection.pinged_at, _DOUBT_SECONDS if connection.heard else PING_SECONDS
        if now >= max(connection.silent_since + timeout, connection.probed_at + _PROBE_SECONDS):
            connection.probed_at = now
            self.suspects.add(url)

    def receive(self, url: str, frames: list[memoryview]) -> None:
        connection = self._connections.get(url)
        if connection is None:
            return
        try:
            request_id, reply = self._decode(frames[0])
        except ProtocolError as error:
            self._decode_error = error
            return
        self.notifications += 1
        connection.heard, connection.silent_since = True, NEVER
        if type(reply) in _OF_THE_SESSION and (reply := self._note(url, reply)) is None:
            return
        if call := connection.calls.pop(request_id, None):
            call[1](reply, frames[1:])
        elif on_reply := connection.subscriptions.get(request_id):
            if type(reply) is not wire.Pushed:
                del connection.subscriptions[request_id]
            on_reply(reply, frames[1:])

    def _note(self, url: str, reply: wire.Pong | wire.Metadata | wire.Error) -> Outcome | None:
        """Learn from a reply. Return what its caller is to get, if it has a caller."""
        if isinstance(reply, wire.Pong):
            connection = self._connections[url]
            connection.stalled, connection.features = reply.stalled, reply.features
            self._due_at = -NEVER
            self._give_up(url, connection, reply.oldest_pending)
            return None
        if isinstance(reply, wire.Metadata):
            self._learn([each for _, each in reply.nodes if each])
            return reply
        if reply.code in _ELSEWHERE and url == self.url:
            self._move_home()
        return reply.exception()

    def is_silent(self, url: str) -> bool:
        connection = self._connections.get(url)
        if connection is None:
            return False
        timeout = _DOUBT_SECONDS if connection.heard else PING_SECONDS
        return connection.stalled or self.clock() - connection.silent_since >= timeout

    def _learn(self, nodes: list[str]) -> None:
        self._nodes = nodes
        self._due_at = -NEVER
        for url, connection in list(self._connections.items()):
            if nodes and (connection.router or url) not in nodes and self.is_silent(url):
                self.drop(url)
                self.departures += 1

    def _move_home(self) -> None:
        known = list(dict.fromkeys([*self._nodes, *self.seeds]))
        at = known.index(self.url) + 1 if self.url in known else 0
        self.url = min(known[at:] + known[:at], key=self.is_silent)

    def _poll_metadata(self, now: float) -> float:
        """While a node is silent, ask another for metadata. Return when to do so again."""
        if not any(map(self.is_silent, self._connections)):
            return NEVER
        if now >= self._metadata_at:
            self._metadata_at = now + _METADATA_SECONDS
            self.notify()
            if self.is_silent(self.url):
                self._move_home()
            if self.reach(self.url):
                self._post(self.url, wire.GetMetadata([]), ())
        return self._metadata_at

    def drop(self, url: str) -> None:
        """Close the socket, and fail what waits for it. A node's direct connections go with it."""
        if connection := self._connections.pop(url, None):
            self.outbox.append((url, None))
            self.notify()
            self._end(url, connection)
            for direct in [at for at, each in self._connections.items() if each.router == url]:
                self.drop(direct)

    def disconnect(self) -> None:
        """Forget every connection, and fail what waits for one. The driver has new sockets."""
        for url, connection in list(self._connections.items()):
            self._end(url, connection)
        self._connections, self.outbox, self._due_at = {}, [], -NEVER
        self.report_failed()

    def _end(self, url: str, connection: _Connection) -> None:
        connection.on_drop()
        self._give_up(url, connection, NEVER)
        while connection.subscriptions:
            connection.subscriptions.popitem()[1](_broken(connection.router or url), [])

    def _give_up(self, url: str, connection: _Connection, below_id: float) -> None:
        for request_id in [each for each in connection.calls if each < below_id]:
            if call := connection.calls.pop(request_id, None):
                call[1](_broken(connection.router or url), [])

    def advance(self) -> float:
        """Do what is due. Return when to be called again."""
        if (now := self._now()) < self._due_at:
            return self._due_at
        if now >= self._notify_at:
            self._notify_at = NEVER
            self.notify()
        for url, connection in list(self._connections.items()):
            if now - connection.silent_since >= connection.reset_seconds:
                self.drop(url)
            elif now >= connection.next_ping_at() and url in self._connections:
                if connection.router and connection.silent_since < NEVER:
                    self._check_node(connection.router, now)
                self._ping(url, connection)
        is_cluster = self._nodes or self.seeds[1:]
        poll_at = self._poll_metadata(now) if is_cluster else NEVER
        pings = (connection.next_ping_at() for connection in self._connections.values())
        self._due_at = min(poll_at, self._notify_at, *pings)
        return self._due_at

    def _check_node(self, url: str, now: float) -> None:
        """When a worker is silent, only its router can tell whether the whole node is."""
        router = self._connections.get(url)
        if router and not router.refusal and now >= router.pinged_at + PING_SECONDS:
            self._ping(url, router)

    def no_answer(self, url: str, waited: float) -> BrokerUnavailableError:
        detail = self._decode_error or "is it running?"
        return BrokerUnavailableError(f"no answer from a broker at {url} in {waited:g} s; {detail}")

    def _await_contact(
        self, url: str | None, timeout: float, since: float, *, as_owner: bool
    ) -> Script[str]:
        """Wait until the node answers, and return its URL. None stands for the current home."""
        while True:
            if as_owner and self._nodes and url not in self._nodes:
                raise NotOwnerError(f"the node at {url} has left the cluster")
            if self.reach(node := url or self.url):
                return node
            if self.clock() >= (deadline := self.give_up_at(since, timeout)):
                raise self.no_answer(node, timeout)
            yield deadline

    def ask(
        self, request: wire.Request, kind: type[Answer], timeout: float, url: str | None = None
    ) -> Script[Answer]:
        """Send a request until it is answered, or has failed for good."""
        return (yield from self.ask_for_payloads(request, kind, timeout, url))[0]

    def ask_for_payloads(
        self, request: wire.Request, kind: type[Answer], timeout: float, url: str | None
    ) -> Script[tuple[Answer, list[memoryview]]]:
        since = self.clock()
        only_once = isinstance(request, _UNREPEATABLE) and type(request) is not wire.DeclareQueue
        writes = only_once or isinstance(request, wire.Commit | wire.EndTransaction)
        as_owner = bool(url) and isinstance(request, wire.OwnerRequest | wire.ReadCut)
        failures, in_doubt = 0, False
        if only_once:  # So that it does not go to a node that died while the client was idle.
            yield from self.ask(wire.GetMetadata([]), wire.Metadata, timeout)
        try:
            while True:
                node = yield from self._await_contact(url, timeout, since, as_owner=as_owner)
                replies: list[tuple[Outcome, list[memoryview]]] = []
                self.send(node, request, (), lambda *reply, to=replies: to.append(reply))
                while not replies:
                    if self.clock() >= (deadline := self.give_up_at(since, timeout)):
                        error = self.no_answer(node, timeout)
                        raise OutcomeUnknownError(*error.args) if writes else error
                    yield deadline
                reply, payloads = replies[0]
                if isinstance(reply, kind):
                    return reply, payloads
                failure = as_error(reply)
                failures, in_doubt = failures + 1, in_doubt or (writes and failure.maybe_written)
                has_moved = as_owner and isinstance(failure, NotOwnerError)
                if has_moved or (only_once and in_doubt) or isinstance(failure, NotEnlistedError):
                    raise failure
                yield from self.back_off(failure, failures, self.give_up_at(since, timeout))
        except TailraceError as last:
            last.maybe_written |= in_doubt
            raise

    def tell(self, requests: Iterable[tuple[str, wire.Body]], deadline: float) -> Script[None]:
        """Send optional requests once, to the nodes that answer, and ignore their outcomes."""
        unanswered: set[int] = set()
        for number, (url, request) in enumerate(requests):
            if self.reach(url):
                unanswered.add(number)
                self.send(url, request, (), lambda *_, n=number: unanswered.discard(n))
        while unanswered and not self.closed:
            yield deadline
            if self.clock() >= deadline:
                return

    def back_off(self, error: TailraceError, failures: int, deadline: float) -> Script[None]:
        """Wait before another try, or raise `error` if there is to be none."""
        retry_at = self.clock() + backoff_seconds(failures)
        if not error.retriable or retry_at >= deadline:
            raise error
        while self.clock() < retry_at:
            yield retry_at


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _close_all_in_child() -> None:
    for session in _sessions:
        session.enter(ClientState.FORKED)
        session.notices.clear()
        for step in session.after_fork:
            step()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_close_all_in_child)
