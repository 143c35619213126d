"""One run of an export: take over the destination, finish what was left, then read and cut."""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from msgspec.structs import replace

from broker.export import json_columns, parquet
from broker.export.ledger import Cut, Fields, Ledger, Plan, Position, Positions
from broker.export.patience import Patience, Result
from broker.export.rows import Rows
from broker.export.source import Source, Stretch, reading
from tailrace._client.keys import Target
from tailrace._client.session import Script
from tailrace._errors import InvalidArgumentError, LogRewoundError, StorageError, TailraceError
from tailrace._records.columns import read_columns
from tailrace._records.compression import Inflater
from tailrace._values import Gap
from workers.tier.bucket import Bucket

_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Options:
    topic: str
    follow: bool
    cut_bytes: int
    cut_seconds: float
    json_columns: bool


class Exporter:
    _plan: Plan
    """The last that this run has appended to the ledger."""

    def __init__(
        self, target: Target, bucket: Bucket, options: Options, say: Callable[[str], None]
    ) -> None:
        self.patience = Patience(options.follow, say)
        self.records = self.gaps = 0
        self._reading = functools.partial(reading, target, options.topic)
        self._bucket = bucket
        self._options = options
        self._say = say
        self._ledger = Ledger(bucket, self.patience)
        self._inflater = Inflater()
        self._rows = Rows()
        self._notes: set[str] = set()

    async def run(self) -> None:
        try:
            await self.patience.unless_stopped(self._take_over())
            if not self.patience.stop.is_set():
                await self._export()
        except LogRewoundError as fork:
            raise StorageError(
                f"partition {fork.partition} of topic {fork.topic!r} has forked at offset "
                f"{fork.offset}, and records that were read are no longer in it; if a new run says "
                "so too, they are in the files, so export to an empty folder"
            ) from None

    async def _ask(self, source: Source, script: Callable[[], Script[Result]]) -> Result:
        return await self.patience.retry(lambda: source.driver.run(script()))

    async def _append(self, plan: Plan) -> None:
        await self._ledger.append(plan)
        self._plan = plan

    # Starting

    async def _take_over(self) -> None:
        """A run that is refused leaves the ledger alone, and so fences nobody."""
        writer, plan = secrets.token_hex(8), await self._ledger.load()
        if plan is None:
            with self._reading() as source:
                topic_id, starts = await self._ask(source, source.earliest)
            plan = Plan(
                writer=writer,
                topic=self._options.topic,
                topic_id=topic_id,
                positions=starts,
                fields={} if self._options.json_columns else None,
            )
        else:
            self._check_options(plan)
            with self._reading(plan.topic_id, plan.positions, fetch_bytes=1) as source:
                await self._ask(source, source.verify)
        await self._append(replace(plan, writer=writer))
        if plan.unfinished:
            await self._finish(plan.unfinished)

    def _check_options(self, plan: Plan) -> None:
        if plan.topic != self._options.topic:
            raise InvalidArgumentError(
                f"{self._bucket.url} holds topic {plan.topic!r}; give each topic its own folder"
            )
        if (plan.fields is not None) != self._options.json_columns:
            raise InvalidArgumentError(
                f"{self._bucket.url} was begun {'without' if plan.fields is None else 'with'} "
                "--json-columns; go on that way, or export to an empty folder"
            )

    async def _finish(self, cut: Cut) -> None:
        self._say(f"Finishing the files named {cut.file_name}, which an earlier run began.")
        with self._reading(self._plan.topic_id, cut.starts) as source:
            await self._ask(source, lambda: source.limit(self._plan.positions))
            while stretch := await self._ask(source, source.next_stretch):
                for _ in self._absorb(stretch):
                    pass
        await self._write(cut, self._rows.take())

    # Reading

    async def _export(self) -> None:
        positions = dict(self._plan.positions)
        with self._reading(self._plan.topic_id, self._plan.positions) as source:
            start = source.open if self._options.follow else lambda: source.limit(None)
            await self.patience.unless_stopped(self._ask(source, start))
            due: float | None = None
            while not (source.finished or self.patience.stop.is_set()):
                timeout = None if due is None else due - time.monotonic()
                try:
                    stretch = await self.patience.unless_stopped(
                        self._ask(source, source.next_stretch), timeout
                    )
                except TailraceError as error:
                    if not isinstance(error, LogRewoundError):
                        await self._cut(positions)  # Of a deleted topic, this is the last copy.
                    raise
                if stretch:
                    for reached in self._absorb(stretch):
                        positions[stretch.partition] = reached
                        due = due or time.monotonic() + self._options.cut_seconds
                        if self._rows.size_bytes >= self._options.cut_bytes:
                            await self._cut(positions)
                            due = None
                if due and time.monotonic() >= due:
                    await self._cut(positions)
                    due = None
        await self._cut(positions)

    def _absorb(self, stretch: Stretch) -> Iterator[Position]:
        """Add its records to the rows a lot at a time, and give the position after each lot."""
        partition, content, offset, end = stretch
        if isinstance(content, Gap):
            self.gaps += 1
            self._say(f"Gap: {content}")
            yield end
            return
        while content and offset < end.offset:
            wanted = range(offset, end.offset)
            batch, offset, content = read_columns(content, "", partition, wanted, self._inflater)
            self._rows.add(batch)
            yield Position(offset, end.epoch)

    # Writing

    async def _cut(self, positions: Positions) -> None:
        if positions == self._plan.positions:
            return
        table, plan = self._rows.take(), replace(self._plan, positions=dict(positions))
        if not len(table):
            await self._append(plan)
            return
        if plan.fields is not None:
            plan = replace(plan, fields=self._learn(table, plan.fields))
        cut = Cut(f"part-{self._ledger.number + 1:012}.parquet", self._plan.positions)
        await self._append(replace(plan, unfinished=cut))
        await self._write(cut, table)

    def _learn(self, table: pa.Table, known: Fields) -> Fields:
        lots = table.to_batches(parquet.group_rows(table))
        fields, notes = json_columns.learn((lot["value"] for lot in lots), known)
        for note in sorted(notes - self._notes):
            self._say(f"{note}. The column `value` has it all.")
        self._notes |= notes
        return fields

    async def _write(self, cut: Cut, table: pa.Table) -> None:
        """Create the files of the cut that the plan names, and then mark it finished."""
        dates, fields = parquet.by_date(table), self._plan.fields or {}

        async def write_some() -> int:
            files = 0
            for folder, rows in dates:
                content = await asyncio.to_thread(parquet.encode, table, rows, fields)
                key = f"{folder}/{cut.file_name}"
                await self.patience.retry(functools.partial(self._create, key, content))
                files += 1
            return files

        writers = [asyncio.create_task(write_some()) for _ in range(_FILES_AT_ONCE)]
        try:
            files = sum(await asyncio.gather(*writers))
        finally:
            for writer in writers:
                writer.cancel()
        await self._append(replace(self._plan, unfinished=None))
        self.records += len(table)
        self._say(f"Wrote {cut.file_name}: records {len(table):,}, dates {files:,}")

    async def _create(self, key: str, content: memoryview) -> None:
        """A file that is there stays: it may hold records that the log has lost since."""
        while not await self._bucket.create(key, content):
            if await self._bucket.read(key, 0, 1):
                return
            await self._bucket.delete([key])  # A power cut has left it empty.
