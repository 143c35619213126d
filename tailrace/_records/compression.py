"""Kafka's four codecs, in the framings that its clients use."""

import mmap
import struct
from collections.abc import Callable
from typing import Any

import cramjam

from tailrace._errors import InvalidRecordError, RecordTooLargeError
from tailrace._limits import MAX_BATCH_BYTES, format_bytes
from tailrace._records import layout
from tailrace._wire import Payload

# Java's clients wrap snappy blocks as the xerial library does. librdkafka sends one bare block.
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_XERIAL_LENGTH = struct.Struct(">I")
_MAX_XERIAL_BLOCKS = 65_536
_OUTPUT_FULL = "failed to write whole buffer"


def _lz4(records: Payload) -> Any:
    # Java's clients read only independent blocks.
    compressor = cramjam.lz4.Compressor(level=0, content_checksum=False, block_linked=False)
    compressor.compress(bytes(records))
    return compressor.finish()


def _unsnap(packed: memoryview, out: memoryview) -> int:
    blocks = [packed]
    if packed[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC:
        blocks, at = [], _XERIAL_HEADER_BYTES
        while at < len(packed):
            start = at + _XERIAL_LENGTH.size
            at = start + _XERIAL_LENGTH.unpack_from(packed, at)[0]
            if at > len(packed) or len(blocks) == _MAX_XERIAL_BLOCKS:
                raise cramjam.DecompressionError("a block is cut short, or there are too many")
            blocks.append(packed[start:at])
    size = 0
    for block in blocks:
        if cramjam.snappy.decompress_raw_len(block) > len(out) - size:
            raise cramjam.DecompressionError(_OUTPUT_FULL)
        size += cramjam.snappy.decompress_raw_into(block, out[size:])
    return size


_COMPRESS: dict[str, Callable[[Payload], Any]] = {
    "gzip": cramjam.gzip.compress,
    "snappy": cramjam.snappy.compress_raw,
    "lz4": _lz4,
    "zstd": cramjam.zstd.compress,
}
_DECOMPRESS_INTO: dict[str, Callable[[memoryview, memoryview], int]] = {
    "gzip": cramjam.gzip.decompress_into,
    "snappy": _unsnap,
    "lz4": cramjam.lz4.decompress_into,
    "zstd": cramjam.zstd.decompress_into,
}


def scratch(size: int) -> memoryview:
    """A buffer that costs memory only as far as it has been written."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def compress(batch: memoryview, codec: str) -> memoryview:
    """Return the unsealed batch with its records compressed, unless that makes it no smaller."""
    records = memoryview(_COMPRESS[codec](batch[layout.HEADER_BYTES :]))
    if layout.HEADER_BYTES + len(records) >= len(batch):
        return batch
    header = layout.read_header(batch)._replace(attributes=layout.CODECS.index(codec))
    return memoryview(bytearray().join((layout.pack_header(header), records)))


class Inflater:
    """Decompresses batches into one buffer, so that a bomb costs no more than the limit."""

    def __init__(self) -> None:
        self._out = scratch(MAX_BATCH_BYTES)

    def inflate(self, batch: memoryview, max_bytes: int = MAX_BATCH_BYTES) -> memoryview:
        """Return the batch uncompressed, with a stale CRC. It is valid until the next call."""
        header = layout.read_header(batch)
        number = header.attributes & layout.CODEC_MASK
        if number == 0:
            return batch
        if number >= len(layout.CODECS):
            raise InvalidRecordError(f"the batch has the unknown compression codec {number}")
        codec, start = layout.CODECS[number], layout.HEADER_BYTES
        try:
            size = start + _DECOMPRESS_INTO[codec](batch[start:], self._out[start:max_bytes])
        except (cramjam.DecompressionError, struct.error) as cause:
            if _OUTPUT_FULL in str(cause):
                raise RecordTooLargeError(
                    f"the {codec} batch expands to more than {format_bytes(max_bytes)}, "
                    "the most that max_message_bytes allows"
                ) from None
            raise InvalidRecordError(f"the batch is not valid {codec}: {cause}") from None
        self._out[:start] = layout.pack_header(
            header._replace(
                length=size - layout.UNCOUNTED_BYTES, attributes=header.attributes - number
            )
        )
        return self._out[:size]
