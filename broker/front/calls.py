"""A request on its way through one or more workers, and how their answers are put together."""

from collections.abc import Callable, Sequence
from typing import Any

from broker.front.account import Account
from broker.front.rights import Rights
from tailrace import _wire as wire
from workers.api.copies import AppendCopies
from workers.api.kafka import FetchAll, FetchedAll, Range
from workers.api.link import Admit, Body, Logs, Reply, Usage, WriteMarkers

Aligned = wire.Produce | wire.OffsetsRequest | Admit | WriteMarkers | AppendCopies
Answer = tuple[Reply, Sequence[memoryview]]
_NOTHING = memoryview(b"")


class Call:
    """A request for one worker, whose answer is the reply."""

    def __init__(self, account: Account, request_id: int) -> None:
        self.account = account
        self.request_id = request_id
        self.tickets: dict[int, int] = {}
        """The worker of each share that is still out."""
        self._reply: Reply = wire.Done()
        self._payloads: list[memoryview] = []

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        """Take one worker's answer, or the error that stands for it, for those of the parts."""
        assert isinstance(body, Reply)
        self._reply, self._payloads = body, list(payloads)

    def impatient(self) -> bool:
        """Whether to answer soon, even without the workers that are still out."""
        return False

    def answer(self, catalog_version: int) -> Answer:
        return self._reply, self._payloads


class LookupCall(Call):
    """Has topics created, and then answers with their metadata."""

    def __init__(self, account: Account, request_id: int, look: Callable[[], wire.Reply]) -> None:
        super().__init__(account, request_id)
        self._look = look

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        # If it exists, another client was quicker.
        if isinstance(body, wire.Error) and body.code != "topic_exists":
            self._reply = body

    def answer(self, catalog_version: int) -> Answer:
        return self._reply if isinstance(self._reply, wire.Error) else self._look(), ()


class InfoCall(Call):
    def __init__(
        self, account: Account, request_id: int, describe: Callable[[list[int]], wire.Info]
    ) -> None:
        super().__init__(account, request_id)
        self._describe = describe
        self._log_bytes: list[int] = []

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        if isinstance(body, Usage):
            self._log_bytes.append(body.log_bytes)

    def answer(self, catalog_version: int) -> Answer:
        return self._describe(self._log_bytes), ()


class ListCall(Call):
    """Joins what every worker has found. It fails if any does, since a part would look whole."""

    def __init__(self, account: Account, request_id: int, rights: Rights | None) -> None:
        super().__init__(account, request_id)
        self._rights = rights

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        assert isinstance(body, wire.Groups | wire.Transactions | Logs | wire.Error)
        if self._rights and not isinstance(body, Logs | wire.Error):
            self._rights.hide_others(body)
        known: Any = self._reply
        if isinstance(known, wire.Done) or isinstance(body, wire.Error):
            self._reply = body
        elif not isinstance(known, wire.Error):
            known.found += body.found


class AlignedCall(Call):
    """The reply has a part for each of the request's."""

    def __init__(self, account: Account, request_id: int, request: Aligned) -> None:
        super().__init__(account, request_id)
        self._produces = not isinstance(request, wire.OffsetsRequest)
        self._parts: list[Any] = [None] * len(request.parts)

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        parts: Sequence[wire.ProducedPart | wire.PartOffsets]
        if isinstance(body, wire.Produced | wire.Offsets):
            parts = body.parts
        else:
            assert isinstance(body, wire.Error)
            failed = (wire.ProducedPart if self._produces else wire.PartOffsets)(error=body)
            parts = [failed] * len(indexes)
        for index, part in zip(indexes, parts, strict=True):
            self._parts[index] = part

    def answer(self, catalog_version: int) -> Answer:
        return (wire.Produced if self._produces else wire.Offsets)(self._parts, catalog_version), ()


class FetchCall(Call):
    """Answers when any of its workers has news."""

    def __init__(self, account: Account, request_id: int, request: wire.Fetch) -> None:
        super().__init__(account, request_id)
        self._asked = request.parts
        self._parts: list[wire.FetchedPart] = []
        self._ranges: list[Range] | None = [] if isinstance(request, FetchAll) else None

    def absorb(self, indexes: Sequence[int], body: Body, payloads: Sequence[memoryview]) -> None:
        if isinstance(body, wire.Fetched):
            self._parts += body.parts
            self._payloads += payloads
            if self._ranges is not None and isinstance(body, FetchedAll):
                self._ranges += body.ranges
            return
        assert isinstance(body, wire.Error)
        for asked in map(self._asked.__getitem__, indexes):
            self._parts.append(wire.FetchedPart(asked.topic, asked.partition, error=body))
            self._payloads.append(_NOTHING)

    def impatient(self) -> bool:
        return bool(self._parts)

    def answer(self, catalog_version: int) -> Answer:
        if self._ranges is not None:
            return FetchedAll(self._parts, catalog_version, self._ranges), self._payloads
        return wire.Fetched(self._parts, catalog_version), self._payloads
