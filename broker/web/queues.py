"""The calls about queues: their jobs, their counts and their dead letters."""

import asyncio
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from tailrace import Gap, QueueDescription, Record
from tailrace._protocol import limits as bounds
from tailrace._protocol import wire
from tailrace._protocol.errors import InvalidArgumentError
from tailrace._tools import DEFAULT_LEASE, DEFAULT_MAX_ATTEMPTS, backoff_of
from tailrace.broker.web import cursors, limits
from tailrace.broker.web.call import ApiCall
from tailrace.broker.web.reading import Filter
from tailrace.broker.web.records import ShownPage, answer
from tailrace.broker.web.shapes import ShownRecord, shown
from tailrace.broker.web.taking import JobId

_MAX_IDS = 10_000
_TOPIC_HEADER, _GROUP_HEADER = -7, -4
"""Where a dead letter has its topic and its group, among the headers that were added to it."""


class TakeBody(Struct, forbid_unknown_fields=True):
    max_jobs: Annotated[int, Meta(ge=1, le=bounds.MAX_TAKEN_JOBS)] = 1
    timeout: Annotated[
        float, Meta(ge=0, le=limits.MAX_WAIT_SECONDS, description="Seconds to wait for a job.")
    ] = 0
    lease: Annotated[
        float,
        Meta(
            ge=bounds.MIN_TIMEOUT_MS / 1000,
            le=bounds.MAX_LEASE_MS / 1000,
            description="Seconds until an unsettled job runs again.",
        ),
    ] = DEFAULT_LEASE
    max_attempts: Annotated[int, Meta(ge=1, le=bounds.MAX_ATTEMPTS)] = DEFAULT_MAX_ATTEMPTS
    order_by_key: bool = False


class ShownJob(ShownRecord, kw_only=True):
    id: str
    attempt: int


class ShownGap(Gap, frozen=True):
    """Jobs that are gone. It is reported again until its id is acked."""

    id: str


class TakenJobs(Struct):
    jobs: list[ShownJob]
    gaps: list[ShownGap]


async def take(call: ApiCall) -> TakenJobs:
    """Lease some jobs. This creates the queue if it is new."""
    body, taken = await call.json(TakeBody), TakenJobs([], [])
    declare = wire.DeclareQueue(call.topic, call.group, order_by_key=body.order_by_key)
    has_left = asyncio.ensure_future(call.request.receive())
    try:
        found = await call.login.jobs.take(
            declare,
            body.max_jobs,
            round(body.lease * 1000),
            body.max_attempts,
            body.timeout,
            has_left,
        )
    finally:
        has_left.cancel()
    for lease, each in found:
        if isinstance(each, Gap):
            taken.gaps.append(ShownGap(**msgspec.structs.asdict(each), id=str(lease)))
        else:
            taken.jobs.append(
                ShownJob(**msgspec.structs.asdict(shown(each)), id=str(lease), attempt=each.attempt)
            )
    return taken


class JobIds(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=_MAX_IDS)]


class RejectBody(JobIds, forbid_unknown_fields=True):
    error: str = ""


class RetryBody(RejectBody, forbid_unknown_fields=True):
    delay: (
        Annotated[
            float,
            Meta(
                ge=0,
                le=bounds.MAX_DELAY_MS / 1000,
                description="Seconds. By default, the usual backoff.",
            ),
        ]
        | None
    ) = None


class Success(Struct):
    """The request has taken effect, and that is durable."""


async def _settle(
    call: ApiCall, body: JobIds, add: Callable[[wire.SettlePart, JobId], None]
) -> Success:
    await call.login.jobs.settle(call.topic, call.group, list(map(JobId.parse, body.ids)), add)
    return Success()


def _job(lease: JobId) -> JobId:
    if not lease.max_attempts:
        raise InvalidArgumentError(f"{lease} is the id of a gap, which can only be acked")
    return lease


async def ack(call: ApiCall) -> Success:
    """Settle jobs as done, or gaps as known."""

    def add(part: wire.SettlePart, lease: JobId) -> None:
        if lease.max_attempts:
            part.acks.append(lease.offset)
            part.repeat = True
        else:
            part.gaps.append((lease.offset, lease.attempt))

    return await _settle(call, await call.json(JobIds), add)


async def _fail(call: ApiCall, body: RejectBody, delay_ms: Callable[[int], int | None]) -> Success:
    def add(part: wire.SettlePart, lease: JobId) -> None:
        error = body.error[: bounds.MAX_ERROR_LENGTH]
        part.failures.append(
            wire.Failure(_job(lease).offset, lease.attempt, delay_ms(lease.attempt), error)
        )

    return await _settle(call, body, add)


async def retry(call: ApiCall) -> Success:
    """Have jobs run again after a delay. After its last attempt, a job is a dead letter."""
    seconds_after = backoff_of((body := await call.json(RetryBody)).delay)
    return await _fail(call, body, lambda attempt: round(1000 * seconds_after(attempt)))


async def reject(call: ApiCall) -> Success:
    """Make jobs dead letters."""
    return await _fail(call, await call.json(RejectBody), lambda _: None)


async def renew(call: ApiCall) -> Success:
    """Begin the leases of jobs anew."""
    return await _settle(
        call, await call.json(JobIds), lambda part, lease: part.renewed.append(_job(lease).offset)
    )


class QueueName(Struct):
    topic: str
    group: str


class QueueList(Struct):
    queues: list[QueueName]


async def list_queues(call: ApiCall) -> QueueList:
    """List the queues."""
    return QueueList([QueueName(*each) for each in await call.admin.run(call.admin.list_queues())])


async def describe(call: ApiCall) -> QueueDescription:
    """Count a queue's jobs."""
    return await call.admin.run(call.admin.describe_queue(call.topic, call.group))


async def delete(call: ApiCall) -> Success:
    """Delete a queue. Its records and its dead letters stay."""
    await call.admin.run(call.admin.delete_queue(call.topic, call.group))
    return Success()


class JobCount(Struct):
    count: int


async def purge(call: ApiCall) -> JobCount:
    """Drop the ready and the delayed jobs."""
    return JobCount(await call.admin.run(call.admin.purge_queue(call.topic, call.group)))


class RedriveBody(Struct, forbid_unknown_fields=True):
    offset: (
        Annotated[
            int, Meta(ge=0, description="Only the letter at this offset of the dead-letter topic.")
        ]
        | None
    ) = None


async def redrive(call: ApiCall) -> JobCount:
    """Make dead letters jobs again."""
    offset = (await call.json(RedriveBody)).offset
    return JobCount(await call.admin.run(call.admin.redrive(call.topic, call.group, offset=offset)))


class LettersQuery(Struct, forbid_unknown_fields=True):
    start: Annotated[str, Meta(description="A cursor.")] | None = field(default=None, name="from")
    limit: Annotated[int, Meta(ge=1, le=limits.MAX_PAGE_RECORDS)] = 100
    pretty: bool = False


async def dead_letters(call: ApiCall) -> ShownPage:
    """Read the queue's dead letters that have not been redriven, the newest first."""
    query, admin, access = call.query(LettersQuery), call.admin, call.login.access
    name = (await admin.run(admin.find_queue(call.topic, call.group)))[0].dead_letter
    dead = await admin.run(
        admin.ask(wire.CountDeadLetters(call.topic, call.group, name), wire.DeadLetterCount)
    )
    if not dead.count:
        return ShownPage([], [], "", False)
    view = await access.view(name, range(1))
    view.logs[0].start_offset = max(view.logs[0].start_offset, dead.first_offset)
    stops = (
        cursors.decode(query.start, view.id) if query.start else {0: view.at(0, dead.end_offset)}
    )
    page = await access.backwards(view, stops, Filter(), query.limit)
    own, redriven = (
        [("tailrace-topic", call.topic.encode()), ("tailrace-group", call.group.encode())],
        set(dead.redriven),
    )

    def is_dead(each: Record | Gap) -> bool:
        if isinstance(each, Gap):
            return True
        added = each.headers[_TOPIC_HEADER : _GROUP_HEADER + 1]
        return added[:1] + added[-1:] == own and each.offset not in redriven

    return answer(
        view, page._replace(events=[e for e in page.events if is_dead(e[0])]), pretty=query.pretty
    )
