"""The state of an export, kept in its destination as a chain of numbered plans.

The highest number counts. A plan is only ever created, never replaced, so of two exporters that
follow the same plan one fails. Older plans are deleted, which frees their numbers again. So a plan
holds only if a listing, made after it was created, shows its forerunner and nothing higher.
"""

import re
from typing import Literal, NamedTuple

import msgspec

from broker.export.patience import Patience
from tailrace._errors import FencedError, InvalidArgumentError, StorageError
from workers.tier.bucket import Bucket

FORMAT = 1
_FOLDER = "_tailrace"
_KEY = re.compile(_FOLDER + r"/plan-(\d{12})\.json")

FieldType = Literal["boolean", "integer", "double", "string", "json"]
Fields = dict[str, FieldType]


class Position(NamedTuple):
    offset: int
    """Of the next record to export."""
    epoch: int


Positions = dict[int, Position]


class Cut(msgspec.Struct, frozen=True):
    """The records from `starts` to the plan's positions. Some of their files may be missing."""

    file_name: str
    starts: Positions


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    writer: str
    """Random for each run, so that it knows its own plan after a put whose answer was lost."""
    topic: str
    topic_id: int
    positions: Positions
    fields: Fields | None
    """The JSON fields that have columns, or None in an export without such columns."""
    unfinished: Cut | None = None


class _Versioned(msgspec.Struct):
    format: int


def _key(number: int) -> str:
    return f"{_FOLDER}/plan-{number:012}.json"


class Ledger:
    def __init__(self, bucket: Bucket, patience: Patience) -> None:
        self._bucket = bucket
        self._retry = patience.retry
        self.number = 0
        """Of the last plan that was loaded or appended, or 0."""

    async def load(self) -> Plan | None:
        """The plan that counts, or None in a new destination."""
        return await self._retry(self._load)

    async def _load(self) -> Plan | None:
        sizes = await self._sizes()
        self.number = max(sizes, default=0)
        # A power cut can leave a new local file empty. Nothing was done on the word of that one.
        written = [number for number, size in sizes.items() if size]
        if not written:
            if any(key.startswith("date=") for key in await self._bucket.sizes("")):
                raise InvalidArgumentError(
                    f"{self._bucket.url} has date= folders but no plan in {_FOLDER}/, so records "
                    "might be repeated; export to an empty folder"
                )
            return None
        content = await self._bucket.read(_key(max(written)))
        if content is None:
            raise self._fenced()
        where = f"{self._bucket.url}/{_key(max(written))}"
        try:
            found = msgspec.json.decode(content, type=_Versioned).format
            if found > FORMAT:
                raise StorageError(
                    f"{where} has format {found}, and this Tailrace reads up to {FORMAT}; "
                    "upgrade Tailrace"
                )
            return msgspec.json.decode(content, type=Plan)
        except (msgspec.DecodeError, UnicodeDecodeError) as cause:
            raise StorageError(
                f"{where} is damaged ({cause}); restore it, or export to an empty folder"
            ) from None

    async def append(self, plan: Plan) -> None:
        """Make this the plan that counts, or raise FencedError."""
        content = msgspec.json.encode(plan)
        older = await self._retry(lambda: self._create_next(content))
        self.number += 1
        await self._retry(lambda: self._bucket.delete([_key(number) for number in older]))

    async def _create_next(self, content: bytes) -> list[int]:
        """Return the numbers of the plans before it."""
        key = _key(self.number + 1)
        created = await self._bucket.create(key, content)
        if not created and await self._bucket.read(key) != memoryview(content):
            raise self._fenced()
        numbers = sorted(await self._sizes())
        expected = [self.number, self.number + 1] if self.number else [1]
        if numbers[-2:] != expected:
            raise self._fenced()
        return numbers[:-1]

    async def _sizes(self) -> dict[int, int]:
        listed = (await self._bucket.sizes(_FOLDER)).items()
        return {int(match[1]): size for key, size in listed if (match := _KEY.fullmatch(key))}

    def _fenced(self) -> FencedError:
        return FencedError(
            f"another export is writing to {self._bucket.url}, so this one stops; "
            "run one for each destination"
        )
