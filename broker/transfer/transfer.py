"""One run of a copy: makes the topics, moves their records, and translates groups' offsets.

Records are stored in one transaction with the progress, so a run may be killed at any moment.
"""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter

from tailrace._protocol.errors import TailraceError
from tailrace._protocol.limits import MIB
from tailrace.broker.transfer.ends import (
    NAME,
    TIMEOUT_SECONDS,
    TIMESTAMP_TYPE,
    CopyEnd,
    CopyError,
    OnLoss,
    Place,
    Row,
    RowReader,
    Rows,
    TopicShape,
    gone_back,
)
from tailrace.broker.transfer.progress import Claim, TransferProgress, first_hole
from tailrace.workers.clock import wall_ms

_STEP_ROWS, _STEP_BYTES, _STEP_SECONDS = 50_000, 16 * MIB, 0.5
"""A transaction is written once it has any of these."""
_POLL_SECONDS = 0.05
_PAST_ANY_END = 2**63
_LOOK_SECONDS = 5.0
"""While following, new topics and partitions are looked for, and groups are copied, this often."""
_RESTAMP_MS = 60_000
"""While following, the time at which compacted partitions were caught up is stored this often."""
_PROGRESS_CONFIGS = {
    "cleanup.policy": "compact",
    "segment.bytes": str(16 * MIB),
    TIMESTAMP_TYPE: "CreateTime",
}


@dataclass
class Transfer:
    source: CopyEnd
    destination: CopyEnd
    patterns: list[re.Pattern[str]]
    with_groups: bool
    follows: bool
    say: Callable[[str], None]
    show: Callable[[int, int], None]
    """Takes how many offsets have been read, and how many the source is known to have had."""
    records: int = 0
    has_failed: bool = False
    """Some records or offsets could not be copied, and `say` was told."""
    is_stopping: bool = False
    topics: dict[str, TopicShape] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)
    """The groups that have offsets in those topics."""
    _progress: TransferProgress = field(default_factory=TransferProgress)
    _positions: dict[Place, int] = field(default_factory=dict)
    """How far each partition of the source is copied."""
    _new: set[Place] = field(default_factory=set)
    """The partitions that no run has read yet, and that have lost nothing."""
    _goals: dict[Place, tuple[int, int]] = field(default_factory=dict)
    """An end of each partition that the copy has yet to reach, and the time when it was the end."""
    _restamped_ms: int = 0
    _passed: int = 0
    _said: set[Hashable] = field(default_factory=set)

    def run(self) -> None:
        names = self._wanted()
        for pattern in () if self.follows else self.patterns or [re.compile(".*")]:
            if not any(map(pattern.fullmatch, names)):
                raise CopyError(
                    f"the source has no such topic as {pattern.pattern!r}; --topic takes a "
                    "regular expression, in which .* stands for any text"
                )
        shared = set(names).intersection(self.destination.topic_names())
        own = self.destination.describe(shared)
        for name, shape in self.source.describe(shared).items():
            _check_apart(name, shape, own[name])  # Before this run ends another by taking over.
        self._load()
        self._look()
        if self.follows:
            self._report_queues(is_last=False)
        while True:
            places = set(self._positions)
            with contextlib.ExitStack() as stack:
                reader = (
                    self.source.read(self._positions, self._on_loss, self._new) if places else None
                )
                if reader:
                    stack.callback(reader.close)
                while places == self._positions.keys():
                    is_last = self.is_stopping or not self.follows
                    self._move(reader, is_last=is_last)
                    self._restamp(is_last=is_last)
                    if self.with_groups:
                        self._copy_groups(is_last=is_last)
                    if is_last:
                        self._report_queues(is_last=True)
                        return
                    self._look()

    def _say_once(self, message: str, subject: Hashable = None) -> None:
        """Of the messages that have the same `subject`, only the first is said."""
        if (subject := subject or message) not in self._said:
            self._said.add(subject)
            self.say(message)

    def _on_loss(self, place: Place, first: int, last: int) -> None:
        self.has_failed = True
        self.say(
            f"Warning: the source no longer has offsets {first} to {last} of partition {place[1]} "
            f"of {place[0]!r}, or the deletions among them. The copy lacks what is gone"
        )

    def _load(self) -> None:
        def on_loss(*_: object) -> None:
            raise CopyError(f"topic {NAME!r} at the destination has lost some of the progress")

        destination, place = self.destination, (NAME, 0)
        if NAME not in destination.topic_names():
            destination.create(NAME, 1, _PROGRESS_CONFIGS)
        destination.take_over()
        self._progress.load([row for rows in self._stored({place: 0}, on_loss) for row in rows])

    def _stored(self, starts: dict[Place, int], on_loss: OnLoss) -> Iterator[list[Row]]:
        """Yield the committed records that the destination has from those offsets on."""
        ends = {place: each.stable for place, each in self.destination.ranges(starts).items()}
        if not (starts := {place: at for place, at in starts.items() if at < ends[place]}):
            return
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with contextlib.closing(self.destination.read(starts, on_loss)) as reader:
            while any(at < ends[place] for place, at in reader.positions().items()):
                if found := reader.poll(_POLL_SECONDS):
                    yield from found.values()
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise CopyError(f"the destination has given nothing for {TIMEOUT_SECONDS:g} s")

    # Topics

    def _wanted(self) -> list[str]:
        names = (each for each in self.source.topic_names() if each != NAME)
        return [
            name
            for name in names
            if not name.startswith("__")
            and (not self.patterns or any(each.fullmatch(name) for each in self.patterns))
        ]

    def _look(self) -> None:
        """Make the destination's topics match the source's, and note the new partitions."""
        shapes = self.source.describe(self._wanted())
        for name, known in self.topics.items():
            if name not in shapes or shapes[name].id != known.id:
                raise CopyError(f"topic {name!r} was deleted at the source")
        there = set(self.destination.topic_names())
        for name, shape in shapes.items():
            if shape.configs["cleanup.policy"] == "ephemeral":
                self._say_once(f"Topic {name!r} is ephemeral, so it is not copied")
                continue
            if name not in self.topics or self.topics[name].partitions < shape.partitions:
                self._prepare(name, shape, exists=name in there)
            self.topics[name] = shape
        places = {(name, n) for name, shape in self.topics.items() for n in range(shape.partitions)}
        begun: list[Row] = []
        for place, (start, _, _) in self.source.ranges(places - self._positions.keys()).items():
            if not self._progress.translate(place, _PAST_ANY_END):
                self._progress.caught_up_ms[place] = wall_ms()
            if not self._progress.last(place):  # So the next run notices if the start has moved.
                begun += self._progress.advance(place, start, start, [], None)
            last = self._progress.last(place)
            assert last
            self._positions[place] = last.next_offset
            if last.next_offset == start and not self._progress.translate(place, start):
                self._new.add(place)
        if begun:
            self.destination.write({}, lambda _: begun)

    def _prepare(self, name: str, shape: TopicShape, *, exists: bool) -> None:
        destination, configs = self.destination, dict(shape.configs)
        if configs.pop(TIMESTAMP_TYPE, None) == "LogAppendTime":
            self._say_once(f"Topic {name!r} keeps its timestamps. Set LogAppendTime after the copy")
        if not exists:
            destination.create(name, shape.partitions, configs | {TIMESTAMP_TYPE: "CreateTime"})
        own, claim = destination.describe([name])[name], self._progress.claims.get(name)
        _check_apart(name, shape, own)
        is_claimed = bool(claim and claim.destination_id == own.id)
        places = [(name, number) for number in range(own.partitions)]
        if is_claimed:
            ends = {place: self._progress.translate(place, _PAST_ANY_END) or 0 for place in places}
            is_in_use = any(self._stored(ends, lambda *_: None))
        else:
            is_in_use = any(each.end for each in destination.ranges(places).values())
        if problem := _problem(shape, own, claim if is_claimed else None, is_in_use):
            raise CopyError(
                f"topic {name!r} {problem}; leave it out by --topic or, if its records are not "
                "needed, delete it at the destination"
            )
        if own.partitions < shape.partitions:
            destination.grow(name, shape.partitions)
        if not is_claimed:
            destination.write({}, lambda _: self._progress.claim(name, Claim(shape.id, own.id)))

    # Records

    def _move(self, reader: RowReader | None, *, is_last: bool) -> None:
        """Copy up to the source's present end or, while following, until it is time to look."""
        ends, asked_ms = {}, wall_ms()
        for place, (_, stable, end) in self.source.ranges(self._positions).items():
            ends[place] = stable
            if end < self._positions[place]:
                raise gone_back(place, self._positions[place])
            self._goals.setdefault(place, (stable, asked_ms))
            self._note_position(place, self._positions[place])
            if stable < end and not self.follows:
                self.has_failed = True
                self.say(
                    f"Warning: an open transaction holds back partition {place[1]} of {place[0]!r} "
                    f"from offset {stable} on. Run the copy again once it has ended"
                )
        look_at, moved_at = time.monotonic() + _LOOK_SECONDS, time.monotonic()
        while not self.is_stopping:
            left = sum(max(0, end - self._positions[place]) for place, end in ends.items())
            self.show(self._passed, self._passed + left)
            if not left if is_last else time.monotonic() >= look_at:
                return
            if reader is None:
                time.sleep(_STEP_SECONDS)
            elif self._step(reader) or not left:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > TIMEOUT_SECONDS:
                raise CopyError(f"the source has given nothing for {TIMEOUT_SECONDS:g} s")

    def _step(self, reader: RowReader) -> bool:
        """Copy one transaction's worth. Return whether any partition has moved on."""

        def note(firsts: dict[Place, int]) -> list[Row]:
            return [
                change
                for place, stop in moved.items()
                for change in self._progress.advance(
                    place, self._positions[place], stop, rows.get(place, []), firsts.get(place)
                )
            ]

        rows = _gather(reader)
        moved = {p: at for p, at in reader.positions().items() if at > self._positions[p]}
        for place, stop in moved.items():  # The warnings come first, so that no kill hides them.
            self._report_alterations(place, rows.get(place, []))
            self._report_tombstones(place, rows.get(place, []), stop)
            self._note_position(place, stop)
        if moved:
            self.destination.write(rows, note)
            self.records += sum(map(len, rows.values()))
            self._passed += sum(at - self._positions[place] for place, at in moved.items())
            self._positions.update(moved)
            self._new -= moved.keys()
        return bool(moved)

    def _report_alterations(self, place: Place, rows: list[Row]) -> None:
        for offset, change in self.destination.alterations(rows):
            self.has_failed = True
            self._say_once(
                f"Warning: offset {offset} of partition {place[1]} of {place[0]!r} {change}. "
                "Later such records of the partition are changed too",
                (place, change),
            )

    # Tombstones

    def _tombstone_ms(self, place: Place) -> int | None:
        """Return how long the source keeps a tombstone, if it then removes it without a report."""
        configs = self.topics[place[0]].configs
        if self.source.reports_missed_tombstones or "compact" not in configs["cleanup.policy"]:
            return None
        return int(configs.get("delete.retention.ms", 0))

    def _note_position(self, place: Place, offset: int) -> None:
        if place in self._goals and offset >= self._goals[place][0]:
            _, self._progress.caught_up_ms[place] = self._goals.pop(place)

    def _report_tombstones(self, place: Place, rows: list[Row], stop: int) -> None:
        """A removed tombstone leaves an offset without a record, and matters to earlier copies."""
        if (keep_ms := self._tombstone_ms(place)) is None:
            return
        hole = first_hole(rows, self._positions[place], stop)
        if hole is None or not self._progress.translate(place, _PAST_ANY_END):
            return
        since_ms = self._progress.caught_up_ms[place]
        if place in self._goals and hole >= self._goals[place][0]:
            since_ms = self._goals[place][1]
        if wall_ms() - since_ms >= keep_ms:
            self.has_failed = True
            self._say_once(
                f"Warning: the source may have removed tombstones from offset {hole} on in "
                f"partition {place[1]} of {place[0]!r}, since the copy was behind for longer than "
                "delete.retention.ms. Deleted keys may remain: to be sure, delete the topic at "
                "the destination and copy it again",
                (place, "tombstones"),
            )

    def _restamp(self, *, is_last: bool) -> None:
        """Store `caught_up_ms` for idle partitions too, which get no new step."""
        if is_last or wall_ms() - self._restamped_ms >= _RESTAMP_MS:
            self._restamped_ms = wall_ms()
            places = (each for each in self._positions if self._tombstone_ms(each) is not None)
            if rows := list(map(self._progress.last_row, places)):
                self.destination.write({}, lambda _: rows)

    # Groups

    def _report_queues(self, *, is_last: bool) -> None:
        try:
            queues = self.source.queues()
        except TailraceError as failure:  # A broker that is down fails the listing, not the copy.
            self.has_failed |= is_last and self.with_groups
            self._say_once(f"Warning: queues are not copied, and could not be listed: {failure}")
            return
        for topic, name in queues:
            if topic in self.topics:
                what, is_affected = f"queue {name!r} of topic {topic!r}", True
            elif topic is None and self.topics:
                what = f"share or streams group {name!r}, whose topics Kafka's client cannot list,"
                is_affected = not self.patterns
            else:
                continue
            self.has_failed |= is_last and self.with_groups and is_affected
            self._say_once(
                f"Warning: the state of {what} is not copied. At the destination it may repeat "
                "finished jobs, or skip waiting ones"
            )

    def _copy_groups(self, *, is_last: bool) -> None:
        """An offset at the destination is never moved back, since its group may have gone on."""
        for group in self.source.group_names():
            offsets = {
                place: self._progress.translate(place, offset) or 0
                for place, offset in self.source.committed(group).items()
                if place in self._positions
            }
            if not offsets:
                continue
            self.groups.add(group)
            known = self.destination.committed(group)
            if any(offset < known.get(place, -1) for place, offset in offsets.items()):
                self._say_once(f"Warning: group {group!r} stays further on at the destination")
            due = {
                place: offset for place, offset in offsets.items() if offset > known.get(place, -1)
            }
            if due and not self.destination.commit(group, due):
                self.has_failed |= is_last
                self._say_once(
                    f"Warning: group {group!r} has members at the destination, so its offsets stay"
                )


def _size_of(rows: list[Row]) -> int:
    keys, values, headers = (filter(None, map(itemgetter(n), rows)) for n in (2, 3, 4))
    fields = filter(None, chain.from_iterable(chain.from_iterable(headers)))
    return sum(map(len, chain(keys, values, fields)))


def _gather(reader: RowReader) -> Rows:
    rows: Rows = defaultdict(list)
    count = size_bytes = 0
    ends_at = time.monotonic() + _STEP_SECONDS
    while count < _STEP_ROWS and size_bytes < _STEP_BYTES and time.monotonic() < ends_at:
        if not (found := reader.poll(_POLL_SECONDS)):
            break
        for place, some in found.items():
            rows[place] += some
            count += len(some)
            size_bytes += _size_of(some)
    return rows


def _check_apart(name: str, source: TopicShape, own: TopicShape) -> None:
    if source.id == own.id:
        raise CopyError(
            f"topic {name!r} has the same id at both ends: the source and the destination are the "
            "same broker, or one was restored from the other"
        )


def _problem(
    source: TopicShape, own: TopicShape, claim: Claim | None, is_in_use: bool
) -> str | None:
    """Say why the destination's topic cannot be the copy of the source's."""
    if claim and claim.source_id != source.id:
        return "at the destination is the copy of another topic of that name"
    if is_in_use:
        return "at the destination is in use: it gets records that are not of this copy"
    if own.partitions > source.partitions:
        return "has more partitions at the destination, so its keys would belong in other ones"
    if own.configs.get(TIMESTAMP_TYPE) == "LogAppendTime":
        return "at the destination would replace the timestamps"
    return None
