"""The scripts behind `Admin`, and the look-ups that consumers share with it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._client.session import Script, Session
from tailrace._errors import (
    InvalidSettingError,
    NotOwnerError,
    OffsetOutOfRangeError,
    StorageError,
    TailraceError,
)
from tailrace._values import (
    BrokerInfo,
    ClusterDescription,
    Isolation,
    PartitionDescription,
    SettingValue,
    Start,
    TopicDescription,
)

DEFAULT_TIMEOUT = 15.0
_PARTS_PER_REQUEST = 1024
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_Kind = Callable[[list[Any]], wire.OffsetsRequest]


class Place(NamedTuple):
    offset: int
    epoch: int
    """By which the reader is told if the log goes back to before that offset."""


def _settings(settings: Mapping[str, object]) -> dict[str, SettingValue]:
    for key, value in settings.items():
        try:
            msgspec.msgpack.encode(msgspec.convert(value, SettingValue))
        except (msgspec.ValidationError, OverflowError, UnicodeEncodeError) as cause:
            raise InvalidSettingError(f"{key} cannot be {value!r}: {cause}") from None
    return msgspec.convert(settings, dict[str, SettingValue])


class AdminCore:
    def __init__(self, session: Session, timeout: float) -> None:
        self._session = session
        self.timeout = arguments.seconds("timeout", timeout)

    def metadata(self, topics: Iterable[str] | None) -> Script[wire.Metadata]:
        names = None if topics is None else [arguments.topic_name(topic) for topic in topics]
        return self._session.ask(wire.GetMetadata(names), wire.Metadata, self.timeout)

    def offsets(
        self, parts: Sequence[wire.Part], kind: _Kind = wire.GetOffsets
    ) -> Script[list[wire.PartOffsets]]:
        """Ask each partition's owner. Raises the first error that is not cured in time."""
        deadline = self._session.clock() + self.timeout
        found: dict[int, wire.PartOffsets] = {}
        failures = 0
        while missing := {index: part for index, part in enumerate(parts) if index not in found}:
            if error := (yield from self._ask_owners(kind, missing, found)):
                failures += 1
                yield from self._session.back_off(error, failures, deadline)
        return [found[index] for index in range(len(parts))]

    def _ask_owners(
        self, kind: _Kind, parts: dict[int, wire.Part], found: dict[int, wire.PartOffsets]
    ) -> Script[TailraceError | None]:
        metadata = yield from self.metadata({part.topic for part in parts.values()})
        lanes = {topic.name: self._session.lanes(metadata, topic) for topic in metadata.topics}
        by_node = defaultdict(list)
        for index, part in parts.items():
            known = part.partition < len(lanes[part.topic])
            by_node[lanes[part.topic][part.partition if known else 0].url].append(index)
        error = None
        for url, indexes in by_node.items():
            for start in range(0, len(indexes), _PARTS_PER_REQUEST):
                asked = indexes[start : start + _PARTS_PER_REQUEST]
                request = kind([parts[index] for index in asked])
                try:
                    reply = yield from self._session.ask(request, wire.Offsets, self.timeout, url)
                except NotOwnerError as moved:
                    return moved
                for index, answer in zip(asked, reply.parts, strict=True):
                    if answer.error:
                        error = answer.error.exception()
                    else:
                        found[index] = answer
        return error

    def resolve(
        self, slots: Iterable[wire.Slot], start: Start, isolation: Isolation
    ) -> Script[list[Place]]:
        """What `start` stands for in each partition."""
        ms = None
        if isinstance(start, datetime):
            # Rounded up, since a record of the millisecond that it lies in may be older than it.
            ms = -((_EPOCH - start) // timedelta(milliseconds=1))
        parts = [wire.OffsetsPart(*slot, ms) for slot in slots]
        places = []
        for part, found in zip(parts, (yield from self.offsets(parts)), strict=True):
            if start == "earliest":
                offset = found.start_offset
            elif not isinstance(start, int):
                end = found.stable_offset if isolation == "read_committed" else found.end_offset
                offset = end if found.offset is None else found.offset
            elif start <= found.end_offset:
                offset = start
            else:
                raise OffsetOutOfRangeError(
                    f"offset {start} is past the end ({found.end_offset}) of partition "
                    f"{part.partition} of topic {part.topic!r}"
                )
            places.append(Place(offset, found.epoch))
        return places

    def _change(self, request: wire.CatalogRequest) -> Script[None]:
        arguments.topic_name(request.topic)
        yield from self._session.ask(request, wire.Done, self.timeout)

    def create_topic(
        self, topic: str, partitions: int, exist_ok: bool, settings: Mapping[str, object]
    ) -> Script[None]:
        count = arguments.whole_number("partitions", partitions, 1)
        return self._change(wire.CreateTopic(topic, count, _settings(settings), bool(exist_ok)))

    def alter_topic(
        self, topic: str, partitions: int | None, settings: Mapping[str, object]
    ) -> Script[None]:
        total = None if partitions is None else arguments.whole_number("partitions", partitions, 1)
        return self._change(wire.AlterTopic(topic, total, _settings(settings)))

    def delete_topic(self, topic: str) -> Script[None]:
        return self._change(wire.DeleteTopic(topic))

    def list_topics(self) -> Script[list[str]]:
        metadata = yield from self.metadata(None)
        return sorted(topic.name for topic in metadata.topics)

    def describe_topic(self, name: str) -> Script[TopicDescription]:
        (topic,) = (yield from self.metadata([name])).topics
        parts = [wire.OffsetsPart(name, number, topic.id) for number in range(len(topic.owners))]
        partitions = [
            PartitionDescription(
                number,
                found.start_offset,
                found.end_offset,
                found.stable_offset,
                found.size_bytes,
                found.problems,
                found.tiered_offset,
            )
            for number, found in enumerate((yield from self.offsets(parts)))
        ]
        return TopicDescription(name, topic.id, partitions, topic.settings)

    def offset_at(self, topic: str, partition: int, timestamp_ms: int) -> Script[int | None]:
        part = wire.OffsetsPart(
            topic,
            arguments.whole_number("partition", partition),
            timestamp_ms=arguments.whole_number("timestamp_ms", timestamp_ms, -(2**63)),
        )
        (found,) = yield from self.offsets([part])
        return found.offset

    def delete_records(self, topic: str, partition: int, before_offset: int) -> Script[None]:
        part = wire.CutPart(
            topic,
            arguments.whole_number("partition", partition),
            before_offset=arguments.whole_number("before_offset", before_offset),
        )
        # With the id, so that a retry cannot reach a newer topic of the same name.
        part.topic_id = (yield from self.metadata([topic])).topics[0].id
        yield from self.offsets([part], wire.DeleteRecords)

    def compact(self, name: str) -> Script[None]:
        topic = yield from self.describe_topic(name)
        left = [
            wire.CutPart(name, p.id, topic.id, before_offset=p.end_offset) for p in topic.partitions
        ]
        failure = None
        while left:
            asked, left = left, []
            for part in asked:
                try:
                    (found,) = yield from self.offsets([part], wire.Compact)
                except StorageError as error:  # The other partitions are still to be compacted.
                    failure = error
                    continue
                if found.offset is None:
                    left.append(part)
        if failure:
            raise failure

    @property
    def _named(self) -> str | None:
        """What is about one node of a cluster is about the one that the caller has named."""
        return None if self._session.seeds[1:] else self._session.seeds[0]

    def info(self) -> Script[BrokerInfo]:
        return (
            yield from self._session.ask(wire.GetInfo(), wire.Info, self.timeout, self._named)
        ).broker

    def cluster(self) -> Script[ClusterDescription]:
        return (yield from self._session.ask(wire.GetCluster(), wire.Cluster, self.timeout)).cluster

    def change_node(self, request: wire.ChangeNode) -> Script[wire.Done]:
        return self._session.ask(request, wire.Done, self.timeout)

    def reports(self) -> Script[wire.Reports]:
        return self._session.ask(wire.GetReports(), wire.Reports, self.timeout, self._named)
