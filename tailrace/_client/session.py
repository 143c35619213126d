"""A client's connections: which requests are unanswered, and which never will be answered.

ZeroMQ reconnects without a word, and what was in flight is then lost. So a connection with an old
request pings, and the pong names the oldest request that the broker still owes an answer.

In a cluster, all that is not about one partition goes to the *home* node, which may be any. When a
node falls silent, the session moves home if need be, and asks until the cluster has given it up.
"""

import math
import os
import re
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from tailrace import _wire as wire
from tailrace._client.keys import ClientKeys
from tailrace._errors import (
    AuthenticationError,
    BrokerUnavailableError,
    ClosedError,
    NotEnlistedError,
    NotOwnerError,
    OutcomeUnknownError,
    ProtocolError,
    TailraceError,
)

Result = TypeVar("Result")
Answer = TypeVar("Answer", bound=wire.Body)
Script = Generator[float, None, Result]
Urls = str | Sequence[str]
OnReply = Callable[[wire.Reply | TailraceError, list[memoryview]], None]

NEVER = math.inf
PING_SECONDS = 0.5
_DOUBT_SECONDS = 1.0
"""With a ping unanswered this long, new requests are held back, where their fate is known."""
_RESET_SECONDS = 30.0
"""With a ping unanswered this long, the socket is replaced: TCP may not know that it is dead."""
_PROBE_SECONDS = 5.0
"""How often a silent node is probed for a refusal of the client's keys."""
_REFUSED_SECONDS = 1.0
"""How long requests fail at once after a refusal, before the node is called again."""
_SURVEY_SECONDS = 0.2
_ELSEWHERE = (BrokerUnavailableError.code, NotOwnerError.code, OutcomeUnknownError.code)
_UNREPEATABLE = wire.CatalogRequest | wire.ChangeNode | wire.DeleteGroup | wire.AbortTransaction


class Lane(NamedTuple):
    """The way to one worker. Credit is counted for each."""

    url: str
    worker: int


def backoff_seconds(failures: int) -> float:
    return min(0.5, 0.005 * 2.0 ** min(failures, 10))


def as_error(reply: wire.Body | TailraceError) -> TailraceError:
    """For a reply that is not of the kind that was asked for."""
    return reply if isinstance(reply, TailraceError) else ProtocolError(f"unexpected {reply}")


def _listed(urls: Urls) -> list[str]:
    if isinstance(urls, str):
        return re.split(r"\s*,\s*(?=tcp://|ipc://)", urls)
    return list(urls) if isinstance(urls, Sequence) and urls else [str(urls)]


class _Connection:
    def __init__(self) -> None:
        self.calls: dict[int, tuple[float, OnReply]] = {}
        """When each unanswered request was sent, and who waits for it; oldest first."""
        self.heard = self.stalled = False
        self.pinged_at = -NEVER
        self.silent_since = NEVER
        """When the first ping was sent after which nothing has arrived."""
        self.probed_at = -NEVER
        self.refusal: str | None = None
        self.ends_at = NEVER
        """With a refusal: when that is forgotten."""

    def next_ping_at(self) -> float:
        if self.silent_since < NEVER or self.stalled:
            return self.pinged_at + PING_SECONDS
        for sent_at, _ in self.calls.values():
            return max(sent_at, self.pinged_at) + PING_SECONDS
        return NEVER


class Session:
    def __init__(
        self,
        url: Urls,
        clock: Callable[[], float] = time.monotonic,
        keys: ClientKeys | None = None,
        decode: Callable[[wire.Payload], tuple[int, Any]] = wire.decode_reply,
    ) -> None:
        self.seeds = _listed(url)
        self.url = self.seeds[0]
        """Home."""
        self.departures = 0
        """Counts the nodes that it has given up. Their partitions are elsewhere now."""
        self._nodes: list[str] = []
        """The live ones of a cluster, as last heard."""
        self._survey_at = 0.0
        self._decode = decode
        self.clock = clock
        self.keys = keys
        self.suspects: set[str] = set()
        """The nodes that the driver is to probe. It calls `refuse` if it finds a refusal."""
        self.bounced: list[tuple[OnReply, TailraceError]] = []
        """Requests that failed without leaving, for the driver to `bounce`."""
        self.outbox: list[tuple[str, list[wire.Payload] | None]] = []
        """Messages for the driver to send, by address. None closes that socket."""
        self.news = 0
        """Counts whatever could end a script's wait."""
        self.closed = ""
        """Why the client cannot be used any more."""
        self.after_fork: list[Callable[[], None]] = []
        self._connections: dict[str, _Connection] = {}
        self._last_id = 0
        self._garbled: ProtocolError | None = None
        _sessions.add(self)

    @property
    def idle(self) -> bool:
        return not any(connection.calls for connection in self._connections.values())

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def lanes(self, metadata: wire.Metadata, topic: wire.TopicMetadata) -> list[Lane]:
        """The way to each partition of the topic."""
        urls = {node: url or self.url for node, url in metadata.nodes}
        return [Lane(urls[node], worker) for node, worker in topic.owners]

    def reach(self, url: str) -> bool:
        """Return whether the node answers, and start to call it if it is new."""
        connection = self._connections.get(url)
        if connection is None or (connection.refusal and self.clock() >= connection.ends_at):
            connection = self._connections[url] = _Connection()
            self._ping(url, connection)
        if connection.silent_since == NEVER:
            return True
        return connection.heard and self.clock() - connection.silent_since < _DOUBT_SECONDS

    def send(
        self, url: str, request: wire.Body, payloads: Sequence[wire.Payload], on_reply: OnReply
    ) -> None:
        """Send to a node that `reach` has just vouched for. `on_reply` is called once."""
        connection = self._connections[url]
        if connection.refusal:
            self.bounced.append((on_reply, AuthenticationError(connection.refusal)))
        else:
            connection.calls[self._post(url, request, payloads)] = (self.clock(), on_reply)

    def refuse(self, url: str, reason: str) -> None:
        """Note that the node will not talk to this client, and fail what waits for it."""
        old = self._connections.get(url)
        if old is None or old.silent_since == NEVER:
            return
        new = self._connections[url] = _Connection()
        new.refusal, new.ends_at = f"the broker at {url} {reason}", self.clock() + _REFUSED_SECONDS
        self.outbox.append((url, None))
        self.news += 1
        for _, on_reply in old.calls.values():  # These left while it still had the key.
            error = AuthenticationError(new.refusal)
            error.maybe_written = True
            self.bounced.append((on_reply, error))

    def bounce(self) -> None:
        bounced, self.bounced = self.bounced, []
        self.news += 1
        for on_reply, error in bounced:
            on_reply(error, [])

    def _post(self, url: str, request: wire.Body, payloads: Sequence[wire.Payload]) -> int:
        self._last_id += 1
        self.outbox.append((url, [wire.encode_header(self._last_id, request), *payloads]))
        return self._last_id

    def _ping(self, url: str, connection: _Connection) -> None:
        connection.pinged_at = self.clock()
        connection.silent_since = min(connection.silent_since, connection.pinged_at)
        self._post(url, wire.Ping(), ())
        now, patience = connection.pinged_at, _DOUBT_SECONDS if connection.heard else PING_SECONDS
        if now >= max(connection.silent_since + patience, connection.probed_at + _PROBE_SECONDS):
            connection.probed_at = now
            self.suspects.add(url)

    def receive(self, url: str, frames: list[memoryview]) -> None:
        connection = self._connections.get(url)
        if connection is None:
            return
        try:
            request_id, reply = self._decode(frames[0])
        except ProtocolError as error:
            self._garbled = error
            return
        self.news += 1
        connection.heard, connection.silent_since = True, NEVER
        if isinstance(reply, wire.Pong):
            connection.stalled = reply.stalled
            self._give_up(url, connection, reply.oldest_pending)
            return
        if isinstance(reply, wire.Metadata):
            self._learn([each for _, each in reply.nodes if each])
        elif isinstance(reply, wire.Error) and reply.code in _ELSEWHERE and url == self.url:
            self._move_home()
        if call := connection.calls.pop(request_id, None):
            call[1](reply.exception() if isinstance(reply, wire.Error) else reply, frames[1:])

    def is_silent(self, url: str) -> bool:
        connection = self._connections.get(url)
        if connection is None:
            return False
        patience = _DOUBT_SECONDS if connection.heard else PING_SECONDS
        return connection.stalled or self.clock() - connection.silent_since >= patience

    def _learn(self, nodes: list[str]) -> None:
        self._nodes = nodes
        for url in [each for each in self._connections if nodes and each not in nodes]:
            if self.is_silent(url):
                self.drop(url)
                self.departures += 1

    def _move_home(self) -> None:
        known = list(dict.fromkeys([*self._nodes, *self.seeds]))
        at = known.index(self.url) + 1 if self.url in known else 0
        self.url = min(known[at:] + known[:at], key=self.is_silent)

    def _look_around(self, now: float) -> float:
        """While a node is silent, ask another where things are. Return when to do so again."""
        if not any(map(self.is_silent, self._connections)):
            return NEVER
        if now >= self._survey_at:
            self._survey_at, self.news = now + _SURVEY_SECONDS, self.news + 1
            if self.is_silent(self.url):
                self._move_home()
            if self.reach(self.url):
                self._post(self.url, wire.GetMetadata([]), ())
        return self._survey_at

    def drop(self, url: str) -> None:
        """Close the socket, and fail what waits for it."""
        if connection := self._connections.pop(url, None):
            self.outbox.append((url, None))
            self.news += 1
            self._give_up(url, connection, NEVER)

    def _give_up(self, url: str, connection: _Connection, below_id: float) -> None:
        for request_id in [each for each in connection.calls if each < below_id]:
            error = OutcomeUnknownError(f"the connection to {url} broke before the answer came")
            connection.calls.pop(request_id)[1](error, [])

    def advance(self) -> float:
        """Do what is due. Return when to be called again."""
        now, wake_at = self.clock(), NEVER
        for url, connection in list(self._connections.items()):
            if now - connection.silent_since >= _RESET_SECONDS:
                self.drop(url)
                continue
            if now >= connection.next_ping_at():
                self._ping(url, connection)
            wake_at = min(wake_at, connection.next_ping_at())
        return min(wake_at, self._look_around(now)) if self._nodes or self.seeds[1:] else wake_at

    def no_answer(self, url: str, waited: float) -> BrokerUnavailableError:
        detail = self._garbled or "is it running?"
        return BrokerUnavailableError(f"no answer from a broker at {url} in {waited:g} s; {detail}")

    def _await_contact(
        self, url: str | None, timeout: float, deadline: float, *, as_owner: bool
    ) -> Script[str]:
        """With None, of whichever node is home by then."""
        while True:
            if as_owner and self._nodes and url not in self._nodes:
                raise NotOwnerError(f"the node at {url} has left the cluster")
            if self.reach(node := url or self.url):
                return node
            if self.clock() >= deadline:
                raise self.no_answer(node, timeout)
            yield deadline

    def ask(
        self, request: wire.Request, kind: type[Answer], timeout: float, url: str | None = None
    ) -> Script[Answer]:
        """Send a request until it is answered, or has failed for good."""
        deadline = self.clock() + timeout
        only_once = isinstance(request, _UNREPEATABLE)
        writes = only_once or isinstance(request, wire.Commit | wire.EndTransaction)
        as_owner = bool(url) and isinstance(request, wire.OffsetsRequest)
        failures, in_doubt = 0, False
        if only_once:  # So that it does not go to a node that died while the client was idle.
            yield from self.ask(wire.GetMetadata([]), wire.Metadata, timeout)
        try:
            while True:
                node = yield from self._await_contact(url, timeout, deadline, as_owner=as_owner)
                replies: list[wire.Reply | TailraceError] = []
                self.send(node, request, (), lambda reply, _, to=replies: to.append(reply))  # type: ignore[misc]
                while not replies:
                    if self.clock() >= deadline:
                        error = self.no_answer(node, timeout)
                        raise OutcomeUnknownError(*error.args) if writes else error
                    yield deadline
                if isinstance(replies[0], kind):
                    return replies[0]
                failure = as_error(replies[0])
                failures, in_doubt = failures + 1, in_doubt or (writes and failure.maybe_written)
                moved = as_owner and isinstance(failure, NotOwnerError)
                if moved or (only_once and in_doubt) or isinstance(failure, NotEnlistedError):
                    raise failure
                yield from self.back_off(failure, failures, deadline)
        except TailraceError as last:
            last.maybe_written |= in_doubt
            raise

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
        session.closed = "a client cannot be used after a fork; make a new one in the child"
        for step in session.after_fork:
            step()


os.register_at_fork(after_in_child=_close_all_in_child)
