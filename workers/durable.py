"""Small files that are replaced as a whole, and survive both a power cut and a flipped bit.

A document is JSON, written twice. Each copy is a line that starts with its CRC-32 in hex.
"""

import logging
import os
import re
import struct
import zlib
from pathlib import Path
from typing import TypeVar

import msgspec

from tailrace._errors import StorageError

Document = TypeVar("Document")
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_FRAME = struct.Struct("<II")
_log = logging.getLogger(__name__)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Create a folder and any above it, so that they are there after a power cut."""
    if not path.parent.is_dir():
        make_folder(path.parent)
    path.mkdir(PRIVATE_FOLDER, exist_ok=True)
    sync_folder(path.parent)


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".tmp")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE_FILE)
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fdatasync(descriptor)
    draft.replace(path)
    sync_folder(path.parent)


def pack(document: object) -> bytes:
    body = msgspec.json.encode(document)
    return b"%08x %s\n" % (zlib.crc32(body), body) * 2


def unpack(content: bytes, kind: type[Document], source: object) -> Document:
    # Halves first, for a damaged line break. Then the first line, for a file that is cut short.
    half = len(content) // 2
    for copy in (content[:half], content[half:], content):
        line = re.match(rb"([0-9a-f]{8}) (.*)", copy)
        if line and zlib.crc32(line[2]) == int(line[1], 16):
            if content != (line[0] + b"\n") * 2:
                _log.warning("one of the two copies in %s is damaged; using the other", source)
            return msgspec.json.decode(line[2], type=kind)
    raise StorageError(f"both copies in {source} are damaged; restore the file from a backup")


def frame(body: bytes) -> bytes:
    """For derived data, which is written once, with its length and its CRC-32 in front."""
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def unframe(content: bytes | bytearray | memoryview) -> bytes:
    """Empty if it is damaged."""
    size, crc = _FRAME.unpack(bytes(content[: _FRAME.size]).ljust(_FRAME.size, b"\0"))
    body = bytes(content[_FRAME.size : _FRAME.size + size])
    return body if zlib.crc32(body) == crc else b""


def save(path: Path, document: object) -> None:
    replace_file(path, pack(document))


def load(path: Path, kind: type[Document]) -> Document | None:
    """Return the document, or None if there is no such file."""
    try:
        return unpack(path.read_bytes(), kind, path)
    except FileNotFoundError:
        return None
