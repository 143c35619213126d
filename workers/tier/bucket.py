"""One prefix in an object store, through obstore. Every failure to get an answer is retriable."""

import asyncio
import contextlib
import functools
import ipaddress
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions, store

from tailrace._errors import BrokerUnavailableError, InvalidSettingError
from tailrace._limits import MIB
from tailrace._wire import Payload
from workers import durable

PART_BYTES = 8 * MIB
_PARTS_AT_ONCE = 4
_REQUEST_SECONDS, _CONNECT_SECONDS = 60, 5
_RETRIES = 2
"""Few, so that trouble shows soon. Callers try again."""


class BucketError(BrokerUnavailableError):
    """The bucket is down, slow, or refuses us."""


def _is_protected(endpoint: str | None) -> bool:
    """Whether no bit can flip unnoticed on the way there."""
    parts = urlsplit(endpoint or "https:")
    with contextlib.suppress(ValueError):
        return parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_loopback
    return False


@functools.cache
def start_threads(cpus: tuple[int, ...]) -> None:
    """obstore starts its threads on first use. They would inherit the pin of a worker's loop."""
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        obstore.delete_async(store.MemoryStore(), [])  # type: ignore[unused-coroutine]
    finally:
        os.sched_setaffinity(0, pinned)


class Bucket:
    """`url` is s3://, gs://, az:// or file://. Credentials come from each cloud's variables."""

    def __init__(self, url: str, endpoint: str | None = None) -> None:
        self.url = url
        self.puts = self.gets = 0
        """Of objects and of ranges, whether or not they succeeded."""
        parts = urlsplit(url)
        self._folder = Path(unquote(parts.path)) if parts.scheme == "file" else None
        self._opened: store.ObjectStore | None = None
        if self._folder:
            return
        config: dict[str, Any] = {}
        if endpoint:
            config["base_url" if parts.scheme == "gs" else "endpoint"] = endpoint
        if parts.scheme == "s3":  # Hashing each byte for its signature would cost the most of all.
            config["unsigned_payload"] = _is_protected(
                endpoint or os.environ.get("AWS_ENDPOINT_URL")
            )
        client: Any = {
            "timeout": timedelta(seconds=_REQUEST_SECONDS),
            "connect_timeout": timedelta(seconds=_CONNECT_SECONDS),
            **({"allow_http": True} if endpoint and endpoint.startswith("http:") else {}),
        }
        try:
            self._opened = store.from_url(
                url, client_options=client, retry_config={"max_retries": _RETRIES}, **config
            )
        except (exceptions.BaseError, ValueError) as cause:
            raise InvalidSettingError(f"cannot use {url}: {_brief(cause)}") from None

    @property
    def _store(self) -> store.ObjectStore:
        if self._opened is None:
            assert self._folder
            if not self._folder.is_dir():
                durable.make_folder(self._folder)
            self._opened = store.LocalStore(self._folder)
        return self._opened

    @contextlib.contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as cause:
            raise BucketError(f"cannot {verb} {self.url}: {_brief(cause)}") from None

    async def read(self, key: str, start: int = 0, length: int | None = None) -> memoryview | None:
        """As much of that range as the object has, or None if it, or the bucket, is missing."""
        self.gets += 1
        if self._folder and not self._folder.is_dir():
            return None
        with self._asking("read from"), contextlib.suppress(FileNotFoundError):
            if length is None:
                return memoryview(await (await obstore.get_async(self._store, key)).bytes_async())
            try:
                found = await obstore.get_range_async(self._store, key, start=start, length=length)
            except exceptions.GenericError:  # Which is also what a start past the end gives.
                if (await obstore.head_async(self._store, key))["size"] > start:
                    raise
                return memoryview(b"")
            return memoryview(found)
        return None

    async def create(self, key: str, content: Payload) -> bool:
        """Write an object unless there is one of that name. Return whether that was so."""
        self.puts += 1
        with self._asking("write to"):
            try:
                await obstore.put_async(self._store, key, content, mode="create")
                created = True
            except exceptions.AlreadyExistsError:
                created = False
            await self._sync(key)
        return created

    async def upload(self, key: str, pieces: AsyncIterator[Payload]) -> None:
        """Write or replace an object, in bounded memory. With no bytes, write nothing."""
        head: list[Payload] = []
        size = 0
        while size < PART_BYTES and (piece := await anext(pieces, None)) is not None:
            head.append(piece)
            size += len(piece)
        if not size:
            return

        async def every_piece() -> AsyncIterator[Payload]:
            while head:
                yield head.pop(0)
            async for piece in pieces:
                yield piece

        self.puts += 1
        with self._asking("write to"):
            whole = size < PART_BYTES
            await obstore.put_async(
                self._store,
                key,
                b"".join(head) if whole else every_piece(),
                use_multipart=not whole,
                chunk_size=PART_BYTES,
                max_concurrency=_PARTS_AT_ONCE,
            )
            await self._sync(key)

    async def _sync(self, key: str) -> None:
        """obstore leaves a local file in the page cache, where a power cut would take it."""

        def sync(folder: Path) -> None:
            with (folder / key).open("rb") as file:
                os.fchmod(file.fileno(), durable.PRIVATE_FILE)
                os.fsync(file.fileno())
            for parent in Path(key).parents:
                durable.sync_folder(folder / parent)

        if self._folder:
            await asyncio.to_thread(sync, self._folder)

    async def sizes(self, folder: str) -> dict[str, int]:
        """Of each object below that folder, by its whole key."""
        if self._folder and not self._folder.is_dir():
            return {}
        with self._asking("list"):
            listed = await obstore.list(self._store, folder).collect_async()
        return {each["path"]: each["size"] for each in listed}

    async def delete(self, keys: Sequence[str]) -> None:
        """One that is gone already is no failure."""
        with self._asking("delete from"):
            try:
                if keys:
                    await obstore.delete_async(self._store, keys)
            except FileNotFoundError:  # That has ended the request, with some keys left.
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        await obstore.delete_async(self._store, key)


def _brief(cause: Exception) -> str:
    """Without the dump of Rust's structures that follows."""
    return " ".join(str(cause).partition("Debug source:")[0].split())[:500]
