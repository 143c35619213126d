"""Records as lines of JSON. Bytes are a string if they are UTF-8, and else `{"base64": ...}`."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from tailrace import Record
from tailrace._protocol.limits import MAX_TIMESTAMP_MS


class Binary(Struct, forbid_unknown_fields=True):
    """Bytes that are not UTF-8."""

    base64: bytes


Blob = str | Binary | None


class RecordLine(Struct, kw_only=True, forbid_unknown_fields=True):
    """A record as JSON. `produce` ignores the first three fields, which `consume` prints."""

    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    timestamp_ms: Annotated[int, Meta(ge=-1, le=MAX_TIMESTAMP_MS)] | None = None
    key: Blob = None
    value: Blob
    headers: list[tuple[str, Blob]] | None = None
    aborted: bool | UnsetType = UNSET
    """Only `log dump` sets this and `undecided`. `produce` leaves an aborted record out."""
    undecided: bool | UnsetType = UNSET


UNDECIDED = (
    "is marked as undecided, so its transaction may have been aborted. Remove the mark to send "
    "the record, or else remove its line"
)
decode_line = msgspec.json.Decoder(RecordLine).decode


def from_blob(blob: Blob) -> bytes | None:
    if isinstance(blob, Binary):
        return blob.base64
    return None if blob is None else blob.encode()


def to_blob(data: bytes | None) -> Blob:
    if data is None:
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Binary(data)


def encode_lines(records: Iterable[Record], **marks: bool) -> bytes:
    return msgspec.json.Encoder().encode_lines(
        RecordLine(
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            timestamp_ms=record.timestamp_ms,
            key=to_blob(record.key),
            value=to_blob(record.value),
            headers=[(name, to_blob(value)) for name, value in record.headers],
            **marks,
        )
        for record in records
    )
