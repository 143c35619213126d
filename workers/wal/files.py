"""Files that are opened as they are needed, through bounded caches of descriptors and mappings."""

import contextlib
import errno
import os
import resource
from collections import OrderedDict

from tailrace._errors import DiskFullError, StorageError
from tailrace._limits import KIB
from tailrace._wire import Payload
from workers.api.extents import Extent, Mappings
from workers.durable import PRIVATE_FILE

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_SAMPLED_BYTES = 128 * KIB
_PROBE = [bytearray(1)]
_SINK = bytearray(256 * KIB)
"""Threads read into it at the same time. Nothing looks at it."""


def storage_error(cause: OSError, doing: str) -> DiskFullError | StorageError:
    full = cause.errno in NO_SPACE
    return (DiskFullError if full else StorageError)(f"the broker cannot {doing}: {cause}")


class ColdError(Exception):
    """A range is not in the page cache. The arguments are those for `load_range`."""


def load_range(path: str, position: int, length: int) -> None:
    """Bring a range into the page cache. This blocks, and raises where a mapping would SIGBUS."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        for at in range(position, position + length, len(_SINK)):
            os.preadv(file.fileno(), [_SINK], at)


class OpenFiles:
    """Uses at most three quarters of the process's descriptors."""

    def __init__(self, *, writable: bool = True) -> None:
        self._mode = os.O_RDWR if writable else os.O_RDONLY
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.mappings = Mappings(min(limit // 8, 256))
        self._capacity = min(limit * 5 // 8, 8192)
        self._open: OrderedDict[File, int] = OrderedDict()
        self.refuse_cold = False
        """While set, a read that would wait for the disk raises ColdError."""

    def descriptor(self, file: "File", flags: int = 0) -> int:
        descriptor = self._open.get(file)
        if descriptor is None:
            if len(self._open) >= self._capacity:
                os.close(self._open.popitem(last=False)[1])
            descriptor = self._open[file] = os.open(file.path, self._mode | flags, PRIVATE_FILE)
        self._open.move_to_end(file)
        return descriptor

    def close(self, file: "File") -> None:
        if file in self._open:
            os.close(self._open.pop(file))


class File:
    __slots__ = ("_files", "_inode", "path")

    def __init__(self, files: OpenFiles, path: str) -> None:
        self._files = files
        self.path = path
        self._inode = 0

    def descriptor(self) -> int:
        """Valid until another file is used."""
        return self._files.descriptor(self)

    def create(self) -> None:
        self._files.descriptor(self, os.O_CREAT)

    def size(self) -> int:
        """0 if the file is missing."""
        try:
            return os.stat(self.path).st_size
        except FileNotFoundError:
            return 0

    def write(self, position: int, data: Payload) -> None:
        descriptor = self._files.descriptor(self)
        written = os.pwrite(descriptor, data, position)
        while written < len(data):
            written += os.pwrite(descriptor, memoryview(data)[written:], position + written)

    def read(self, position: int, length: int) -> memoryview:
        """Copy out that range, or as much as the file has of it."""
        try:
            self._check_cached(position, length)
            return memoryview(os.pread(self._files.descriptor(self), length, position))
        except FileNotFoundError:
            return memoryview(b"")

    def view(self, position: int, length: int) -> memoryview:
        """Like `read`, but mapped."""
        try:
            self._check_cached(position, length)
            self._inode = self._inode or os.stat(self.path).st_ino
            return self._files.mappings.view(self.path, self._inode, position, length)
        except FileNotFoundError:
            return memoryview(b"")

    def _check_cached(self, position: int, length: int) -> None:
        """Samples stand for the range, since the kernel loads and evicts files in long runs."""
        if not self._files.refuse_cold or length <= 0:
            return
        last = position + length - 1
        try:
            for at in (
                (position, last)
                if length < _SAMPLED_BYTES
                else (position, last - length // 2, last)
            ):
                os.preadv(self._files.descriptor(self), _PROBE, at, os.RWF_NOWAIT)
        except BlockingIOError:
            raise ColdError(self.path, position, length) from None
        except OSError as cause:
            if cause.errno != errno.EOPNOTSUPP:  # As on tmpfs, where nothing is cold.
                raise

    def extent(self, position: int, length: int) -> Extent:
        """Name a range that `view` has returned."""
        return Extent(self.path, self._inode, position, length)

    def sync(self) -> None:
        os.fdatasync(self._files.descriptor(self))

    def drop_cache(self) -> None:
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._files.descriptor(self), 0, 0, os.POSIX_FADV_DONTNEED)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._files.descriptor(self), size)

    def close(self) -> None:
        self._files.close(self)
        if self._inode:
            self._files.mappings.forget(self.path)
            self._inode = 0

    def remove(self) -> None:
        self.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
