"""Finds and makes the queues of a share group, which has one of its name in each of its topics."""

import re
import time
import zlib
from collections.abc import Iterable, Mapping
from datetime import timedelta

from tailrace._protocol import wire
from tailrace._protocol.errors import GroupActiveError, OffsetOutOfRangeError, TailraceError
from tailrace._protocol.limits import MAX_TOPIC_NAME
from tailrace.broker.kafka import group_configs
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.group_configs import ShareOptions
from tailrace.workers.api import kafka
from tailrace.workers.api.topics import Topic, default_dead_letter

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9._-]")
_SUFFIX_CHARACTERS = len("-12345678.dead")


def topics_of(caller: Caller, group: str) -> list[Topic]:
    """Return the topics in which the group has a queue."""
    return [each for each in caller.metadata.catalog.topics.values() if group in each.queues]


def _dead_letter(topic: str, group: str) -> str:
    """Kafka's group ids may have any character, and a client has no way to choose this name."""
    name = default_dead_letter(topic, group)
    if len(name) <= MAX_TOPIC_NAME and not _NOT_IN_A_NAME.search(name):
        return name
    stem = _NOT_IN_A_NAME.sub("_", f"{topic}.{group}")[: MAX_TOPIC_NAME - _SUFFIX_CHARACTERS]
    return f"{stem}-{zlib.crc32(name.encode()):08x}.dead"


def check_parts(parts: Iterable[wire.PartOffsets | wire.JobCounts]) -> None:
    if error := next(filter(None, (each.error for each in parts)), None):
        raise error.exception()


async def look_up(
    caller: Caller, topic: Topic, group: str, timestamp_ms: int | None = None
) -> list[wire.PartOffsets]:
    """Return the offsets of all of the topic's partitions."""
    asked = [
        wire.OffsetsPart(topic.name, n, topic.id, timestamp_ms) for n in range(topic.partitions)
    ]
    reply = await caller.ask(kafka.AskOwners(group, wire.GetOffsets(asked)), wire.Offsets)
    check_parts(reply.parts)
    return reply.parts


async def count(caller: Caller, topic: Topic, group: str) -> list[wire.JobCounts]:
    """Return the counts of the group's jobs in all of the topic's partitions."""
    asked = [wire.Part(topic.name, n, topic.id) for n in range(topic.partitions)]
    return (
        await caller.ask(kafka.AskOwners(group, wire.CountJobs(asked, group)), wire.Counted)
    ).parts


async def count_idle(caller: Caller, topic: Topic, group: str) -> list[wire.JobCounts]:
    """Return the queue's counts, or none if there is no queue. Raise if it has workers.

    Tailrace's own workers are no members of the group.
    """
    if group not in topic.queues:
        return []
    check_parts(counts := await count(caller, topic, group))
    if any(each.has_workers for each in counts):
        raise GroupActiveError(
            f"queue {group!r} of topic {topic.name!r} has workers; stop them first"
        )
    return counts


async def delete(caller: Caller, name: str, group: str) -> TailraceError | None:
    try:
        caller.require(name, "admin")
        await count_idle(caller, caller.metadata.catalog.topic(name), group)
    except TailraceError as error:
        return error
    return await caller.attempt(wire.DeleteQueue(name, group))


async def first_offsets(
    caller: Caller, topic: Topic, group: str, reset: str, chosen: Mapping[int, int]
) -> list[wire.FetchPart]:
    """Return where a new queue begins: as `chosen`, or else by `share.auto.offset.reset`."""
    since_ms = None
    if reset not in ("earliest", "latest"):
        age_ms = group_configs.age_of(reset) // timedelta(milliseconds=1)
        since_ms = max(0, int(time.time() * 1000) - age_ms)
    starts = []
    for number, log in enumerate(await look_up(caller, topic, group, since_ms)):
        end = log.stable_offset if log.offset is None else log.offset
        offset = log.start_offset if reset == "earliest" else end
        offset = max(chosen.get(number, offset), log.start_offset)
        if number in chosen and offset > log.end_offset:
            raise OffsetOutOfRangeError(f"offset {offset} is past the end of partition {number}")
        starts.append(wire.FetchPart(topic.name, number, topic.id, offset=offset, epoch=log.epoch))
    return starts


async def declare(
    caller: Caller,
    topic: Topic,
    group: str,
    options: ShareOptions,
    starts: list[wire.FetchPart] | None = None,
) -> None:
    """Make the queue if it is new, and give it the dead-letter topic that the group names."""
    queue = topic.queues.get(group)
    if queue and options.dead_letter in ("", queue.dead_letter):
        return
    if not (queue or starts):
        starts = await first_offsets(caller, topic, group, options.reset, {})
    name = options.dead_letter or _dead_letter(topic.name, group)
    await caller.ask(wire.DeclareQueue(topic.name, group, name, starts=starts or []), wire.Done)
