"""The calls that store and read records."""

import asyncio
import codecs
import contextlib
import re
import time
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta, Struct, field
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tailrace import Ack, Gap, Record
from tailrace._protocol import arguments
from tailrace._protocol.errors import InvalidArgumentError, InvalidRecordError, LimitExceededError
from tailrace._protocol.limits import MAX_PARTITIONS, MIB
from tailrace._protocol.values import Start
from tailrace._tools import Positions
from tailrace.broker.json_records import UNDECIDED, RecordLine, decode_line, from_blob
from tailrace.broker.text_encoding import refuse_wide_text
from tailrace.broker.web import cursors, limits
from tailrace.broker.web.call import ApiCall, bytes_of
from tailrace.broker.web.failures import RefusalError
from tailrace.broker.web.outlet import Outlet
from tailrace.broker.web.reading import Filter, RecordPage, TopicView
from tailrace.broker.web.shapes import ShownRecord, shown
from tailrace.broker.web.tails import LiveTail

NDJSON, EVENTS = "application/x-ndjson", "text/event-stream"
Partitions = Annotated[
    str,
    Meta(
        pattern=r"^[0-9]{1,9}(-[0-9]{1,9})?$", description="One partition, or a range such as 0-99."
    ),
]
_LINE_TYPES = NDJSON, "application/ndjson", "application/jsonl", "application/x-jsonl"
_large_bodies = asyncio.Lock()
_decode_lines = msgspec.json.Decoder(RecordLine).decode_lines


class SendQuery(Struct, forbid_unknown_fields=True):
    key: str | None = None
    partition: Annotated[int, Meta(ge=0, lt=MAX_PARTITIONS)] | None = None
    delay: (
        Annotated[float, Meta(ge=0, description="Seconds for which queues hold it back.")] | None
    ) = None


class Stored(Struct):
    """Where the first of `count` records is. They are all synced."""

    partition: int
    offset: int
    count: int


def _lines_of(body: bytes) -> list[RecordLine]:
    body = body.removeprefix(codecs.BOM_UTF8)
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        lines = _decode_lines(body)
        for number, record in enumerate(lines, 1):
            if record.undecided:
                raise InvalidRecordError(f"nothing is stored, since record {number} {UNDECIDED}")
        return [line for line in lines if not line.aborted]
    try:
        refuse_wide_text(body)
    except ValueError as cause:
        raise InvalidRecordError(f"nothing is stored, since {cause}") from None
    for number, line in enumerate(body.splitlines(), 1):
        try:
            if line.strip():
                decode_line(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as cause:
            raise InvalidRecordError(
                f"nothing is stored, since line {number} is no record such as "
                f'{{"key": "k", "value": "text"}}, where an object is JSON in a string: {cause}'
            ) from None
    raise InvalidRecordError("nothing is stored, since the body is not one record a line")


async def _send_lines(call: ApiCall, body: bytes, query: SendQuery) -> Ack:
    if max(body.count(b"\n"), body.count(b"\r")) > limits.MAX_LINES:
        raise RefusalError("body_too_large", f"a body has at most {limits.MAX_LINES:,} lines")
    # Decoded lines take many times their size, so large bodies take turns.
    async with _large_bodies if len(body) > MIB else contextlib.nullcontext():
        if not (lines := _lines_of(body)):
            raise InvalidRecordError("the body has no record")
        key, has_headers = bytes_of(query.key), any(line.headers for line in lines)
        headers = ([(n, from_blob(v)) for n, v in line.headers or ()] for line in lines)
        receipt = await call.login.producer.send_many(
            call.topic,
            [from_blob(line.value) for line in lines],
            keys=[key if line.key is None else from_blob(line.key) for line in lines],
            headers=list(headers) if has_headers else None,
            timestamps_ms=[line.timestamp_ms for line in lines],
            partition=query.partition,
            delay=query.delay,
        )
    return await receipt


async def send(call: ApiCall) -> Stored:
    """Store the body as one value, or as NDJSON a record for each line."""
    query, producer = call.query(SendQuery), call.login.producer
    async with call.body(limits.MAX_BODY_BYTES) as body:
        if call.request.headers.get("content-type", "").lower().startswith(_LINE_TYPES):
            ack = await _send_lines(call, body, query)
        else:
            key = bytes_of(query.key)
            ack = await (
                await producer.send(
                    call.topic, body, key=key, partition=query.partition, delay=query.delay
                )
            )
    return Stored(ack.partition, ack.offset, ack.count)


class ReadQuery(Struct, forbid_unknown_fields=True):
    start: (
        Annotated[
            str, Meta(description="A cursor, earliest, latest, an offset, or a time with its zone.")
        ]
        | None
    ) = field(default=None, name="from")
    last: (
        Annotated[
            int,
            Meta(
                ge=0,
                le=limits.MAX_PAGE_RECORDS,
                description="Begin at each partition's last so many matches.",
            ),
        ]
        | None
    ) = None
    limit: Annotated[int, Meta(ge=1, le=limits.MAX_PAGE_RECORDS)] = 100
    partition: Partitions | None = None
    key: str | None = None
    grep: Annotated[str, Meta(description="Text that the value must contain.")] | None = None
    order: Annotated[
        Literal["oldest", "newest"],
        Meta(description="With newest, it reads backwards from before `from`."),
    ] = "oldest"
    pretty: Annotated[
        bool, Meta(description="Add each JSON or msgpack value as indented JSON.")
    ] = False


class ShownPage(Struct):
    records: list[ShownRecord]
    gaps: list[Gap]
    """The offsets that were passed because their records are gone."""
    next: str
    """The cursor for `from`."""
    more: bool
    """Whether a read from `next` has more to look at now. A page may be empty all the same."""


def range_of(partitions: str | None) -> range | None:
    if partitions is None:
        return None
    first, _, last = partitions.partition("-")
    if not (numbers := range(int(first), int(last or first) + 1)):
        raise InvalidArgumentError(f"the range {partitions} has no partition")
    return numbers


def start_of(text: str) -> Start:
    if text in ("earliest", "latest") or re.fullmatch(r"[0-9]{1,18}", text):
        return cast(Start, int(text) if text.isdigit() else text)
    try:  # A query has a space where its writer has meant a plus.
        return arguments.start(datetime.fromisoformat(re.sub(r" (?=\d\d:?\d\d$)", "+", text)))
    except ValueError:
        raise InvalidArgumentError(
            f"{text!r:.100} is not earliest, latest, an offset, or a time with its zone, "
            "such as 2030-01-31T12:00:00Z"
        ) from None


async def _last_matches(call: ApiCall, view: TopicView, wanted: Filter, count: int) -> Positions:
    starts: Positions = {}
    ends_at = time.monotonic() + limits.SCAN_SECONDS
    for number, log in view.logs.items():
        one, left = view._replace(logs={number: log}), count
        page = RecordPage([], {number: view.at(number, log.stable_offset)}, True)
        while left and page.more:
            if time.monotonic() > ends_at:
                raise LimitExceededError(
                    "the last matches are too far back; page with order=newest"
                )
            page = await call.login.access.backwards(one, page.positions, wanted, left)
            left -= sum(isinstance(each, Record) for each, _ in page.events)
        starts |= page.positions
    return starts


async def _starts(
    call: ApiCall, view: TopicView, query: ReadQuery, wanted: Filter, default: Start
) -> Positions:
    if query.start and query.start.startswith("c"):
        positions = cursors.decode(query.start, view.id)
        await call.login.access.verify(view, positions)
        return positions
    if query.last is not None and (query.start or query.order == "newest"):
        raise InvalidArgumentError(
            "give `last` with neither order=newest nor a `from`, unless that is a cursor"
        )
    if query.last and wanted != Filter():
        return await _last_matches(call, view, wanted, query.last)
    start = (
        start_of(query.start)
        if query.start
        else default
        if query.last is None
        else -query.last or "latest"
    )
    if start in ("earliest", "latest"):
        logs = view.logs.items()
        return {
            n: view.at(n, log.start_offset if start == "earliest" else log.stable_offset)
            for n, log in logs
        }
    tps = [(view.name, number, view.id) for number in view.logs]
    return dict(
        zip(
            view.logs,
            await call.admin.run(call.admin.resolve(tps, start, "read_committed")),
            strict=True,
        )
    )


def answer(view: TopicView, page: RecordPage, *, pretty: bool) -> ShownPage:
    records = [shown(each, pretty=pretty) for each, _ in page.events if isinstance(each, Record)]
    gaps = [each for each, _ in page.events if isinstance(each, Gap)]
    return ShownPage(records, gaps, cursors.encode(view.id, page.positions), page.more)


async def read(call: ApiCall) -> ShownPage | Response:
    """Read a page of committed records, or with `Accept: text/event-stream` follow the topic."""
    query, access, headers = call.query(ReadQuery), call.login.access, call.request.headers
    wanted = Filter(bytes_of(query.key), bytes_of(query.grep))
    view = await access.view(call.topic, partitions := range_of(query.partition))
    if EVENTS in headers.get("accept", ""):
        if query.order == "newest":
            raise InvalidArgumentError("a live tail reads forwards, so it takes no order=newest")
        query.start = headers.get("last-event-id") or query.start
        starts = await _starts(call, view, query, wanted, "earliest")
        await access.check_readable(view)
        numbers, outlet = partitions or range(MAX_PARTITIONS), Outlet(call.request.scope)
        tail = LiveTail(view, numbers, starts, wanted, query.pretty, outlet)
        writes = tail.stream(
            call.login.feeds, await access.view(call.topic, None) if partitions else view
        )
        return _EventStream(await anext(writes), writes)
    if query.order == "newest":
        stops = await _starts(call, view, query, wanted, "latest")
        page = await access.backwards(view, stops, wanted, query.limit)
    else:
        starts = await _starts(call, view, query, wanted, "earliest")
        ends = {number: view.at(number, log.stable_offset) for number, log in view.logs.items()}
        page = await access.forwards(view, starts, ends, wanted, query.limit)
    return answer(view, page, pretty=query.pretty)


class _EventStream(StreamingResponse):
    """It ends as soon as its client has gone, and not only at its next write."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes]) -> None:
        super().__init__(rest, media_type=EVENTS, headers={"x-accel-buffering": "no"})
        self._first, self._rest = first, rest

    async def _write(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for write in self._rest:
            await send({"type": "http.response.body", "body": write, "more_body": True})
        await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._rest), asyncio.TaskGroup() as group:
            writing = group.create_task(self._write(send))
            await self.listen_for_disconnect(receive)
            writing.cancel()
