"""Opens a queue, and keeps track of which worker owns each of its partitions."""

import functools
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from tailrace._client.jobs import BaseJob, QueueOptions
from tailrace._client.queue_admin import QueueAdminCore
from tailrace._protocol import errors, wire
from tailrace._protocol.errors import TailraceError
from tailrace._protocol.retries import backoff_seconds, random_id
from tailrace._transport.paths import Paths
from tailrace._transport.session import NEVER, Outcome, Script, Session, WorkerAddress, as_error

_REFRESH_SECONDS = 5.0
"""In a cluster, a partition can move to a worker that this client does not ask, so it looks."""


@dataclass(eq=False)
class QueueOwner:
    """A worker that has some of the topic's partitions. It gets one `Take` at a time."""

    address: WorkerAddress
    partitions: list["PartitionJobs"] = field(default_factory=list)
    take: wire.Take | None = None
    url: str = ""
    sent_at: float = 0.0
    has_jobs: bool = False
    empty_at: float = -NEVER
    """When the last `Take` was sent that found nothing."""
    retry_at: float = 0.0
    failures: int = 0
    error: TailraceError | None = None

    @property
    def may_lend(self) -> bool:
        """Whether jobs may be on their way from there."""
        return bool(self.take and self.take.max_jobs)


@dataclass(eq=False)
class PartitionJobs:
    number: int
    owner: QueueOwner
    held: dict[int, BaseJob[Any, Any]] = field(default_factory=dict)
    """The jobs that were handed out, until their verdicts are durable."""
    unsent: list[tuple[BaseJob[Any, Any], Any]] = field(default_factory=list)
    """Some of those, each with its verdict."""
    epoch: int = 0
    """The latest epoch that jobs have come with."""
    gaps: list[tuple[int, int]] = field(default_factory=list)
    repeat: bool = False
    must_renew: bool = False
    must_report: bool = False
    """The broker may think that this client has other jobs than it has."""
    used_at: float = 0.0
    retry_at: float = 0.0
    failures: int = 0


class QueueRoutes:
    member: wire.QueueMember

    def __init__(self, session: Session, options: QueueOptions) -> None:
        self.owners: list[QueueOwner] = []
        self.partitions: list[PartitionJobs] = []
        self.topic_id = self.catalog_version = 0
        self.ended: TailraceError | None = None
        """Why the queue is gone for good."""
        self.paths = Paths(session)
        self._session = session
        self._options = options
        self._refresh_at = NEVER
        self._asking = False
        self._failures = self._sequence = 0
        self._departures = session.departures

    def next_sequence(self) -> int:
        self._sequence += 1
        return self._sequence

    def open(self) -> Script[None]:
        options = self._options
        wanted = wire.DeclareQueue(options.topic, options.group, options.dead_letter)
        wanted.order_by_key = options.order_by_key
        admin = QueueAdminCore(self._session, options.timeout)
        queue, metadata = yield from admin.open_queue(wanted, options.start)
        limits = options.lease_ms, options.max_attempts
        self.member = wire.QueueMember(
            queue.group, queue.id, queue.dead_letter, random_id(), *limits
        )
        self.topic_id = metadata.topics[0].id
        self._adopt(metadata)
        self.catalog_version = max(self.catalog_version, queue.id)

    def _adopt(self, metadata: wire.Metadata) -> None:
        known = {owner.address: owner for owner in self.owners}
        by_owner: dict[QueueOwner, list[PartitionJobs]] = {}
        for number, address in enumerate(self._session.owners(metadata, metadata.topics[0])):
            owner = known.setdefault(address, QueueOwner(address))
            self.partition(number, owner).owner = owner
            by_owner.setdefault(owner, []).append(self.partitions[number])
        for owner, partitions in by_owner.items():
            owner.partitions = partitions
        self.owners, self.catalog_version = list(by_owner), metadata.catalog_version
        in_cluster = any(url for _, url in metadata.nodes)
        self._refresh_at = self._session.clock() + _REFRESH_SECONDS if in_cluster else NEVER

    def partition(self, number: int, owner: QueueOwner) -> PartitionJobs:
        """A worker may give jobs of a partition that was added after the last metadata."""
        while number >= len(self.partitions):
            self.partitions.append(PartitionJobs(len(self.partitions), owner))
        return self.partitions[number]

    # Staying up to date

    def note_version(self, catalog_version: int) -> None:
        if catalog_version > self.catalog_version:
            self._refresh_at = 0.0

    def note_error(self, error: TailraceError) -> None:
        if isinstance(error, errors.UnknownQueueError | errors.UnknownTopicError):
            self.ended = self.ended or error
        elif error.retriable:
            soon = self._session.clock() + backoff_seconds(self._failures)
            self._refresh_at = min(self._refresh_at, soon)

    def advance(self, now: float) -> float:
        """Ask for the owners if that is due. Return when it next is."""
        session = self._session
        if self._departures != session.departures:
            self._departures, self._refresh_at = session.departures, 0.0
        if self._asking or self.ended:
            return NEVER
        if now < self._refresh_at:
            return self._refresh_at
        if session.reach(url := session.url):
            self._asking = True
            on_reply = functools.partial(self._on_queues, url)
            session.send(url, wire.ListQueues(self._options.topic), (), on_reply)
        return NEVER

    def _on_queues(self, url: str, reply: Outcome, _: object) -> None:
        if not (isinstance(reply, wire.Queues) and self._session.reach(url)):
            self._on_metadata(reply, None)
            return
        queue = next((each for each in reply.found if each.group == self._options.group), None)
        if queue and queue.id == self.member.queue_id:  # Otherwise its workers say what is wrong.
            self.member = replace(self.member, dead_letter=queue.dead_letter)
        self._session.send(url, wire.GetMetadata([self._options.topic]), (), self._on_metadata)

    def _on_metadata(self, reply: Outcome, _: object) -> None:
        self._asking = False
        if not isinstance(reply, wire.Metadata) or reply.catalog_version < self.catalog_version:
            self._failures += 1
            self._refresh_at = self._session.clock() + backoff_seconds(self._failures)
            if isinstance(error := as_error(reply), errors.UnknownTopicError):
                self.ended = error
        elif reply.topics[0].id != self.topic_id:
            self.ended = errors.UnknownTopicError(f"topic {self._options.topic!r} was deleted")
        else:
            self._failures = 0
            self._adopt(reply)

    def recover(self) -> None:
        self._asking, self._refresh_at = False, 0.0
        self.paths = Paths(self._session)
        for owner in self.owners:
            owner.take = None
