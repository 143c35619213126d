"""Decides whether a producer's payload may enter a log. Nothing is stored unchecked."""

import time

from tailrace._errors import (
    CorruptBatchError,
    InvalidRecordError,
    OverloadedError,
    RecordTooLargeError,
)
from tailrace._limits import BATCH_SLACK_BYTES, MIB, USUAL_BATCH_BYTES, format_bytes
from tailrace._records import layout, validate
from tailrace._records.builder import BatchBuilder
from tailrace._records.compression import Inflater
from tailrace._records.crc import crc32c
from tailrace._records.layout import BatchHeader
from tailrace._wire import Format
from workers.api.topics import TopicSettings

_MAX_INFLATED_BYTES = 32 * MIB
"""Of one request, so that a small one cannot hold up a round for long."""
_PROBLEMS = {
    validate.BAD_LENGTH: "a length in record {} of the batch does not match its bytes",
    validate.BAD_OFFSET: "record {} of the batch is out of order",
    validate.BAD_TIMESTAMP: "record {} of the batch has a timestamp outside the years 1970 to 9999",
    validate.BAD_HEADER_NAME: "a header name in record {} of the batch is not UTF-8",
    validate.NO_KEY: "record {} of the batch has no key, which a compacted topic needs",
    validate.BAD_COUNT: "the batch has {} records, which is none or not what its header says",
}


class Admission:
    def __init__(self, inflater: Inflater) -> None:
        self._builder = BatchBuilder()
        self._inflater = inflater
        self._inflated_bytes = 0

    def begin_request(self) -> None:
        self._inflated_bytes = 0

    def _inflate(self, batch: memoryview, max_bytes: int) -> memoryview:
        if self._inflated_bytes >= _MAX_INFLATED_BYTES:
            limit = format_bytes(_MAX_INFLATED_BYTES)
            raise OverloadedError(f"the request expands to over {limit}; send the rest again")
        self._inflated_bytes += max_bytes  # What it has cost, if it fails.
        plain = self._inflater.inflate(batch, max_bytes)
        self._inflated_bytes -= max_bytes - len(plain)
        return plain

    def admit(
        self, payload: memoryview, form: Format, topic: str, settings: TopicSettings
    ) -> tuple[memoryview, BatchHeader]:
        """Return the payload as one valid batch, with its header."""
        limit = settings.max_message_bytes
        batch_limit = max(limit, USUAL_BATCH_BYTES) + BATCH_SLACK_BYTES
        if len(payload) > batch_limit:
            raise _too_large("record or batch", len(payload), topic, limit)
        batch = payload
        if form == "records":
            batch = self._builder.build_one(payload, int(time.time() * 1000))
            if len(batch) > batch_limit:
                raise _too_large("batch", len(batch), topic, limit)
        header = _checked_header(batch)
        plain = batch
        if header.attributes & layout.CODEC_MASK:
            plain = self._inflate(batch, batch_limit)
        problem, count, max_timestamp_ms, largest = validate.check_records(plain, settings.compacts)
        if problem:
            raise InvalidRecordError(_PROBLEMS[problem].format(count))
        if largest > limit:
            raise _too_large("record", largest, topic, limit)
        if header.max_timestamp_ms != max_timestamp_ms:  # Some of Kafka's clients leave it unset.
            header = header._replace(max_timestamp_ms=max_timestamp_ms)
            batch[: layout.HEADER_BYTES] = layout.pack_header(header)
            self._builder.seal(
                batch, header.producer_id, header.producer_epoch, header.base_sequence
            )
        return batch, header


def _checked_header(batch: memoryview) -> BatchHeader:
    if len(batch) < layout.HEADER_BYTES:
        raise InvalidRecordError(f"{len(batch)} bytes are too few for a batch")
    header = layout.read_header(batch)
    if header.magic != layout.MAGIC:
        raise InvalidRecordError(f"the batch has magic {header.magic}; only 2 is supported")
    if (claimed := header.length + layout.UNCOUNTED_BYTES) != len(batch):
        raise InvalidRecordError(
            f"the batch claims {claimed} bytes, but its frame has {len(batch)}"
        )
    if crc32c(batch[layout.ATTRIBUTES_AT :]) != header.crc:
        raise CorruptBatchError("the batch does not match its CRC")
    if header.attributes & ~(layout.CODEC_MASK | layout.TRANSACTIONAL):
        raise InvalidRecordError(
            f"the batch has the attributes {header.attributes:#x}; only a codec and the mark of a "
            "transaction may be set"
        )
    identified = header.producer_id >= 0 or header.attributes & layout.TRANSACTIONAL
    if identified and min(header.producer_id, header.producer_epoch, header.base_sequence) < 0:
        raise InvalidRecordError("the batch needs a producer id, an epoch and a sequence, or none")
    return header


def _too_large(what: str, size: int, topic: str, limit: int) -> RecordTooLargeError:
    sizes = format_bytes(size), format_bytes(limit)
    if sizes[0] == sizes[1]:
        sizes = f"{size} B", f"{limit} B"
    return RecordTooLargeError(
        f"{what} of {sizes[0]} exceeds max_message_bytes ({sizes[1]}) of topic {topic!r}; "
        "raise it with 'tailrace topics alter'"
    )
