"""Linux's system calls that `os` lacks, always or in some builds of Python.

A Python that was built against an old C library, as conda-forge's is, leaves out the newer calls
even where the system has them. Tools import this module on any system, so nothing is looked up
before its first use.
"""

import ctypes
import functools
import os

_MFD_CLOEXEC = 1
_RWF_NOWAIT = 8
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _IoVector(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("length", ctypes.c_size_t))


_UNREAD_BYTE = ctypes.c_char()
_ONE_BYTE = ctypes.byref(_IoVector(ctypes.addressof(_UNREAD_BYTE), 1))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory. A child inherits it only if it is passed."""
    return _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC))


def probe_page_cache(descriptor: int, position: int) -> None:
    """Raise BlockingIOError if a read of the byte at `position` would wait for the disk."""
    _checked(_libc().preadv2(descriptor, _ONE_BYTE, 1, ctypes.c_int64(position), _RWF_NOWAIT))


def syncfs(descriptor: int) -> None:
    """Sync the whole file system that holds this file."""
    _checked(_libc().syncfs(descriptor))


def keep_freed_memory(block_bytes: int, total_bytes: int) -> None:
    """Have glibc's `free` keep blocks up to that size, and up to that total, for later use."""
    if mallopt := getattr(_libc(), "mallopt", None):  # musl has none.
        mallopt(_M_MMAP_THRESHOLD, block_bytes)
        mallopt(_M_TRIM_THRESHOLD, total_bytes)


def set_parent_death_signal(number: int) -> None:
    """Have the kernel send this process that signal when its parent ends."""
    _checked(_libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)))
