"""Keeps a consumer in its group, whatever its application is doing, and learns what is its own.

One heartbeat is always out. The coordinator holds it until there is news or the interval is over.
An answer is a *lease*: the member cannot be evicted within `session_timeout` of when it asked.
"""

import functools
import math
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._client.identity import random_id
from tailrace._client.session import NEVER, Session, as_error, backoff_seconds
from tailrace._errors import (
    FencedError,
    InvalidArgumentError,
    NotAuthorizedError,
    RebalancedError,
    TailraceError,
)
from tailrace._limits import MAX_POLL_INTERVAL_MS, MAX_SESSION_TIMEOUT_MS

DEFAULT_SESSION_TIMEOUT = 10.0
DEFAULT_MAX_POLL_INTERVAL = 300.0
_MAX_HEARTBEAT_SECONDS = 3.0

OnPartitions = Callable[[list[tuple[str, int]]], object]


class GroupOptions(NamedTuple):
    name: str
    member_id: str | None
    session_timeout_ms: int
    max_poll_interval_ms: int
    on_assign: OnPartitions | None
    on_revoke: OnPartitions | None


def heartbeat_seconds(session_timeout_ms: int) -> float:
    return min(session_timeout_ms / 3000, _MAX_HEARTBEAT_SECONDS)


def options(
    name: str | None,
    member_id: str | None,
    session_timeout: float,
    max_poll_interval: float,
    on_assign: OnPartitions | None,
    on_revoke: OnPartitions | None,
) -> GroupOptions | None:
    if name is None:
        if member_id is not None or on_assign or on_revoke:
            raise InvalidArgumentError("member_id, on_assign and on_revoke need a group")
        return None
    return GroupOptions(
        arguments.label("group", name),
        None if member_id is None else arguments.label("member_id", member_id),
        arguments.timeout_ms("session_timeout", session_timeout, MAX_SESSION_TIMEOUT_MS),
        arguments.timeout_ms("max_poll_interval", max_poll_interval, MAX_POLL_INTERVAL_MS),
        arguments.function("on_assign", on_assign),
        arguments.function("on_revoke", on_revoke),
    )


class Membership:
    """`on_change` is called whenever the consumer should look here before it hands out more."""

    def __init__(
        self,
        session: Session,
        options: GroupOptions,
        topics: list[str],
        on_change: Callable[[], None],
    ) -> None:
        self.topics = topics
        self.member: wire.Member | None = None
        """None while it is out of the group."""
        self.assigned: set[wire.Slot] = set()
        self.held: set[wire.Slot] = set()
        """What the consumer has taken up, and not let go of."""
        self.settled = False
        self.catalog_version = 0
        self.leased_until = -NEVER
        self.heard_at = self.polled_at = -NEVER
        self.last_error: TailraceError | None = None
        self.leaving = False
        self._session = session
        self._options = options
        self._on_change = on_change
        self._heartbeat: wire.Heartbeat | None = None
        """The one whose answer counts."""
        self._retry_at = 0.0
        self._failures = 0
        self._instances: deque[int] = deque(maxlen=wire.MAX_REJOINS)
        """Its latest ones, from the first that the group took."""

    def join(self) -> None:
        instance = random_id()
        if self._instances:
            self._instances.append(instance)
        name = f"{socket.gethostname()}-{os.getpid()}-{instance % 2**32:08x}"
        self.member = wire.Member(self._options.member_id or name, instance)
        self.polled_at, self.last_error = self._session.clock(), None
        self.report_now()

    def report_now(self) -> None:
        """Replace the heartbeat that is out, because it no longer tells the truth."""
        self._heartbeat = None
        self._session.news += 1

    def leave(self) -> None:
        """If the broker is away, the session runs out instead."""
        if self.member and self._session.reach(self._session.url):
            request = wire.Leave(self._options.name, self.member)
            self._session.send(self._session.url, request, (), self._on_left)
            self.leaving = True
        self._drop_out()

    def _on_left(self, *_: object) -> None:
        self.leaving = False

    def _drop_out(self) -> None:
        self.member = self._heartbeat = None
        self.assigned, self.settled, self.leased_until = set(), False, -NEVER
        self._session.news += 1
        self._on_change()

    def advance(self, now: float) -> float:
        """Do what is due. Return when to be called again."""
        overdue_at = self.polled_at + self._options.max_poll_interval_ms / 1000
        if self.member and now >= overdue_at:
            self.leave()
        if self.member is None:
            return NEVER
        if -NEVER < self.leased_until <= now:
            self.leased_until = -NEVER
            self._on_change()
        if not self._heartbeat and now >= self._retry_at and self._session.reach(self._session.url):
            self._beat(self.member, now)
        return min(at for at in (overdue_at, self.leased_until, self._retry_at) if at > now)

    def _beat(self, member: wire.Member, now: float) -> None:
        options = self._options
        wait = min(
            heartbeat_seconds(options.session_timeout_ms), max(0.0, self.leased_until - now) / 2
        )
        heartbeat = wire.Heartbeat(
            options.name,
            member,
            self.topics,
            options.session_timeout_ms,
            options.max_poll_interval_ms,
            [wire.Part(*slot) for slot in self.held - self.assigned],
            [] if member.generation else list(self._instances),
            math.ceil(wait * 1000),
        )
        on_reply = functools.partial(self._on_reply, heartbeat, now)
        self._session.send(self._session.url, heartbeat, (), on_reply)
        self._heartbeat = heartbeat

    def _on_reply(
        self, asked: wire.Heartbeat, sent_at: float, reply: wire.Reply | TailraceError, _: object
    ) -> None:
        if asked is not self._heartbeat:
            return
        self._heartbeat = None
        if not isinstance(reply, wire.Assignment):
            self._on_failure(asked.member, as_error(reply))
            return
        if not self._instances:
            self._instances.append(asked.member.instance)
        self.leased_until = sent_at + self._options.session_timeout_ms / 1000
        self.settled, self.catalog_version = reply.settled, reply.catalog_version
        self._failures, self.last_error, self.heard_at = 0, None, self._session.clock()
        if reply.parts is not None:
            self._on_change()
            self.assigned = {part.slot for part in reply.parts}
            self.member = wire.Member(asked.member.id, asked.member.instance, reply.generation)

    def _on_failure(self, member: wire.Member, error: TailraceError) -> None:
        self._failures, self.last_error = self._failures + 1, error
        self._retry_at = self._session.clock() + backoff_seconds(self._failures)
        refused = not member.generation and not error.retriable
        if refused or isinstance(error, RebalancedError | FencedError | NotAuthorizedError):
            self._drop_out()
