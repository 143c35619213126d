"""A Kafka cluster as the source or the destination of a copy, through confluent-kafka."""

import contextlib
import functools
import struct
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic, OffsetSpec

from tailrace._protocol.limits import KIB, MAX_RECORD_BYTES, MIB
from tailrace.broker.transfer.ends import (
    CONFIGS,
    NAME,
    TIMEOUT_SECONDS,
    TIMESTAMP_TYPE,
    CopyEnd,
    CopyError,
    OffsetBounds,
    OnLoss,
    Place,
    Row,
    RowReader,
    Rows,
    TopicShape,
    gone_back,
)

_ROWS_PER_POLL = 2000
_INT32 = 2**31 - 1
_STEP_SECONDS, _FIRST_CONTACT_SECONDS = 0.05, 15.0
_NOT_YET = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
)
"""A broker says one of these until it has heard of a new partition."""
_HAS_MEMBERS = (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS)
_HARMLESS = (KafkaError._TRANSPORT, KafkaError.GROUP_AUTHORIZATION_FAILED)
"""A consumer connects again by itself. It must name a group, but does not use it."""
_SHARE_PROTOCOLS = ("", "consumer", "share")
"""DescribeGroups shows a share group with one of these, unlike a group of Kafka Connect."""
_READING = {
    "group.id": NAME,
    "enable.auto.commit": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "check.crcs": True,
    "fetch.queue.backoff.ms": 10,
}
_WRITING = {
    "transactional.id": NAME,
    "message.max.bytes": 10**9,
    "queue.buffering.max.messages": 0,
}


def _results(futures: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: future.result() for key, future in futures.items()}


def _code_of(failure: CopyError) -> int | None:
    cause = failure.__context__
    return cause.args[0].code() if isinstance(cause, KafkaException) else None


def _hex_of(uuid: Any) -> str:
    halves = uuid.get_most_significant_bits(), uuid.get_least_significant_bits()
    return struct.pack(">qq", *halves).hex()


def _runs_of(messages: list[Any]) -> Iterator[tuple[Place, int, int, KafkaError | None]]:
    """Yield each run of one partition's records, and each error by itself, as a slice's ends."""
    errors, stop = list(map(Message.error, messages)), 0
    # Errors are told apart by identity, since comparing one with None raises TypeError.
    kinds: Any = map(Message.topic, messages), map(Message.partition, messages), map(id, errors)
    for (topic, number, _), alike in groupby(zip(*kinds, strict=True)):
        start, stop = stop, stop + len(list(alike))
        yield (topic, number), start, stop, errors[start]


def _rows_of(messages: list[Message]) -> Iterator[Any]:
    """Take the fields by column, so that no Python runs for a record."""
    times = map(itemgetter(1), map(Message.timestamp, messages))
    others = (map(each, messages) for each in (Message.key, Message.value, Message.headers))
    return zip(map(Message.offset, messages), times, *others, strict=True)


def _extend(rows: list[Row], place: Place, messages: list[Message]) -> None:
    before = len(rows)
    try:
        rows += _rows_of(messages)
    except SystemError as failure:  # confluent-kafka leaves the decoding error unhandled.
        if not isinstance(failure.__cause__, UnicodeDecodeError):
            raise
        raise CopyError(
            f"offset {messages[len(rows) - before].offset()} of partition {place[1]} of "
            f"{place[0]!r} has a header name that is not UTF-8; leave the topic out by --topic, or "
            "delete its records up to that one"
        ) from None


def _has_nul_in_a_header_name(rows: list[Row]) -> bool:
    headers = chain.from_iterable(filter(None, map(itemgetter(4), rows)))
    return "\0" in "".join(map(itemgetter(0), headers))


class _KafkaReader(RowReader):
    def __init__(self, end: "KafkaEnd", starts: Mapping[Place, int], on_loss: OnLoss) -> None:
        self._end, self._on_loss = end, on_loss
        self._positions = dict(starts)
        self._consumer = Consumer(end.options | _READING)
        self._consumer.assign([TopicPartition(*place, offset) for place, offset in starts.items()])

    def poll(self, seconds: float) -> Rows:
        rows: Rows = defaultdict(list)
        stopped = set()
        with self._end.naming_errors():
            messages: list[Any] = self._consumer.consume(
                _ROWS_PER_POLL, min(seconds, _STEP_SECONDS)
            )
            for place, start, stop, error in _runs_of(messages):
                if error is None:
                    _extend(rows[place], place, messages[start:stop])
                    self._positions[place] = messages[stop - 1].offset() + 1
                elif error.code() == KafkaError._PARTITION_EOF:
                    self._positions[place] = max(
                        messages[stop - 1].offset(), self._positions[place]
                    )
                elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                    stopped.add(place)
                elif error.code() not in _HARMLESS:
                    raise KafkaException(error)
            for place in stopped:
                self._go_on(place)
        return rows

    def _go_on(self, place: Place) -> None:
        """The position is out of range. Report what is gone, or raise if the log has gone back."""
        offset, start = self._positions[place], self._end.ranges([place])[place].start
        if start <= offset:
            raise gone_back(place, offset)
        self._on_loss(place, offset, start - 1)
        self._positions[place] = start
        self._consumer.incremental_unassign([TopicPartition(*place)])
        self._consumer.incremental_assign([TopicPartition(*place, start)])

    def positions(self) -> Mapping[Place, int]:
        return self._positions

    def close(self) -> None:
        self._consumer.close()


class KafkaEnd(CopyEnd):
    reports_missed_tombstones = False

    def __init__(self, servers: str, options: Mapping[str, str]) -> None:
        self._servers, self._last_error = servers, ""
        self.options: dict[str, Any] = {"log_level": 0, **options, "bootstrap.servers": servers}
        self.options |= {"metadata.recovery.strategy": "none", "error_cb": self._note}
        self._producer: Producer | None = None
        self._patience_seconds = _FIRST_CONTACT_SECONDS
        with self.naming_errors():
            self._admin = AdminClient(self.options)

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """A failed login shows only as a time-out, so add what the connection has last said."""
        try:
            yield
        except KafkaException as failure:
            if admin := getattr(self, "_admin", None):
                admin.poll(0)
            why = f" ({self._last_error})" if self._last_error else ""
            raise CopyError(f"Kafka at {self._servers}: {failure.args[0].str()}{why}") from None

    def _ask(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> dict[Any, Any]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with self.naming_errors():
            while True:
                try:
                    return _results(call(*arguments, request_timeout=TIMEOUT_SECONDS, **options))
                except KafkaException as failure:
                    if failure.args[0].code() not in _NOT_YET or time.monotonic() > deadline:
                        raise
                time.sleep(_STEP_SECONDS)

    def topic_names(self) -> list[str]:
        with self.naming_errors():
            names = sorted(self._admin.list_topics(timeout=self._patience_seconds).topics)
        self._patience_seconds = TIMEOUT_SECONDS
        return names

    def describe(self, names: Collection[str]) -> dict[str, TopicShape]:
        if not names:
            return {}
        topics = self._ask(self._admin.describe_topics, TopicCollection(list(names)))
        resources = [ConfigResource("topic", name) for name in names]
        shapes = {}
        for resource, entries in self._ask(self._admin.describe_configs, resources).items():
            configs = {k: entries[k].value for k in (*CONFIGS, TIMESTAMP_TYPE) if k in entries}
            topic = topics[resource.name]
            shapes[resource.name] = TopicShape(
                _hex_of(topic.topic_id), len(topic.partitions), configs
            )
        return shapes

    def create(self, name: str, partitions: int, configs: Mapping[str, str]) -> None:
        given = {k: v for k, v in configs.items() if (k, v) != ("max.compaction.lag.ms", "-1")}
        if size := given.get("segment.bytes"):
            given["segment.bytes"] = str(min(max(int(size), MIB), _INT32))
        if size := given.get("max.message.bytes"):  # Tailrace's leaves out the batch's own bytes.
            given["max.message.bytes"] = str(min(max(int(size), MIB) + KIB, _INT32))
        try:
            self._create(name, partitions, given)
        except CopyError as failure:
            is_large = int(given.get("max.message.bytes", 0)) > MAX_RECORD_BYTES
            if not (is_large and _code_of(failure) == KafkaError.INVALID_CONFIG):
                raise
            # Kafka takes any limit, but Tailrace's gateway takes none above this.
            self._create(name, partitions, given | {"max.message.bytes": str(MAX_RECORD_BYTES)})

    def _create(self, name: str, partitions: int, configs: dict[str, str]) -> None:
        self._ask(self._admin.create_topics, [NewTopic(name, partitions, -1, config=configs)])

    def grow(self, name: str, partitions: int) -> None:
        self._ask(self._admin.create_partitions, [NewPartitions(name, partitions)])
        assert self._producer
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with self.naming_errors():  # The producer refuses a partition that it has not heard of.
            while time.monotonic() < deadline:
                known = self._producer.list_topics(name, TIMEOUT_SECONDS).topics[name].partitions
                if len(known) >= partitions:
                    return
                time.sleep(_STEP_SECONDS)

    def ranges(self, places: Collection[Place]) -> dict[Place, OffsetBounds]:
        def offsets(spec: Any, level: IsolationLevel) -> dict[Place, int]:
            asked = {TopicPartition(*place): spec() for place in places}
            found = self._ask(self._admin.list_offsets, asked, isolation_level=level)
            return {(each.topic, each.partition): info.offset for each, info in found.items()}

        if not places:
            return {}
        starts = offsets(OffsetSpec.earliest, IsolationLevel.READ_COMMITTED)
        # The end comes first, so that only an open transaction puts it past the stable offset.
        ends = offsets(OffsetSpec.latest, IsolationLevel.READ_UNCOMMITTED)
        stable = offsets(OffsetSpec.latest, IsolationLevel.READ_COMMITTED)
        return {p: OffsetBounds(starts[p], stable[p], max(stable[p], ends[p])) for p in places}

    def read(
        self, starts: Mapping[Place, int], on_loss: OnLoss, new: Collection[Place] = ()
    ) -> RowReader:
        with self.naming_errors():
            return _KafkaReader(self, starts, on_loss)

    def take_over(self) -> None:
        with self.naming_errors():
            self._producer = Producer(self.options | _WRITING)
            self._producer.init_transactions(TIMEOUT_SECONDS)

    def write(self, rows: Rows, progress: Callable[[dict[Place, int]], list[Row]]) -> None:
        def note_first(place: Place, error: KafkaError | None, message: Any) -> None:
            if error:
                raise KafkaException(error)
            firsts[place] = message.offset()

        assert self._producer
        producer, firsts = self._producer, dict[Place, int]()
        with self.naming_errors():
            producer.begin_transaction()
            for place, some in rows.items():
                self._send(place, some, functools.partial(note_first, place))
            if producer.flush(TIMEOUT_SECONDS):
                raise CopyError(f"Kafka at {self._servers} takes no records: {self._last_error}")
            self._send((NAME, 0), progress(firsts), None)
            producer.commit_transaction(TIMEOUT_SECONDS)  # It raises if any record has failed.

    def _send(self, place: Place, rows: list[Row], on_first: Any) -> None:
        assert self._producer
        produce, (topic, number) = self._producer.produce, place
        for _, timestamp_ms, key, value, headers in rows:
            produce(topic, value, key, number, on_first, timestamp=timestamp_ms, headers=headers)
            on_first = None

    def alterations(self, rows: list[Row]) -> Iterator[tuple[int, str]]:
        """Python runs for each record only if one of them is changed."""
        if not all(map(itemgetter(1), rows)):
            offset = next(row[0] for row in rows if not row[1])
            yield offset, "has the timestamp 0, which librdkafka replaces with the present time"
        if _has_nul_in_a_header_name(rows):
            offset = next(row[0] for row in rows if _has_nul_in_a_header_name([row]))
            yield offset, "has a NUL in a header name, where librdkafka cuts the name"

    def queues(self) -> list[tuple[str | None, str]]:
        """Only librdkafka's older listing has share groups, and it omits their kind and topics."""
        consumers = set(self.group_names())
        with self.naming_errors(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            listed: list[Any] = self._admin.list_groups(timeout=TIMEOUT_SECONDS)
        names = {each.id for each in listed if each.protocol_type in _SHARE_PROTOCOLS} - consumers
        if names:  # A group of consumers may have begun between the two listings.
            names -= set(self.group_names())
        return [(None, name) for name in sorted(names)]

    def group_names(self) -> list[str]:
        with self.naming_errors():
            listed = self._admin.list_consumer_groups(request_timeout=TIMEOUT_SECONDS).result()
            if listed.errors:
                raise KafkaException(listed.errors[0])
        return sorted(group.group_id for group in listed.valid)

    def committed(self, group: str) -> dict[Place, int]:
        asked = [ConsumerGroupTopicPartitions(group)]
        found = self._ask(self._admin.list_consumer_group_offsets, asked)[group].topic_partitions
        return {(each.topic, each.partition): each.offset for each in found if each.offset >= 0}

    def commit(self, group: str, offsets: Mapping[Place, int]) -> bool:
        places = [TopicPartition(*place, offset) for place, offset in offsets.items()]
        with self.naming_errors():
            try:
                asked = [ConsumerGroupTopicPartitions(group, places)]
                done = _results(self._admin.alter_consumer_group_offsets(asked))[group]
                for error in filter(None, (each.error for each in done.topic_partitions)):
                    raise KafkaException(error)
            except KafkaException as failure:
                if failure.args[0].code() in _HAS_MEMBERS:
                    return False
                raise
        return True

    def close(self) -> None:
        self._producer = None
