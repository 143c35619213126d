"""etcd, through its JSON gateway. The calls block, so they run in threads of their own."""

import asyncio
import base64
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from tailrace._limits import MIB
from workers.api.settings import BrokerSettings
from workers.cluster.ports import EtcdError, Outcome, Stored, Transaction

_THREADS = 4
_REQUEST_SECONDS, _LEASE_SECONDS = 3.0, 1.0
_WATCH_SECONDS = 5.0
"""A watch that is silent this long is made again, since a dead connection is silent too."""
_RETRY_SECONDS = 0.2
_NEED_LEADER = {"Grpc-Metadata-hasleader": "true"}
"""Else a member that is cut off from the others would keep a watch open, with no news."""
_FAILURES = (Etcd3Exception, OSError, ValueError, KeyError)


class News(NamedTuple):
    revision: int
    changes: list[tuple[str, Stored | None]]
    whole: bool
    """Those are all the keys that there are."""


def _text(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def _range(key: str) -> dict[str, str]:
    below = {"range_end": _text(key[:-1] + chr(ord("/") + 1))} if key.endswith("/") else {}
    return {"key": _text(key), **below}


def _pair(found: dict[str, str]) -> tuple[str, Stored]:
    value = base64.b64decode(found.get("value", ""))
    return base64.b64decode(found["key"]).decode(), Stored(value, int(found["mod_revision"]))


class Etcd:
    """It stays with one of the URLs until that fails."""

    def __init__(self, settings: BrokerSettings, cpus: list[int] | None = None) -> None:
        assert settings.cluster_etcd
        self.in_touch = True
        self._settings = settings
        self._urls = settings.cluster_etcd.split(",")
        self._current = 0
        self._cpus = cpus or list(os.sched_getaffinity(0))
        self._local = threading.local()
        self._threads = self._pool(_THREADS)
        self._lease_thread = self._pool(1)

    def _pool(self, threads: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(threads, "etcd", os.sched_setaffinity, (0, self._cpus))

    @contextlib.contextmanager
    def _client(self, seconds: float) -> Iterator[Etcd3Client]:
        number, settings = self._current, self._settings
        url = urlsplit(self._urls[number])
        if not hasattr(self._local, "session"):
            self._local.session = session = requests.Session()
            session.trust_env = False  # A proxy for the internet is no way to etcd.
            session.verify = settings.cluster_etcd_ca_file or True
            if settings.cluster_etcd_cert_file and settings.cluster_etcd_key_file:
                session.cert = settings.cluster_etcd_cert_file, settings.cluster_etcd_key_file
        try:
            yield Etcd3Client(
                url.hostname or "",
                url.port or 2379,
                url.scheme,
                timeout=seconds,
                api_path="/v3/",
                session=self._local.session,
            )
        except _FAILURES as cause:
            self._current = (number + 1) % len(self._urls)
            detail = " ".join(str(getattr(cause, "detail_text", None) or cause).split())
            self.in_touch = False
            raise EtcdError(f"etcd at {url.geturl()}: {detail[:400]}") from None

    def _post(self, path: str, body: object, seconds: float = _REQUEST_SECONDS) -> Any:
        with self._client(seconds) as client:
            reply = client.post(client.get_url(path), json=body)
            self.in_touch = True
            return reply

    def transact_now(self, transaction: Transaction) -> Outcome:
        lease = {"lease": transaction.lease} if transaction.lease else {}
        reads = [{"request_range": _range(key)} for key in transaction.reads]
        body = {
            "compare": [
                *(
                    {"key": _text(key), "target": "MOD", "result": "EQUAL", "mod_revision": at}
                    for key, at in transaction.expects
                ),
                *(
                    {"key": _text(key), "target": "MOD", "result": "GREATER", "mod_revision": 0}
                    for key in transaction.needs
                ),
            ],
            "success": [
                *({"request_delete_range": _range(key)} for key in transaction.deletes),
                *(
                    {"request_put": {"key": _text(key), "value": _text(value), **lease}}
                    for key, value in transaction.puts
                ),
                *reads,
            ],
            "failure": reads,
        }
        reply = self._post("kv/txn", body)
        ranges = (each.get("response_range", {}) for each in reply.get("responses", ()))
        found = dict(_pair(pair) for each in ranges for pair in each.get("kvs", ()))
        return Outcome(reply.get("succeeded", False), int(reply["header"]["revision"]), found)

    async def transact(self, transaction: Transaction) -> Outcome:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self.transact_now, transaction)

    # Leases

    def grant_now(self, seconds: int) -> int:
        return int(self._post("lease/grant", {"TTL": seconds}, _LEASE_SECONDS)["ID"])

    async def _on_lease(self, step: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(
            self._lease_thread, step, *arguments
        )

    async def grant(self, seconds: int) -> int:
        return int(await self._on_lease(self.grant_now, seconds))

    async def refresh(self, lease: int) -> bool:
        """Return False if it has expired."""
        reply = await self._on_lease(self._post, "lease/keepalive", {"ID": lease}, _LEASE_SECONDS)
        if "result" not in reply:
            raise EtcdError(f"etcd does not refresh the lease: {reply}")
        return int(reply["result"].get("TTL", -1)) > 0

    async def revoke(self, lease: int) -> None:
        await self._on_lease(self._post, "lease/revoke", {"ID": lease}, _LEASE_SECONDS)

    # Watching

    def follow(self, folder: str, on_news: Callable[[News], None]) -> None:
        """Have the running loop told of all below that key, and then of each change, for ever."""
        loop = asyncio.get_running_loop()

        def run() -> None:
            os.sched_setaffinity(0, self._cpus)
            revision = 0
            while not loop.is_closed():
                try:
                    for news in self._news(folder, revision):
                        revision = news.revision
                        loop.call_soon_threadsafe(on_news, news)
                except _CompactedError:
                    revision = 0
                except EtcdError:
                    time.sleep(_RETRY_SECONDS)
                except RuntimeError:  # The loop has closed.
                    return

        threading.Thread(target=run, name="etcd-watch", daemon=True).start()

    def _news(self, folder: str, revision: int) -> Iterator[News]:
        if not revision:
            _, revision, found = self.transact_now(Transaction(reads=[folder]))
            yield News(revision, list(found.items()), True)
        body = {"create_request": _range(folder) | {"start_revision": str(revision + 1)}}
        with (
            self._client(_WATCH_SECONDS) as client,
            client.session.post(
                client.get_url("watch"),
                json=body,
                headers=_NEED_LEADER,
                stream=True,
                timeout=(_REQUEST_SECONDS, _WATCH_SECONDS),
            ) as response,
        ):
            response.raise_for_status()
            lines = filter(None, response.iter_lines(MIB))
            yield from _events(next(lines, b""))
            self.in_touch = True
            with contextlib.suppress(requests.RequestException):  # The next try tells why.
                for line in lines:
                    yield from _events(line)


class _CompactedError(Exception):
    """etcd has forgotten the changes since that revision."""


def _events(line: bytes) -> Iterator[News]:
    result = msgspec.json.decode(line)["result"]
    if result.get("canceled") or result.get("compact_revision"):
        raise _CompactedError
    changes: list[tuple[str, Stored | None]] = []
    for event in result.get("events", ()):
        key, stored = _pair(event["kv"])
        changes.append((key, None if event.get("type") == "DELETE" else stored))
    if changes:
        yield News(stored.revision, changes, False)
