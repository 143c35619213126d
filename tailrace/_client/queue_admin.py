"""The scripts behind `Admin`'s calls on queues."""

from msgspec.structs import replace

from tailrace._client.admin import AdminCore
from tailrace._protocol import arguments, errors, wire
from tailrace._protocol.values import QueueDescription, Start
from tailrace._transport.session import Script


def _parts_of(topic: wire.TopicMetadata) -> list[wire.Part]:
    return [wire.Part(topic.name, n, topic.id) for n in range(topic.partition_count)]


class QueueAdminCore(AdminCore):
    def list_queues(self) -> Script[list[tuple[str, str]]]:
        """Return the sorted (topic, group) pairs of the queues that this client may see."""
        reply = yield from self.ask(wire.ListQueues(), wire.Queues)
        return sorted((each.topic, each.group) for each in reply.found)

    def _look_up(self, topic: str, group: str) -> Script[wire.QueueInfo | None]:
        reply = yield from self.ask(wire.ListQueues(topic), wire.Queues)
        return next((each for each in reply.found if each.group == group), None)

    def find_queue(
        self, topic: str, group: str
    ) -> Script[tuple[wire.QueueInfo, wire.TopicMetadata]]:
        arguments.label("group", group)
        (known,) = (yield from self.metadata([topic], [0])).topics
        if queue := (yield from self._look_up(topic, group)):
            return queue, known
        raise errors.UnknownQueueError(
            f"topic {topic!r} has no queue {group!r} that this client may see"
        )

    def open_queue(
        self, wanted: wire.DeclareQueue, start: Start
    ) -> Script[tuple[wire.QueueInfo, wire.Metadata]]:
        """Create or change the queue as needed. Return it, and the metadata of its topic."""
        topic, failures, deadline = wanted.topic, 0, self.session.clock() + self.timeout
        while True:
            metadata = yield from self.ask(wire.GetMetadata([topic], create=True), wire.Metadata)
            queue = yield from self._look_up(topic, wanted.group)
            has_order = queue and queue.order_by_key >= wanted.order_by_key
            if queue and has_order and wanted.dead_letter in (None, queue.dead_letter):
                return queue, metadata
            if failures:  # Another node's catalog is behind, or another client wants otherwise.
                error = errors.BrokerUnavailableError("the queue keeps changing as it is opened")
                yield from self.session.back_off(error, failures, deadline)
            failures, declare = failures + 1, replace(wanted)
            if queue is None:
                (known,) = metadata.topics
                tps = [(topic, number, known.id) for number in range(len(known.owners))]
                starts = yield from self.resolve(tps, start, "read_committed")
                declare.starts = [each.part(tp) for tp, each in zip(tps, starts, strict=True)]
            yield from self.ask(declare, wire.Done)

    def describe_queue(self, topic: str, group: str) -> Script[QueueDescription]:
        """Return how many of the queue's jobs are ready, delayed, in flight and dead."""
        return (yield from self.count_jobs(*(yield from self.find_queue(topic, group))))

    def count_jobs(
        self, queue: wire.QueueInfo, known: wire.TopicMetadata
    ) -> Script[QueueDescription]:
        topic, group = queue.topic, queue.group
        found = yield from self.by_owner(
            _parts_of(known), lambda some: wire.CountJobs(some, group), wire.Counted
        )
        dead = yield from self.ask(
            wire.CountDeadLetters(topic, group, queue.dead_letter), wire.DeadLetterCount
        )
        ages_ms = (each.oldest_ready_ms for each in found if each.oldest_ready_ms is not None)
        return QueueDescription(
            topic,
            group,
            sum(each.ready for each in found),
            sum(each.delayed for each in found),
            sum(each.in_flight for each in found),
            dead.count,
            max(ages_ms, default=None),
            queue.dead_letter,
            queue.order_by_key,
        )

    def redrive(self, topic: str, group: str, *, offset: int | None = None) -> Script[int]:
        """Make the queue's dead letters its jobs again, with no attempt used. Return how many.

        With `offset`, redrive only the letter at that offset of the dead-letter topic.
        """
        name = (yield from self.find_queue(topic, group))[0].dead_letter
        if offset is not None:
            one = wire.Redrive(
                topic, group, name, arguments.whole_number("offset", offset) + 1, True
            )
            return (yield from self.ask(one, wire.DeadLetterCount)).count
        dead = yield from self.ask(wire.CountDeadLetters(topic, group, name), wire.DeadLetterCount)
        request, count = wire.Redrive(topic, group, name, dead.end_offset), 0
        while True:
            done = yield from self.ask(request, wire.DeadLetterCount)
            count += done.count
            if done.end_offset >= dead.end_offset:
                return count

    def purge_queue(self, topic: str, group: str) -> Script[int]:
        """Drop the queue's ready and delayed jobs, and return how many. The records stay."""
        parts = _parts_of((yield from self.find_queue(topic, group))[1])
        ends = yield from self.offsets([wire.OffsetsPart(*part.tp) for part in parts])
        below = [
            wire.BeforeOffsetPart(*part.tp, before_offset=end.stable_offset)
            for part, end in zip(parts, ends, strict=True)
        ]
        found = yield from self.by_owner(
            below, lambda some: wire.PurgeQueue(some, group), wire.Counted
        )
        return sum(each.ready for each in found)

    def delete_queue(self, topic: str, group: str) -> Script[None]:
        """Delete a queue. Its topic's records and its dead letters stay."""
        yield from self._change(wire.DeleteQueue(topic, arguments.label("group", group)))
