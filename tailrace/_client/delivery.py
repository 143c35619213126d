"""Gets a producer's sealed stages to their partitions, in order, through retries.

Batches are pipelined. A partition takes one only after the one before it by sequence, so none can
overtake a failed one, and it answers a repeat with the offset that it gave the first time. After a
failure the rest is sent again, in order. A batch that has been given up leaves a hole in the
sequence, which the next may skip because it says that it is the oldest.
"""

import functools
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from tailrace import _wire as wire
from tailrace._client.identity import Identity
from tailrace._client.session import NEVER, Lane, Session, as_error, backoff_seconds
from tailrace._client.stage import Batch, Stage
from tailrace._errors import (
    DeliveryTimeoutError,
    NotEnlistedError,
    NotOwnerError,
    OutcomeUnknownError,
    RecordTooLargeError,
    TailraceError,
    UnknownTopicError,
)
from tailrace._limits import (
    CREDIT_BYTES,
    MAX_BATCH_BYTES,
    MAX_UNSETTLED_BATCHES,
    MIB,
    REQUEST_COST_BYTES,
    USUAL_BATCH_BYTES,
    format_bytes,
)
from tailrace._records.layout import set_attributes

if TYPE_CHECKING:
    from tailrace._records.builder import BatchBuilder

_MAX_REQUEST_BYTES = MIB
_MAX_REQUEST_PARTS = 1024
_NOTHING = memoryview(b"")


class _Topic:
    def __init__(self, name: str) -> None:
        self.name = name
        self.id = 0
        self.lanes: list[Lane] = []
        self.max_batch_bytes = 0
        self.catalog_version = -1
        """Of its metadata. -1 if that is known to be wrong."""
        self.asking = False
        self.retry_at = 0.0
        self.failures = 0
        self.last_error: TailraceError | None = None
        self.unrouted: deque[Stage] = deque()
        self.queues: dict[int, _Queue] = {}
        self.keyless = random.getrandbits(16)


class _Queue:
    """The batches of one partition."""

    def __init__(self, topic: _Topic, partition: int) -> None:
        self.topic = topic
        self.partition = partition
        self.waiting: deque[Batch] = deque()
        self.run: deque[Batch] = deque()
        """Sent in this run, from the oldest that is not settled."""
        self.in_flight = 0
        self.retry_at = 0.0
        self.failures = 0
        self.broken = False
        """One has failed. Once the others in flight are answered, a new run starts."""

    @property
    def slot(self) -> wire.Slot:
        return self.topic.name, self.partition, self.topic.id

    def start_run(self) -> None:
        self.waiting.extendleft(reversed(self.run))
        self.run.clear()
        self.broken = False

    def has_window(self) -> bool:
        """Whether the partition would still recognise the oldest batch, after one more."""
        while self.run and self.run[0].stage is None:
            self.run.popleft()
        if not self.run or self.waiting[0].numbers:
            return True
        first, last = self.run[0].numbers, self.run[-1].numbers
        assert first
        assert last
        return last[0] - first[0] + 1 < MAX_UNSETTLED_BATCHES


class Delivery:
    """`on_done(stage)` is called once for each stage, when all of its records have an outcome."""

    def __init__(
        self,
        session: Session,
        builder: "BatchBuilder",
        identity: Identity,
        on_done: Callable[[Stage], None],
    ) -> None:
        self._session = session
        self._builder = builder
        self.identity = identity
        """To be replaced only while no stage is unsettled."""
        self._on_done = on_done
        self._topics: dict[str, _Topic] = {}
        self._unrouted: dict[_Topic, None] = {}
        self._ready: dict[_Queue, None] = {}
        """The queues that have batches waiting, in the order in which they are to be served."""
        self._charged: defaultdict[Lane, int] = defaultdict(int)
        self._catalog_version = 0
        self._departures = session.departures

    def afresh(self) -> "Delivery":
        """One with no queues, to which the unsettled stages can be added again."""
        return Delivery(self._session, self._builder, self.identity, self._on_done)

    def add(self, stage: Stage) -> None:
        topic = self._topics.get(stage.topic)
        if topic is None:
            topic = self._topics[stage.topic] = _Topic(stage.topic)
        topic.unrouted.append(stage)
        self._unrouted[topic] = None

    def advance(self, now: float) -> float:
        """Send what can be sent. Return when a retry is due."""
        wake_at = NEVER
        if self._departures != self._session.departures:
            self._departures = self._session.departures
            for topic in self._topics.values():
                topic.catalog_version = -1
        for topic in list(self._unrouted):
            if self._knows(topic, now):
                while topic.unrouted:
                    self._route(topic, topic.unrouted.popleft())
            if not topic.unrouted:
                del self._unrouted[topic]
            elif topic.retry_at > now:
                wake_at = min(wake_at, topic.retry_at)
        by_lane = defaultdict(list)
        for queue in self._ready:
            topic = queue.topic
            retry_at = max(queue.retry_at, topic.retry_at)
            if retry_at > now:
                wake_at = min(wake_at, retry_at)
            elif self._knows(topic, now) and self._may_send(queue):
                # It is for the broker to say that there is no such partition.
                known = queue.partition < len(topic.lanes)
                by_lane[topic.lanes[queue.partition if known else 0]].append(queue)
        for lane, queues in by_lane.items():
            if self._session.reach(lane.url):
                self._send(lane, deque(queues))
        return wake_at

    def _may_send(self, queue: _Queue) -> bool:
        return not queue.broken and queue.has_window() and self.identity.admits(queue.slot)

    def _knows(self, topic: _Topic, now: float) -> bool:
        """Return whether the topic's metadata is current, and ask for it if not."""
        if topic.catalog_version >= self._catalog_version:
            return True
        url = self._session.url
        if not topic.asking and now >= topic.retry_at and self._session.reach(url):
            topic.asking = True
            request = wire.GetMetadata([topic.name], create=True)
            self._session.send(url, request, (), functools.partial(self._on_metadata, topic))
        return False

    def _on_metadata(self, topic: _Topic, reply: wire.Reply | TailraceError, _: object) -> None:
        topic.asking = False
        if isinstance(reply, wire.Metadata):
            (found,) = reply.topics
            if topic.id not in (0, found.id) and len(found.owners) != len(topic.lanes):
                cause = f"topic {topic.name!r} was deleted, and made anew with other partitions"
                self._fail_routed(topic, UnknownTopicError(cause))
            topic.id, topic.lanes = found.id, self._session.lanes(reply, found)
            topic.max_batch_bytes = min(USUAL_BATCH_BYTES, found.batch_bytes)
            topic.catalog_version = self._catalog_version = reply.catalog_version
            topic.failures, topic.last_error = 0, None
            return
        error = as_error(reply)
        if error.retriable:
            topic.failures, topic.last_error = topic.failures + 1, error
            topic.retry_at = self._session.clock() + backoff_seconds(topic.failures)
            return
        self._fail_routed(topic, error)
        while topic.unrouted:
            self._finish(topic.unrouted.popleft(), error)

    def _route(self, topic: _Topic, stage: Stage) -> None:
        if stage.packed and not stage.batches:
            topic.keyless = (topic.keyless + 1) % len(topic.lanes)
            opened_ms = int((time.time() - self._session.clock() + stage.opened_at) * 1000)
            all_built = self._builder.build(
                stage.packed, opened_ms, len(topic.lanes), topic.keyless, topic.max_batch_bytes
            )
            stage.batches = [Batch(stage, built) for built in all_built]
        stage.packed = b""
        unsettled = [batch for batch in stage.batches if batch.stage]
        stage.unsettled = len(unsettled)
        if not unsettled:
            self._finish(stage, None)
        for batch in unsettled:
            batch.maybe_written, batch.sent = batch.maybe_written or batch.sent, False
            if len(batch.data) > MAX_BATCH_BYTES:  # ZeroMQ would hang up on it without a word.
                cause = f"record of {format_bytes(len(batch.data))} exceeds max_message_bytes"
                self._settle(batch, None, RecordTooLargeError(f"{cause} of topic {topic.name!r}"))
                continue
            queue = topic.queues.get(batch.partition)
            if queue is None:
                queue = topic.queues[batch.partition] = _Queue(topic, batch.partition)
            queue.waiting.append(batch)
            self._ready[queue] = None

    def _send(self, lane: Lane, queues: deque[_Queue]) -> None:
        """Send requests for as long as the lane has credit, taking from the queues in turn."""
        while queues:
            taken: list[tuple[_Queue, Batch]] = []
            parts = []
            charged, cost = self._charged[lane], REQUEST_COST_BYTES
            while queues and cost < _MAX_REQUEST_BYTES and len(taken) < _MAX_REQUEST_PARTS:
                queue = queues[0]
                batch = queue.waiting[0]
                if (charged or taken) and charged + cost + len(batch.data) > CREDIT_BYTES:
                    break
                cost += len(batch.data)
                parts.append(wire.ProducePart(*queue.slot, oldest=not queue.run))
                taken.append((queue, self._launch(queue)))
                queues.popleft()
                del self._ready[queue]
                if queue.waiting:
                    self._ready[queue] = None
                    if queue.has_window():
                        queues.append(queue)
            if not taken:
                return
            self._charged[lane] += cost
            on_reply = functools.partial(self._on_produced, lane, cost, taken)
            payloads = [batch.data for _, batch in taken]
            self._session.send(lane.url, wire.Produce(parts, "batch"), payloads, on_reply)

    def _launch(self, queue: _Queue) -> Batch:
        batch, identity = queue.waiting.popleft(), self.identity
        batch.numbers = batch.numbers or identity.number(queue.topic.name, batch)
        set_attributes(batch.data, identity.attributes)
        self._builder.seal(batch.data, identity.producer_id, identity.epoch, batch.numbers[1])
        queue.run.append(batch)
        queue.in_flight += 1
        batch.sent = True
        return batch

    def _on_produced(
        self,
        lane: Lane,
        cost: int,
        taken: list[tuple[_Queue, Batch]],
        reply: wire.Reply | TailraceError,
        _: object,
    ) -> None:
        self._charged[lane] -= cost
        if isinstance(reply, wire.Produced):
            self._catalog_version = max(self._catalog_version, reply.catalog_version)
            outcomes = [
                part.error.exception() if part.error else part.offset for part in reply.parts
            ]
        else:
            outcomes = [as_error(reply)] * len(taken)
        for (queue, batch), outcome in zip(taken, outcomes, strict=True):
            queue.in_flight -= 1
            batch.sent = False
            if isinstance(outcome, TailraceError):
                self._on_failure(queue, batch, outcome)
            else:
                queue.failures, queue.topic.last_error = 0, None
                self._settle(batch, outcome, None)
            while queue.run and queue.run[0].stage is None:
                queue.run.popleft()
            if queue.broken and not queue.in_flight:
                queue.retry_at = self._session.clock() + backoff_seconds(queue.failures)
                queue.start_run()
                self._drop_settled(queue)

    def _on_failure(self, queue: _Queue, batch: Batch, error: TailraceError) -> None:
        batch.maybe_written |= error.maybe_written
        moved = isinstance(error, NotOwnerError | UnknownTopicError)
        if moved or isinstance(error, OutcomeUnknownError):
            queue.topic.catalog_version = -1
        if isinstance(error, NotEnlistedError):
            self.identity.refused(queue.slot)
        if not (error.retriable or moved):
            self._settle(batch, None, error)
        elif not queue.broken:
            queue.failures += 1
            queue.topic.last_error = error
        queue.broken = True

    def _drop_settled(self, queue: _Queue) -> None:
        queue.waiting = deque(batch for batch in queue.waiting if batch.stage)
        if queue.waiting:
            self._ready[queue] = None
        else:
            self._ready.pop(queue, None)

    def _fail_routed(self, topic: _Topic, error: TailraceError) -> None:
        for queue in topic.queues.values():
            for batch in queue.waiting:
                self._settle(batch, None, error)
            self._drop_settled(queue)

    def abandon(self, stages: list[Stage], reason: str | TailraceError) -> None:
        """Fail whatever is still open in these stages: with that error, or else as late."""
        touched = set()
        for stage in stages:
            topic = self._topics.get(stage.topic) or _Topic(stage.topic)
            if isinstance(reason, UnknownTopicError):
                topic.catalog_version = -1
            cause = topic.last_error or f"no answer from {self._session.url}"
            message = f"records for topic {stage.topic!r} were not acknowledged {reason}: {cause}"
            error = DeliveryTimeoutError(message) if isinstance(reason, str) else reason
            for batch in stage.batches:
                self._settle(batch, None, error)
                touched.add(topic.queues.get(batch.partition))
            if not stage.done:
                if stage in topic.unrouted:
                    topic.unrouted.remove(stage)
                self._finish(stage, error)
        for queue in filter(None, touched):
            self._drop_settled(queue)

    def _settle(self, batch: Batch, offset: int | None, error: TailraceError | None) -> None:
        stage = batch.stage
        if stage is None:
            return
        if error and (batch.maybe_written or batch.sent):
            error = type(error)(*error.args)  # Other batches may share the original.
            error.maybe_written = True
        batch.stage, batch.data, batch.offset, batch.error = None, _NOTHING, offset, error
        stage.error = stage.error or error
        stage.unsettled -= 1
        if not stage.unsettled:
            self._finish(stage, None)

    def _finish(self, stage: Stage, error: TailraceError | None) -> None:
        for batch in stage.batches if error else ():
            batch.error = batch.error or error
        stage.done, stage.packed, stage.error = True, b"", stage.error or error
        self._on_done(stage)
