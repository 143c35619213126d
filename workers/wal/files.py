"""Files that are opened as they are needed, through bounded caches of descriptors and mappings."""

import contextlib
import errno
import os
import resource
from collections import OrderedDict

from tailrace._errors import DiskFullError, StorageError
from tailrace._wire import Payload
from workers.api.extents import Extent, Mappings
from workers.durable import PRIVATE_FILE


def storage_error(cause: OSError, doing: str) -> DiskFullError | StorageError:
    full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return (DiskFullError if full else StorageError)(f"the broker cannot {doing}: {cause}")


class OpenFiles:
    """Uses at most three quarters of the process's descriptors."""

    def __init__(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.mappings = Mappings(min(limit // 8, 256))
        self._capacity = min(limit * 5 // 8, 8192)
        self._open: OrderedDict[File, int] = OrderedDict()

    def descriptor(self, file: "File", flags: int = 0) -> int:
        descriptor = self._open.get(file)
        if descriptor is None:
            if len(self._open) >= self._capacity:
                os.close(self._open.popitem(last=False)[1])
            descriptor = self._open[file] = os.open(file.path, os.O_RDWR | flags, PRIVATE_FILE)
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
            return memoryview(os.pread(self._files.descriptor(self), length, position))
        except FileNotFoundError:
            return memoryview(b"")

    def view(self, position: int, length: int) -> memoryview:
        """Like `read`, but mapped."""
        try:
            self._inode = self._inode or os.stat(self.path).st_ino
            return self._files.mappings.view(self.path, self._inode, position, length)
        except FileNotFoundError:
            return memoryview(b"")

    def extent(self, position: int, length: int) -> Extent:
        """Name a range that `view` has returned."""
        return Extent(self.path, self._inode, position, length)

    def sync(self) -> None:
        os.fdatasync(self._files.descriptor(self))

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
