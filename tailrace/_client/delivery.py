"""Gets a producer's sealed batches to their partitions, in order, through retries.

Batches are pipelined. A partition accepts them only in the order of their sequence numbers, so no
batch can overtake a failed one. It answers a repeat with the offset that it gave the first time.
After a failure, the remaining batches are sent again in order. A batch that is given up leaves a
hole in the sequence, which the next batch may skip because it is marked as the oldest.
"""

import functools
import random
import time
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from tailrace._client.batches import NO_DATA, AccumulatedBatch, ProducerBatch, gravest
from tailrace._client.encoding import RowEncoder
from tailrace._client.identity import ProducerIdentity
from tailrace._client.kernels import POLL_SECONDS, kernels
from tailrace._client.salvage import TopicRules, is_about_some_records, salvage
from tailrace._protocol import errors, limits, wire
from tailrace._protocol.errors import RecordTooLargeError, TailraceError
from tailrace._protocol.limits import MAX_BATCH_BYTES, format_bytes
from tailrace._protocol.records.layout import NULL, set_attributes
from tailrace._protocol.retries import backoff_seconds
from tailrace._transport.paths import Paths
from tailrace._transport.session import NEVER, Outcome, Session, WorkerAddress, as_error, copy_of

_MAX_REQUEST_BYTES = limits.MIB
_MAX_REQUEST_PARTS = 1024
_MAX_ALONE = limits.MAX_UNSETTLED_BATCHES // 2
"""How many lone records may be on their way to a partition. Further ones gather in a batch."""
_ONLY_ROW = (0,)


class _TopicState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.id = 0
        self.addresses: list[WorkerAddress] = []
        self.rules = TopicRules(name, 0, 0, needs_keys=False)
        self.catalog_version = -1
        """The catalog version of the topic's metadata, or -1 if that is known to be stale."""
        self.asking = False
        self.retry_at = 0.0
        self.failures = 0
        self.last_error: TailraceError | None = None
        self.unrouted: OrderedDict[AccumulatedBatch, None] = OrderedDict()
        self.queues: dict[int, _PartitionBatches] = {}
        self.keyless = random.getrandbits(16)


class _PartitionBatches:
    """The batches of one partition."""

    def __init__(self, topic: _TopicState, partition: int) -> None:
        self.topic = topic
        self.partition = partition
        self.waiting: deque[ProducerBatch] = deque()
        self.sent: deque[ProducerBatch] = deque()
        """The batches sent since the last retry, from the oldest that has no outcome."""
        self.in_flight = 0
        self.retry_at = 0.0
        self.failures = 0
        self.broken = False
        """A batch has failed. Once the others in flight are answered, all are sent again."""

    @property
    def tp(self) -> wire.TopicPartition:
        return self.topic.name, self.partition, self.topic.id

    def start_retry(self) -> None:
        self.waiting.extendleft(reversed(self.sent))
        self.sent.clear()
        self.broken = False

    def has_window(self, identity: ProducerIdentity) -> bool:
        """Whether the partition would still recognise the oldest batch, after one more."""
        while self.sent and self.sent[0].parent is None:
            self.sent.popleft()
        if not self.sent or (self.waiting and self.waiting[0].ordinal is not None):
            return True
        # Later batches count though they have left `sent`, as the acknowledged do in a retry.
        return identity.batches_since(self.topic.name, self.sent[0]) < limits.MAX_UNSETTLED_BATCHES


_Taken = list[tuple[_PartitionBatches, ProducerBatch]]
"""The batches of one request, each with its queue."""


class Delivery:
    """`on_done` is called for each accumulated batch when all of its records have an outcome.

    `on_failure(topic, count, error)` is called as soon as some records have failed.
    """

    def __init__(
        self,
        session: Session,
        compression: str,
        partitioner: str,
        identity: ProducerIdentity,
        on_failure: Callable[[str, int, TailraceError], None],
        on_done: Callable[[AccumulatedBatch], None],
    ) -> None:
        self._session = session
        self._paths = Paths(session)
        self._encoder = RowEncoder(compression, partitioner)
        self.identity = identity
        """Replace it only while every batch has an outcome."""
        self._report = on_failure
        self._on_done = on_done
        self._topics: dict[str, _TopicState] = {}
        self._unrouted: dict[_TopicState, None] = {}
        self._ready: dict[_PartitionBatches, None] = {}
        """The queues that have batches waiting, in the order in which they are to be served."""
        self._charged: defaultdict[WorkerAddress, int] = defaultdict(int)
        self._urls: dict[WorkerAddress, str] = {}
        """The path by which each worker was last sent a request."""
        self._catalog_version = 0
        self._departures = session.departures

    def add(self, accumulated: AccumulatedBatch) -> None:
        topic = self._topics.get(accumulated.topic)
        if topic is None:
            topic = self._topics[accumulated.topic] = _TopicState(accumulated.topic)
        topic.unrouted[accumulated] = None
        self._unrouted[topic] = None

    def find_lane(
        self, name: str, row: list[Any]
    ) -> tuple[_PartitionBatches, WorkerAddress, str] | None:
        """Return the queue, the worker and the URL for a row, if it has nothing to wait for.

        The row loses the partition that it names.
        """
        topic, session = self._topics.get(name), self._session
        if topic is None or topic.catalog_version < self._catalog_version:
            return None
        if self._unrouted or self._ready or self._departures != session.departures:
            return None
        keyless = (topic.keyless + 1) % len(topic.addresses)
        partition = self._encoder.partition_of(row, len(topic.addresses), keyless)
        queue = topic.queues.get(partition)
        if queue is None or queue.broken or queue.failures or partition >= len(topic.addresses):
            return None
        if queue.sent and (len(queue.sent) >= _MAX_ALONE or not queue.has_window(self.identity)):
            return None
        url = self._paths.route(address := topic.addresses[partition])
        if url is None or url != self._urls.get(address) or self._charged[address] > limits.MIB:
            return None
        if not session.supports(url, wire.CHECKED_RECORDS):
            return None
        topic.keyless = keyless
        return queue, address, url

    def send_alone(
        self,
        accumulated: AccumulatedBatch,
        queue: _PartitionBatches,
        address: WorkerAddress,
        url: str,
    ) -> None:
        data, rules = accumulated.packed, queue.topic.rules
        batch = ProducerBatch(accumulated, queue.partition, "records", data, _ONLY_ROW, rules)
        accumulated.batches, accumulated.unsettled, accumulated.packed = [batch], 1, b""
        request = wire.Produce([self._seal(queue, batch)], "records", self._catalog_version)
        self._charged[address] += (cost := limits.REQUEST_COST_BYTES + len(data))
        on_reply = functools.partial(self._on_produced, address, cost, [(queue, batch)])
        self._session.send(url, request, (data,), on_reply)

    def advance(self, now: float) -> float:
        """Send what can be sent. Return when a retry is due."""
        wake_at = NEVER
        if self._departures != self._session.departures:
            self._departures = self._session.departures
            for topic in self._topics.values():
                topic.catalog_version = -1
        if not (self._unrouted or self._ready):
            return wake_at
        for topic in list(self._unrouted):
            if self._knows(topic, now) and not (self._encoder.compresses and self._lacks_kernels()):
                while topic.unrouted:
                    self._route(topic, topic.unrouted.popitem(last=False)[0])
            if not topic.unrouted:
                del self._unrouted[topic]
            elif topic.retry_at > now:
                wake_at = min(wake_at, topic.retry_at)
        by_worker = defaultdict(list)
        for queue in list(self._ready):
            topic = queue.topic
            retry_at = max(queue.retry_at, topic.retry_at)
            if retry_at > now:
                wake_at = min(wake_at, retry_at)
            elif self._knows(topic, now) and self._may_send(queue):
                # It is for the broker to say that there is no such partition.
                known = queue.partition < len(topic.addresses)
                by_worker[topic.addresses[queue.partition if known else 0]].append(queue)
        for address, queues in by_worker.items():
            url = self._paths.route(address)
            # A new path is taken only when the old one is empty, so that no batch overtakes.
            if url and (url == self._urls.get(address) or not self._charged[address]):
                self._urls[address] = url
                if self._session.supports(url, wire.CHECKED_RECORDS) or self._as_batches(queues):
                    self._send(address, url, deque(queues))
        return wake_at

    def _lacks_kernels(self) -> bool:
        if not kernels.is_ready():
            self._session.notify_at(self._session.clock() + POLL_SECONDS)
        return not kernels.loaded

    def _as_batches(self, queues: list[_PartitionBatches]) -> bool:
        """Prepare for an older broker, which would skip the fields that make a retry safe."""
        if self._lacks_kernels():
            return False
        for batch in (batch for queue in queues for batch in queue.waiting):
            if batch.form == "records" and batch.parent:
                data = self._encoder.to_batch(batch.data, batch.parent.opened_ms)
                batch.form, batch.data = "batch", data
        return True

    def _may_send(self, queue: _PartitionBatches) -> bool:
        if queue.broken:
            return False
        if queue.waiting[0].refusal:
            self._salvage(queue)
        identity = self.identity
        return bool(queue.waiting) and queue.has_window(identity) and identity.admits(queue.tp)

    def _salvage(self, queue: _PartitionBatches) -> None:
        """Replace each refused batch with those of its records that the topic takes."""
        batches = []
        for batch in queue.waiting:
            accumulated, refusal = batch.parent, batch.refusal
            if not (accumulated and refusal):
                batches.append(batch)
                continue
            valid, invalid = salvage(self._encoder, accumulated, batch, queue.topic.rules)
            # Under other rules, a try whose answer was lost may have stored it whole.
            is_in_doubt = batch.maybe_written and batch.rules != queue.topic.rules
            if is_in_doubt or len(valid) + len(invalid) == 1:
                self._settle(batch, None, refusal)
                continue
            for split, error in invalid:  # After an interruption, these are salvaged again.
                split.refusal = error
            at = accumulated.batches.index(batch)  # A recovery queues them in this order.
            accumulated.batches[at : at + 1] = [*valid, *(split for split, _ in invalid)]
            accumulated.unsettled += len(valid) + len(invalid) - 1
            for split, error in invalid:
                self._settle(split, None, error)
            batches += valid
        for batch in batches:  # There may be more batches now. None is stored, so renumber them.
            batch.ordinal = None
        queue.waiting = deque(batches)
        self._drop_settled(queue)

    def _knows(self, topic: _TopicState, now: float) -> bool:
        """Return whether the topic's metadata is current, and ask for it if not."""
        if topic.catalog_version >= self._catalog_version:
            return True
        url = self._session.url
        if not topic.asking and now >= topic.retry_at and self._session.reach(url):
            topic.asking = True
            request = wire.GetMetadata([topic.name], create=True)
            self._session.send(url, request, (), functools.partial(self._on_metadata, topic))
        return False

    def _on_metadata(self, topic: _TopicState, reply: Outcome, _: object) -> None:
        topic.asking = False
        if isinstance(reply, wire.Metadata):
            (found,) = reply.topics
            if topic.id not in (0, found.id) and len(found.owners) != len(topic.addresses):
                cause = f"topic {topic.name!r} was deleted, and made anew with other partitions"
                self._fail_routed(topic, errors.UnknownTopicError(cause))
            topic.id, topic.addresses = found.id, self._session.owners(reply, found)
            topic.rules = TopicRules.of(found)
            topic.catalog_version = self._catalog_version = reply.catalog_version
            if topic.failures:  # Else the error is a write's, which new metadata does not cure.
                topic.failures, topic.last_error = 0, None
            return
        error = as_error(reply)
        if error.retriable:
            topic.failures, topic.last_error = topic.failures + 1, error
            topic.retry_at = self._session.clock() + backoff_seconds(topic.failures)
            return
        self._fail_routed(topic, error)
        while topic.unrouted:
            self._finish(topic.unrouted.popitem(last=False)[0], error)

    def _route(self, topic: _TopicState, accumulated: AccumulatedBatch) -> None:
        """Split an accumulated batch by partition, and queue the resulting batches."""
        if (packed := accumulated.packed) and not accumulated.batches:
            count, rules = len(topic.addresses), topic.rules
            topic.keyless = (topic.keyless + 1) % count
            now_ms = int((time.time() - self._session.clock() + accumulated.opened_at) * 1000)
            accumulated.opened_ms = now_ms
            encoded = self._encoder.split(
                packed, accumulated.count, now_ms, count, topic.keyless, rules.batch_bytes
            )
            batches = [ProducerBatch(accumulated, *each, rules) for each in encoded]
            # A signal handler may have closed the producer meanwhile.
            accumulated.batches = accumulated.batches or batches
        accumulated.packed = b""
        unsettled = [batch for batch in accumulated.batches if batch.parent]
        accumulated.unsettled = len(unsettled)
        if not unsettled:
            self._finish(accumulated, None)
        for batch in unsettled:
            batch.maybe_written, batch.in_flight = batch.maybe_written or batch.in_flight, False
            if len(batch.data) > MAX_BATCH_BYTES:  # ZeroMQ would hang up on it without a word.
                cause = f"record of {format_bytes(len(batch.data))} exceeds max_message_bytes"
                self._settle(batch, None, RecordTooLargeError(f"{cause} of topic {topic.name!r}"))
                continue
            queue = topic.queues.get(batch.partition)
            if queue is None:
                queue = topic.queues[batch.partition] = _PartitionBatches(topic, batch.partition)
            queue.waiting.append(batch)
            self._ready[queue] = None

    def _send(self, address: WorkerAddress, url: str, queues: deque[_PartitionBatches]) -> None:
        """Send requests for as long as the worker gives credit, taking from the queues in turn."""
        while queues:
            taken: _Taken = []
            parts, form = [], queues[0].waiting[0].form
            charged, cost = self._charged[address], limits.REQUEST_COST_BYTES
            while queues and cost < _MAX_REQUEST_BYTES and len(taken) < _MAX_REQUEST_PARTS:
                queue = queues[0]
                batch = queue.waiting[0]
                if (charged or taken) and charged + cost + len(batch.data) > limits.CREDIT_BYTES:
                    break
                if batch.form != form:
                    break
                cost += len(batch.data)
                parts.append(self._seal(queue, queue.waiting.popleft()))
                taken.append((queue, batch))
                queues.popleft()
                del self._ready[queue]
                if queue.waiting:
                    self._ready[queue] = None
                    if queue.has_window(self.identity) and not queue.waiting[0].refusal:
                        queues.append(queue)
            if not taken:
                return
            self._charged[address] += cost
            on_reply = functools.partial(self._on_produced, address, cost, taken)
            payloads = [batch.data for _, batch in taken]
            request = wire.Produce(parts, form, self._catalog_version)
            self._session.send(url, request, payloads, on_reply)

    def _seal(self, queue: _PartitionBatches, batch: ProducerBatch) -> wire.ProducePart:
        identity, topic = self.identity, queue.topic
        data, sequence = batch.data, identity.number(topic.name, batch)
        part = wire.ProducePart(topic.name, queue.partition, topic.id, not queue.sent)
        if batch.form == "batch":
            assert isinstance(data, memoryview)
            set_attributes(data, identity.attributes)
            self._encoder.builder.seal(data, identity.producer_id, identity.epoch, sequence)
        else:
            part.checksum = zlib.crc32(data)
            part.timestamp_ms = batch.parent.opened_ms or None if batch.parent else None
            if sequence != NULL:
                part.producer_id, part.producer_epoch = identity.producer_id, identity.epoch
                part.sequence, part.transactional = sequence, bool(identity.attributes)
        queue.sent.append(batch)
        queue.in_flight += 1
        batch.in_flight = True
        return part

    def _on_produced(
        self, address: WorkerAddress, cost: int, taken: _Taken, reply: Outcome, _: object
    ) -> None:
        self._charged[address] -= cost
        if isinstance(reply, wire.Produced):
            parts = reply.parts
            if reply.catalog_version > self._catalog_version:
                self._catalog_version = reply.catalog_version
        else:
            parts = [wire.ProducedPart()] * len(taken)
            error = as_error(reply)
        for (queue, batch), part in zip(taken, parts, strict=True):
            queue.in_flight -= 1
            batch.in_flight = False
            if part.error:
                self._on_failure(queue, batch, part.error.exception())
            elif not isinstance(reply, wire.Produced):
                self._on_failure(queue, batch, error)
            else:
                queue.failures, queue.topic.last_error = 0, None
                self._settle(batch, part.offset, None)
            while queue.sent and queue.sent[0].parent is None:
                queue.sent.popleft()
            if queue.broken and not queue.in_flight:
                queue.retry_at = self._session.clock() + backoff_seconds(queue.failures)
                queue.start_retry()
                self._drop_settled(queue)

    def _on_failure(
        self, queue: _PartitionBatches, batch: ProducerBatch, error: TailraceError
    ) -> None:
        batch.maybe_written |= error.maybe_written
        moved = isinstance(error, errors.NotOwnerError | errors.UnknownTopicError)
        if moved or isinstance(error, errors.OutcomeUnknownError):
            queue.topic.catalog_version = -1
        if isinstance(error, errors.NotEnlistedError):
            self.identity.refused(queue.tp)
        if is_about_some_records(error) and len(batch.rows) > 1:
            batch.refusal, queue.topic.catalog_version = error, -1
        elif not (error.retriable or moved):
            self._settle(batch, None, error)
        elif not queue.broken:
            queue.failures += 1
            queue.topic.last_error = error
        queue.broken = True

    def _drop_settled(self, queue: _PartitionBatches) -> None:
        queue.waiting = deque(batch for batch in queue.waiting if batch.parent)
        if queue.waiting:
            self._ready[queue] = None
        else:
            self._ready.pop(queue, None)

    def _fail_routed(self, topic: _TopicState, error: TailraceError) -> None:
        for queue in topic.queues.values():
            for batch in queue.waiting:
                self._settle(batch, None, error)
            self._drop_settled(queue)

    def abandon(self, batches: list[AccumulatedBatch], reason: str | TailraceError) -> None:
        """Fail the records that have no outcome yet: with that error, or else as timed out."""
        touched: set[_PartitionBatches | None] = set()
        for accumulated in batches:
            topic = self._topics.get(accumulated.topic) or _TopicState(accumulated.topic)
            if isinstance(reason, errors.UnknownTopicError):
                topic.catalog_version = -1
            cause = topic.last_error or f"no answer from {self._session.url}"
            message = f"records for topic {topic.name!r} were not acknowledged {reason}: {cause}"
            error = errors.DeliveryTimeoutError(message) if isinstance(reason, str) else reason
            touched.update(topic.queues.get(batch.partition) for batch in accumulated.batches)
            topic.unrouted.pop(accumulated, None)
            accumulated.pack()  # Its sealing may have been interrupted.
            self._finish(accumulated, error)
        for queue in filter(None, touched):
            self._drop_settled(queue)

    def _settle(
        self, batch: ProducerBatch, offset: int | None, error: TailraceError | None
    ) -> None:
        if accumulated := batch.parent:
            self._record(accumulated, batch, offset, error)
            accumulated.unsettled -= 1
            if not accumulated.unsettled:
                self._finish(accumulated, None)

    def _record(
        self,
        accumulated: AccumulatedBatch,
        batch: ProducerBatch,
        offset: int | None,
        error: TailraceError | None,
    ) -> None:
        """Give the batch its outcome, unless it has one."""
        if error and (batch.maybe_written or batch.in_flight):
            error = copy_of(error)  # Other batches may share the original.
            error.maybe_written = True
        if batch.parent:
            batch.parent, batch.data, batch.offset, batch.error = None, NO_DATA, offset, error
            if error:
                self._report(accumulated.topic, len(batch.rows), error)

    def _finish(self, accumulated: AccumulatedBatch, error: TailraceError | None) -> None:
        """Complete an accumulated batch. Records that have no outcome yet get `error`."""
        if error and not accumulated.batches and accumulated.count and not accumulated.done:
            accumulated.error = error
            self._report(accumulated.topic, accumulated.count, error)
        for batch in accumulated.batches:
            if error:
                self._record(accumulated, batch, None, error)
            accumulated.error = gravest([accumulated.error, batch.error])
        accumulated.done, accumulated.packed = True, b""
        self._on_done(accumulated)

    def closing_requests(self) -> Iterator[tuple[str, wire.Body]]:
        """Yield each node's URL with the requests that let its partitions forget this producer."""
        by_url = defaultdict(list)
        for name, partition in self.identity.partitions():
            topic = self._topics.get(name)
            if topic and partition < len(topic.addresses):
                by_url[topic.addresses[partition].url].append(wire.Part(name, partition, topic.id))
        for url, parts in by_url.items():
            for start in range(0, len(parts), _MAX_REQUEST_PARTS):
                some = parts[start : start + _MAX_REQUEST_PARTS]
                yield url, wire.CloseProducer(some, self.identity.producer_id)
