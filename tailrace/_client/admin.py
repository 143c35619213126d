"""The scripts behind `Admin`, and the look-ups that consumers share with it."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import msgspec

from tailrace._client.cursor import FetchPosition, Key
from tailrace._client.tail import TailFinder
from tailrace._protocol import arguments, errors, values, wire
from tailrace._protocol.errors import InvalidArgumentError, TailraceError, UnknownGroupError
from tailrace._protocol.limits import MAX_PARTITIONS
from tailrace._protocol.values import SettingValue, Start
from tailrace._transport.core import Core
from tailrace._transport.session import Answer, Script, Session

ResetTo = Start | Mapping[Key, Start]

DEFAULT_TIMEOUT = 15.0
_PARTS_PER_REQUEST = 1024
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_Starts = dict[wire.TopicPartition, Start]
_Kind = Callable[[list[Any]], wire.OwnerRequest]


def _settings(settings: Mapping[str, object]) -> dict[str, SettingValue]:
    for key, value in settings.items():
        try:
            msgspec.msgpack.encode(msgspec.convert(value, SettingValue))
        except (msgspec.ValidationError, OverflowError, UnicodeEncodeError) as cause:
            raise errors.InvalidSettingError(f"{key} cannot be {value!r}: {cause}") from None
    return msgspec.convert(settings, dict[str, SettingValue])


class AdminCore(Core):
    def __init__(self, session: Session, timeout: float) -> None:
        super().__init__(session)
        self.timeout = arguments.seconds("timeout", timeout)

    def ask(
        self, request: wire.Request, kind: type[Answer], url: str | None = None
    ) -> Script[Answer]:
        return self.session.ask(request, kind, self.timeout, url)

    def ask_named_node(self, request: wire.Request, kind: type[Answer]) -> Script[Answer]:
        """Ask the node whose URL the caller gave. If it gave several, ask the home node."""
        return self.ask(request, kind, None if self.session.seeds[1:] else self.session.seeds[0])

    # Look-ups

    def metadata(
        self, topics: Iterable[str] | None, partitions: Sequence[int] = ()
    ) -> Script[wire.Metadata]:
        """With `partitions`, the reply may lack the owners of the other partitions."""
        names = None if topics is None else [arguments.topic_name(topic) for topic in topics]
        bounds = (min(partitions), max(partitions)) if partitions else None
        return self.ask(wire.GetMetadata(names, partitions=bounds), wire.Metadata)

    def offsets(
        self, parts: Sequence[wire.Part], kind: _Kind = wire.GetOffsets
    ) -> Script[list[wire.PartOffsets]]:
        return self.by_owner(parts, kind, wire.Offsets)

    def by_owner(
        self, parts: Sequence[wire.Part], kind: _Kind, reply: type[Any]
    ) -> Script[list[Any]]:
        """Ask each partition's owner. Raise an error that retries do not cure in time."""
        since = self.session.clock()
        found: dict[int, Any] = {}
        failures = 0
        while missing := {index: part for index, part in enumerate(parts) if index not in found}:
            if error := (yield from self._ask_owners(kind, reply, missing, found)):
                if isinstance(error, errors.NotEnlistedError):  # Only its caller can enlist again.
                    raise error
                failures += 1
                deadline = self.session.give_up_at(since, self.timeout)
                yield from self.session.back_off(error, failures, deadline)
        return [found[index] for index in range(len(parts))]

    def _ask_owners(
        self, kind: _Kind, reply_type: type[Any], parts: dict[int, wire.Part], found: dict[int, Any]
    ) -> Script[TailraceError | None]:
        numbers = [part.partition for part in parts.values()]
        metadata = yield from self.metadata({part.topic for part in parts.values()}, numbers)
        addresses = {t.name: (t.skipped, self.session.owners(metadata, t)) for t in metadata.topics}
        by_node = defaultdict(list)
        for index, part in parts.items():
            skipped, owners = addresses[part.topic]
            place = part.partition - skipped
            by_node[owners[place if place < len(owners) else 0].url].append(index)
        error = None
        for url, indexes in by_node.items():
            for start in range(0, len(indexes), _PARTS_PER_REQUEST):
                asked = indexes[start : start + _PARTS_PER_REQUEST]
                request = kind([parts[index] for index in asked])
                try:
                    reply = yield from self.ask(request, reply_type, url)
                except errors.NotOwnerError as moved:
                    return moved
                for index, answer in zip(asked, reply.parts, strict=True):
                    if answer.error:
                        error = answer.error.exception()
                    else:
                        found[index] = answer
        return error

    def resolve(
        self, tps: Iterable[wire.TopicPartition], start: Start, isolation: values.Isolation
    ) -> Script[list[FetchPosition]]:
        """Return the position that `start` stands for in each partition."""
        ms = None
        if isinstance(start, datetime):
            # Rounded up, since a record in the same millisecond may be older than `start`.
            ms = -((_EPOCH - start) // timedelta(milliseconds=1))
        parts = [wire.OffsetsPart(*tp, ms) for tp in tps]
        if isinstance(start, int) and start < 0:
            return (yield from self._resolve_tail(parts, -start, isolation))
        positions = []
        for part, found in zip(parts, (yield from self.offsets(parts)), strict=True):
            if start == "earliest":
                offset = found.start_offset
            elif not isinstance(start, int):
                end = found.stable_offset if isolation == "read_committed" else found.end_offset
                offset = end if found.offset is None else found.offset
            elif start <= found.end_offset:
                offset = start
            else:
                raise errors.OffsetOutOfRangeError(
                    f"offset {start} is past the end ({found.end_offset}) of partition "
                    f"{part.partition} of topic {part.topic!r}"
                )
            positions.append(FetchPosition(offset, found.epoch, found.horizon))
        return positions

    def _resolve_tail(
        self, parts: list[wire.OffsetsPart], count: int, isolation: values.Isolation
    ) -> Script[list[FetchPosition]]:
        logs = yield from self.offsets(parts)
        metadata = yield from self.metadata({part.topic for part in parts})
        owners = {topic.name: self.session.owners(metadata, topic) for topic in metadata.topics}
        finder = TailFinder(self.session, self.timeout, isolation, metadata.catalog_version)
        positions = []
        for part, log in zip(parts, logs, strict=True):
            url = owners[part.topic][part.partition].url
            offset = yield from finder.find(url, part.tp, log, count)
            positions.append(FetchPosition(offset, log.epoch, log.horizon))
        return positions

    # Topics

    def _change(self, request: wire.CatalogRequest) -> Script[None]:
        arguments.topic_name(request.topic)
        yield from self.ask(request, wire.Done)

    def create_topic(
        self,
        /,
        topic: str,
        *,
        partitions: int = 1,
        exist_ok: bool = False,
        **settings: SettingValue,
    ) -> Script[None]:
        """Create a topic. With `exist_ok`, raise only if it exists with other options."""
        return self.create_topic_with(topic, partitions, exist_ok, settings)

    def create_topic_with(
        self, topic: str, partitions: int, exist_ok: bool, settings: Mapping[str, object]
    ) -> Script[None]:
        """Like `create_topic`, but no setting can be mistaken for a keyword argument."""
        count = arguments.whole_number("partitions", partitions, 1)
        return self._change(wire.CreateTopic(topic, count, _settings(settings), bool(exist_ok)))

    def alter_topic(self, /, topic: str, **settings: SettingValue) -> Script[None]:
        """Change a topic's settings. A value of None restores the broker's default."""
        return self.alter_topic_with(topic, None, settings)

    def add_partitions(self, topic: str, total: int) -> Script[None]:
        """Grow the topic to `total` partitions. Keys then map to other partitions than before."""
        return self.alter_topic_with(topic, total, {})

    def alter_topic_with(
        self, topic: str, partitions: int | None, settings: Mapping[str, object]
    ) -> Script[None]:
        """Add partitions and change settings in one request."""
        total = None if partitions is None else arguments.whole_number("partitions", partitions, 1)
        return self._change(wire.AlterTopic(topic, total, _settings(settings)))

    def delete_topic(self, topic: str) -> Script[None]:
        """Delete a topic and all of its records."""
        return self._change(wire.DeleteTopic(topic))

    def list_topics(self) -> Script[list[str]]:
        """Return the sorted names of the topics that this client may see."""
        metadata = yield from self.metadata(None)
        return sorted(topic.name for topic in metadata.topics)

    def describe_topic(self, topic: str) -> Script[values.TopicDescription]:
        """Return the topic's settings, and the offsets and size of each partition."""
        (known,) = (yield from self.metadata([topic])).topics
        parts = [wire.OffsetsPart(topic, number, known.id) for number in range(len(known.owners))]
        partitions = [log.describe(n) for n, log in enumerate((yield from self.offsets(parts)))]
        return values.TopicDescription(topic, known.id, partitions, known.settings)

    def offset_at(self, topic: str, partition: int, timestamp_ms: int) -> Script[int | None]:
        """Return the offset of the first record at or after that time, or None."""
        part = wire.OffsetsPart(
            topic,
            arguments.whole_number("partition", partition),
            timestamp_ms=arguments.whole_number("timestamp_ms", timestamp_ms, -(2**63)),
        )
        (found,) = yield from self.offsets([part])
        return found.offset

    def delete_records(self, topic: str, partition: int, before_offset: int) -> Script[None]:
        """Remove the records below that offset. A reader that is still below it gets a gap."""
        part = wire.BeforeOffsetPart(
            topic,
            arguments.whole_number("partition", partition),
            before_offset=arguments.whole_number("before_offset", before_offset),
        )
        # With the id, so that a retry cannot reach a newer topic of the same name.
        part.topic_id = (yield from self.metadata([topic])).topics[0].id
        yield from self.offsets([part], wire.DeleteRecords)

    def compact(self, topic: str) -> Script[None]:
        """Compact all that the topic holds now, and return when that is done."""
        now = yield from self.describe_topic(topic)
        left = [
            wire.BeforeOffsetPart(topic, p.id, now.id, before_offset=p.end_offset)
            for p in now.partitions
        ]
        failure = None
        while left:
            asked, left = left, []
            for part in asked:
                try:
                    (found,) = yield from self.offsets([part], wire.Compact)
                except errors.StorageError as error:
                    failure = error  # The other partitions are still to be compacted.
                    continue
                if found.offset is None:
                    left.append(part)
        if failure:
            raise failure

    # The broker

    def purge(self) -> Script[list[str]]:
        """Remove deleted bytes from the bucket. Return the keys of objects that may keep some."""
        metadata = yield from self.metadata([])
        request = wire.Purge(secrets.randbits(62), metadata.catalog_version)
        busy, left = [url for _, url in metadata.nodes], set[str]()
        while busy:  # In turns, since a node may need the others to have begun.
            url = busy.pop(0)
            reply = yield from self.ask(request, wire.Purged, url)
            left.update(key for worker in reply.found for key in worker.left)
            if not all(worker.done for worker in reply.found):
                busy.append(url)
        return sorted(left)

    def info(self) -> Script[values.BrokerInfo]:
        """Return the broker's version, workers and disk use."""
        return (yield from self.ask_named_node(wire.GetInfo(), wire.Info)).broker

    # Groups and transactions

    def _tps(
        self, topics: set[str], required: Iterable[str] = ()
    ) -> Script[list[wire.TopicPartition]]:
        """Return every partition of these topics. Skip a missing topic, unless it is `required`."""
        try:
            metadata = yield from self.metadata(sorted(topics))
        except errors.UnknownTopicError:
            yield from self.metadata(required)
            metadata = yield from self.metadata(None)
        found = sorted((t.name, t.id, len(t.owners)) for t in metadata.topics if t.name in topics)
        return [(name, n, topic_id) for name, topic_id, count in found for n in range(count)]

    def list_groups(self) -> Script[list[str]]:
        """Return the sorted names of the groups that this client may see."""
        return sorted((yield from self.ask(wire.ListGroups(), wire.Groups)).found)

    def describe_group(self, group: str) -> Script[values.GroupDescription]:
        """Return the group's members, and its committed offset and lag in each partition."""
        reply = yield from self.ask(wire.GetMembers(arguments.label("group", group)), wire.Members)
        commits = yield from self.ask(wire.GetCommits(group), wire.Commits)
        topics = {part.topic for part in commits.parts}.union(*(m.topics for m in reply.members))
        return (yield from self.group_in(group, reply, commits, (yield from self._tps(topics))))

    def group_in(
        self, group: str, reply: wire.Members, commits: wire.Commits, tps: list[wire.TopicPartition]
    ) -> Script[values.GroupDescription]:
        """Describe the group in these partitions."""
        committed = {part.tp: part.offset for part in commits.parts}
        holders = {key: member.id for member in reply.members for key in member.assignment}
        ranges = yield from self.offsets([wire.OffsetsPart(*tp) for tp in tps])
        partitions = []
        for tp, found in zip(tps, ranges, strict=True):
            offset = committed.get(tp)
            lag = values.lag_of(offset, found.start_offset, found.end_offset)
            if offset is not None and offset > found.end_offset:  # The end was read later.
                lag = found.end_offset - offset
            end, holder = found.end_offset, holders.get(tp[:2])
            partitions.append(values.GroupPartition(*tp[:2], offset, end, lag, holder))
        state: Literal["empty", "stable", "rebalancing"]
        state = ("stable" if reply.settled else "rebalancing") if reply.members else "empty"
        return values.GroupDescription(group, state, reply.members, partitions)

    def reset_group(
        self, group: str, to: ResetTo, *, topics: Iterable[str] | None = None, dry_run: bool = False
    ) -> Script[dict[Key, int]]:
        """Set the offsets of a group that has no members, and return them.

        `to` is whatever a consumer's `start` takes, or a mapping of (topic, partition) to that.
        """
        arguments.label("group", group)
        if isinstance(topics, str) or (topics is not None and isinstance(to, Mapping)):
            raise InvalidArgumentError(
                "topics takes a list of names, and only if `to` is one place"
            )
        if isinstance(to, Mapping):
            positions = yield from self._partition_starts(to)
        else:
            positions = yield from self._topic_starts(group, to, topics)
        if len(positions) > MAX_PARTITIONS:
            raise InvalidArgumentError(f"reset at most {MAX_PARTITIONS:,} partitions at a time")
        parts = []
        for start in set(positions.values()):
            tps = [tp for tp, position in positions.items() if position == start]
            found = yield from self.resolve(tps, start, "read_committed")
            parts += [position.part(tp) for tp, position in zip(tps, found, strict=True)]
        # A commit without parts changes nothing, but is refused wherever the real one would be.
        yield from self.ask(wire.Commit(group, [] if dry_run else parts), wire.Done)
        return dict(sorted(((part.topic, part.partition), part.offset) for part in parts))

    def _topic_starts(self, name: str, to: Start, topics: Iterable[str] | None) -> Script[_Starts]:
        start, required = arguments.start(to), list(topics or ())
        names = set(required)
        if not names:
            yield from self.ask(wire.Commit(name, []), wire.Done)
            commits = yield from self.ask(wire.GetCommits(name), wire.Commits)
            names = {part.topic for part in commits.parts}
        if not names:
            raise UnknownGroupError(f"there is no group {name!r}; to make it, name its topics")
        return dict.fromkeys((yield from self._tps(names, required)), start)

    def _partition_starts(self, positions: Mapping[Key, Start]) -> Script[_Starts]:
        if not all(isinstance(key, tuple) and len(key) == 2 for key in positions):
            raise InvalidArgumentError("a mapping for `to` has (topic, partition) pairs as keys")
        names = {arguments.topic_name(topic) for topic, _ in positions}
        tps = {tp[:2]: tp for tp in (yield from self._tps(names, names))}
        for topic, partition in positions.keys() - tps.keys():
            raise errors.UnknownPartitionError(f"topic {topic!r} has no partition {partition!r}")
        return {tps[key]: arguments.start(start) for key, start in positions.items()}

    def delete_group(self, group: str) -> Script[None]:
        """Remove the offsets of a group that has no members."""
        yield from self.ask(wire.DeleteGroup(arguments.label("group", group)), wire.Done)

    def delete_all(self) -> Script[None]:
        """Abort every transaction, and delete every group, with its members, and every topic."""
        for transaction in (yield from self.list_transactions()):
            with contextlib.suppress(errors.UnknownTransactionError):  # It has ended meanwhile.
                yield from self.abort_transaction(transaction.transactional_id)
        for group in (yield from self.list_groups()):
            with contextlib.suppress(UnknownGroupError):
                yield from self.ask(wire.DeleteGroup(group, evict=True), wire.Done)
        for topic in (yield from self.list_topics()):
            yield from self.delete_topic(topic)

    def list_transactions(self) -> Script[list[values.TransactionDescription]]:
        """Return the transactions that have not ended."""
        reply = yield from self.ask(wire.ListTransactions(), wire.Transactions)
        return sorted(reply.found, key=lambda each: each.transactional_id)

    def abort_transaction(self, transactional_id: str) -> Script[None]:
        """Abort a producer's open transaction. The producer is told, and may begin another."""
        name = arguments.label("transactional_id", transactional_id)
        yield from self.ask(wire.AbortTransaction(name), wire.Done)
