"""A Tailrace broker as the source or the destination of a copy."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import itemgetter
from typing import Any

import tailrace
from tailrace._protocol.limits import MAX_RECORD_BYTES
from tailrace._protocol.values import SettingValue
from tailrace._tools import Target, ToolAdmin
from tailrace.broker.kafka.topic_ids import uuid_of
from tailrace.broker.transfer.ends import (
    CONFIGS,
    NAME,
    TIMEOUT_SECONDS,
    TIMESTAMP_TYPE,
    CopyEnd,
    OffsetBounds,
    OnLoss,
    Place,
    Row,
    RowReader,
    Rows,
    TopicShape,
)
from tailrace.workers.api.topics import TopicSettings

_ROWS_PER_POLL = 10_000


class _TailraceReader(RowReader):
    def __init__(
        self, target: Target, starts: Mapping[Place, int], on_loss: OnLoss, new: Collection[Place]
    ) -> None:
        def on_gap(gap: tailrace.Gap) -> None:
            on_loss((gap.topic, gap.partition), gap.first_offset, gap.last_offset)

        assigned = defaultdict(list)
        for topic, number in starts:
            assigned[topic].append(number)
        self._places = list(starts)
        self._consumer: tailrace.Consumer[Any, Any] = tailrace.Consumer(
            target.url, assign=assigned, on_gap=on_gap, timeout=TIMEOUT_SECONDS, **target.keys
        )
        for place in starts.keys() - set(new):
            self._consumer.seek(*place, starts[place])

    def poll(self, seconds: float) -> Rows:
        rows: Rows = defaultdict(list)
        for r in self._consumer.poll(seconds, _ROWS_PER_POLL):
            rows[r.topic, r.partition].append((r.offset, r.timestamp_ms, r.key, r.value, r.headers))
        return rows

    def positions(self) -> Mapping[Place, int]:
        return {place: self._consumer.position(*place) for place in self._places}

    def close(self) -> None:
        self._consumer.close()


class TailraceEnd(CopyEnd):
    reports_missed_tombstones = True

    def __init__(self, target: Target) -> None:
        self._target = target
        self._admin = ToolAdmin(target.url, timeout=TIMEOUT_SECONDS, **target.keys)
        self._producer: tailrace.Producer | None = None

    def topic_names(self) -> list[str]:
        return self._admin.list_topics()

    def describe(self, names: Collection[str]) -> dict[str, TopicShape]:
        shapes = {}
        for topic in map(self._admin.describe_topic, names):
            given = {name.replace("_", "."): str(value) for name, value in topic.settings.items()}
            configs = {name: given[name] for name in (*CONFIGS, TIMESTAMP_TYPE) if name in given}
            shapes[topic.name] = TopicShape(uuid_of(topic.id).hex, len(topic.partitions), configs)
        return shapes

    def create(self, name: str, partitions: int, configs: Mapping[str, str]) -> None:
        settings: dict[str, SettingValue] = dict(configs)
        if limit := configs.get("max.message.bytes"):  # Kafka's applies after compression.
            least = TopicSettings().max_message_bytes
            settings["max.message.bytes"] = min(max(int(limit), least), MAX_RECORD_BYTES)
        self._admin.create_topic_with(name, partitions, False, settings)

    def grow(self, name: str, partitions: int) -> None:
        self._admin.add_partitions(name, partitions)

    def ranges(self, places: Collection[Place]) -> dict[Place, OffsetBounds]:
        topics = map(self._admin.describe_topic, {topic for topic, _ in places})
        found = {
            (t.name, p.id): OffsetBounds(p.start_offset, p.stable_offset, p.end_offset)
            for t in topics
            for p in t.partitions
        }
        return {place: found[place] for place in places}

    def read(
        self, starts: Mapping[Place, int], on_loss: OnLoss, new: Collection[Place] = ()
    ) -> RowReader:
        return _TailraceReader(self._target, starts, on_loss, new)

    def take_over(self) -> None:
        self._producer = tailrace.Producer(
            self._target.url, transactional_id=NAME, **self._target.keys
        )
        with self._producer.transaction():
            pass

    def write(self, rows: Rows, progress: Callable[[dict[Place, int]], list[Row]]) -> None:
        assert self._producer
        with self._producer.transaction():
            receipts = {place: self._send(place, some) for place, some in rows.items()}
            self._send(
                (NAME, 0), progress({p: each.result().offset for p, each in receipts.items()})
            )

    def _send(self, place: Place, rows: list[Row]) -> tailrace.Receipt:
        assert self._producer
        timestamps, keys, values, headers = (list(map(itemgetter(n), rows)) for n in range(1, 5))
        return self._producer.send_many(
            place[0],
            values,
            keys=keys,
            headers=headers if any(headers) else None,
            timestamps_ms=timestamps,
            partition=place[1],
        )

    def alterations(self, rows: list[Row]) -> Iterator[tuple[int, str]]:
        return iter(())

    def queues(self) -> list[tuple[str | None, str]]:
        return list(self._admin.list_queues())

    def group_names(self) -> list[str]:
        return self._admin.list_groups()

    def committed(self, group: str) -> dict[Place, int]:
        try:
            partitions = self._admin.describe_group(group).partitions
        except tailrace.UnknownGroupError:
            return {}
        offsets = {(each.topic, each.partition): each.committed_offset for each in partitions}
        return {place: offset for place, offset in offsets.items() if offset is not None}

    def commit(self, group: str, offsets: Mapping[Place, int]) -> bool:
        try:
            self._admin.reset_group(group, dict(offsets))
        except tailrace.GroupActiveError:
            return False
        return True

    def close(self) -> None:
        self._admin.close()
        if self._producer:
            self._producer.close()
