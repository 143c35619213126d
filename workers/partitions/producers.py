"""What one partition knows of its producers: their latest batches, and their transactions.

`check` decides on a batch before it is written, and `apply` takes in one that is in the log. Only
`apply` changes what a snapshot holds, so the same calls rebuild it after a restart.
"""

import logging
from collections import deque
from itertools import takewhile

from tailrace._errors import FencedError, LimitExceededError, NotEnlistedError, OutOfSequenceError
from tailrace._limits import MAX_UNSETTLED_BATCHES
from tailrace._records import layout, markers
from tailrace._records.encode import seal_batch
from tailrace._records.layout import CONTROL, NULL, SEQUENCE_MODULUS, TRANSACTIONAL, BatchHeader
from tailrace._wire import Payload, ProducerId
from workers.api.kafka import ALIASED
from workers.partitions.aborted import AbortedIndex
from workers.wal.manifest import ProducerState, Runs

MAX_PRODUCERS = 10_000
SAFE_SILENCE_MS = 150_000
"""No producer is forgotten to make room sooner than this: it may still be retrying."""

_HALF_WAY = SEQUENCE_MODULUS // 2
_UNKNOWN = ProducerState(NULL, 0, ())
_log = logging.getLogger(__name__)


class Producers:
    def __init__(self) -> None:
        self.known: dict[int, ProducerState] = {}
        """By id, in the order of their last batches."""
        self.transactions: dict[int, int] = {}
        """The first offset of each open one, by producer id, oldest first."""
        self.aborted = AbortedIndex()
        self._admitted: dict[int, int] = {}
        """The epoch of each transaction whose coordinator will send a marker here."""
        self._aliases: dict[int, ProducerId] = {}
        """Those among them whose batches come under an alias, by that."""
        self._unreleased: deque[tuple[int, int]] = deque()
        """The markers that are not released yet, each with its transaction's first offset."""

    def stable_offset(self, released_offset: int) -> int:
        oldest = next(iter(self.transactions.values()), released_offset)
        return min([released_offset, oldest, *(first for _, first in self._unreleased)])

    def release(self, end_offset: int) -> None:
        while self._unreleased and self._unreleased[0][0] < end_offset:
            self._unreleased.popleft()

    def open_transactions(self) -> list[ProducerId]:
        return [ProducerId(each, self.known[each].epoch) for each in self.transactions]

    def has_ended(self, producer: ProducerId) -> bool:
        return self.known.get(producer.id, _UNKNOWN).epoch > producer.epoch

    def has_sequence(self, producer_id: int) -> bool:
        return bool(self.known.get(producer_id, _UNKNOWN).runs)

    def admit(self, producer: ProducerId, alias: int | None = None) -> None:
        """Let the transaction write here. Without this, a batch could open one that never ends."""
        if self.has_ended(producer):
            raise _too_late()
        if producer.id in self.transactions and self.known[producer.id].epoch < producer.epoch:
            raise NotEnlistedError("the producer's last transaction has yet to get its marker here")
        self._admitted[producer.id] = producer.epoch
        if alias is not None:
            self._aliases[alias] = producer

    def unalias(self, batch: memoryview, header: BatchHeader) -> BatchHeader:
        """Give a client's batch its transaction's own id and epoch, if it came under an alias."""
        if not _is_aliased(header):
            return header
        producer = self._aliases.get(header.producer_id)
        if producer is None:
            raise _not_enlisted()
        seal_batch(batch, producer.id, producer.epoch, header.base_sequence)
        return layout.read_header(batch)

    def check(self, header: BatchHeader, oldest: bool, now_ms: int) -> int | None:
        """Return the offset that the batch already has, or None if it is to be written."""
        producer_id, epoch = header.producer_id, header.producer_epoch
        state = self.known.get(producer_id, _UNKNOWN)
        if epoch < state.epoch:
            raise _too_late()
        if state is _UNKNOWN:  # A coordinator's own batch, which has no sequence, is never refused.
            self._make_room(now_ms, or_refuse=header.base_sequence != NULL)
        if header.attributes & TRANSACTIONAL or producer_id in self.transactions:
            if header.attributes & CONTROL:
                return None
            if not header.attributes & TRANSACTIONAL:
                raise FencedError(
                    "the producer has a transaction open, and the batch is outside it"
                )
            begun = producer_id in self.transactions and state.epoch == epoch
            if not begun and self._admitted.get(producer_id) != epoch:
                raise _not_enlisted()
        if header.base_sequence == NULL:
            return None
        return _place(header, _runs_before(header, state), oldest)

    def _make_room(self, now_ms: int, *, or_refuse: bool) -> None:
        if len(self.known) >= MAX_PRODUCERS:
            self.expire(now_ms - SAFE_SILENCE_MS, len(self.known) - MAX_PRODUCERS + 1)
        if or_refuse and len(self.known) >= MAX_PRODUCERS:
            raise LimitExceededError(
                f"{MAX_PRODUCERS:,} producers have written to the partition in the last "
                f"{SAFE_SILENCE_MS // 1000} s, which is the limit; keep a producer and use it again"
            )

    def expire(self, silent_since_ms: int, most: int = 2**62) -> None:
        """Forget the producers that have been silent longest, unless in a transaction."""
        idle = (each for each in self.known if each not in self.transactions)
        silent = takewhile(lambda each: self.known[each].written_ms <= silent_since_ms, idle)
        for _, producer_id in list(zip(range(most), silent, strict=False)):
            del self.known[producer_id]

    def apply(self, header: BatchHeader, batch: Payload, offset: int, now_ms: int) -> None:
        producer_id, epoch = header.producer_id, header.producer_epoch
        state = self.known.pop(producer_id, _UNKNOWN)
        runs = _runs_before(header, state)
        if header.base_sequence != NULL:
            runs = _extended(runs, header.base_sequence, offset, header.last_offset_delta + 1)
        self.known[producer_id] = ProducerState(epoch, now_ms, runs)
        is_marker = bool(header.attributes & CONTROL)
        if producer_id in self.transactions and epoch - is_marker > state.epoch:
            first_offset = self.transactions[producer_id]
            _log.error("the transaction at offset %d has lost its marker: aborted", first_offset)
            self._end(producer_id, offset - 1, commit=False)
        if is_marker:
            self._admitted.pop(producer_id, None)
            self._aliases = {a: p for a, p in self._aliases.items() if p.id != producer_id}
            if producer_id in self.transactions:
                self._end(producer_id, offset, commit=markers.commits(batch))
        elif header.attributes & TRANSACTIONAL:
            self.transactions.setdefault(producer_id, offset)

    def _end(self, producer_id: int, last_offset: int, *, commit: bool) -> None:
        first_offset = self.transactions.pop(producer_id)
        self._unreleased.append((last_offset, first_offset))
        if not commit:
            stable_offset = next(iter(self.transactions.values()), last_offset + 1)
            self.aborted.add(producer_id, first_offset, last_offset, stable_offset)


def _is_aliased(header: BatchHeader) -> bool:
    return bool(header.attributes & TRANSACTIONAL and header.producer_id & ALIASED)


def _runs_before(header: BatchHeader, state: ProducerState) -> Runs:
    return state.runs if header.producer_epoch == state.epoch or _is_aliased(header) else ()


def _place(header: BatchHeader, runs: Runs, oldest: bool) -> int | None:
    expected = (runs[-1][0] + runs[-1][2]) % SEQUENCE_MODULUS if runs else 0
    ahead = (header.base_sequence - expected) % SEQUENCE_MODULUS
    if not ahead:
        return None
    cause = f"the batch has sequence {header.base_sequence}, but its producer is at {expected}"
    if ahead < _HALF_WAY or not runs:
        if oldest:
            return None
        raise OutOfSequenceError(cause)
    for sequence, offset, count in reversed(runs):
        into = (header.base_sequence - sequence) % SEQUENCE_MODULUS
        if into + header.records <= count:
            return offset + into
    error = FencedError(f"{cause}, and has given that one up or sent it long ago")
    error.maybe_written = True
    raise error


def _extended(runs: Runs, sequence: int, offset: int, count: int) -> Runs:
    if runs:
        first_sequence, first_offset, length = runs[-1]
        follows = sequence == (first_sequence + length) % SEQUENCE_MODULUS
        if follows and offset == first_offset + length and length < _HALF_WAY // 2:
            return (*runs[:-1], (first_sequence, first_offset, length + count))
    return (*runs[1 - MAX_UNSETTLED_BATCHES :], (sequence, offset, count))


def _not_enlisted() -> NotEnlistedError:
    return NotEnlistedError("the partition is not enlisted in the transaction")


def _too_late() -> FencedError:
    return FencedError(
        "the transaction has ended: it timed out or was aborted, or a newer producer has its "
        "transactional_id"
    )
