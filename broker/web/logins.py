"""Turns a name and a password into clients that have exactly that entry's rights."""

import asyncio
import base64
import contextlib
import hashlib
import os
import time
from collections import Counter

import zmq

from tailrace import aio
from tailrace._protocol.errors import AuthenticationError, TailraceError
from tailrace._protocol.keys import KeyPair
from tailrace._tools import KeyFiles, Target
from tailrace.broker.front.passwords import look_up, refusal
from tailrace.broker.web import limits
from tailrace.broker.web.activity import ActivityWatch
from tailrace.broker.web.failures import RefusalError
from tailrace.broker.web.reading import Access
from tailrace.broker.web.tails import Feeds
from tailrace.broker.web.taking import JobSource
from tailrace.ringbuf import libc
from tailrace.workers.api.keyring import Keyring
from tailrace.workers.api.setting_kinds import local_url
from tailrace.workers.api.settings import BrokerSettings

_MAX_KNOWN = 4096


class Account:
    """The clients of one entry of the allow-list, or of everybody if the broker has none."""

    def __init__(
        self, settings: BrokerSettings, name: str, keys: tuple[KeyPair, KeyPair] | None
    ) -> None:
        self.name = name
        self._files = [_key_file(each) for each in keys or ()]
        paths = [f"/proc/self/fd/{each}" for each in self._files]
        files = KeyFiles(key_file=paths[0], broker_key_file=paths[1]) if keys else KeyFiles()
        target = Target(local_url(settings.listen), files)
        self.access = Access(target)
        self.admin = self.access.admin
        self.producer = aio.Producer(target.url, delivery_timeout=limits.BROKER_SECONDS, **files)
        self.feeds, self.jobs = Feeds(self.access), JobSource(self.access)
        self.activity = ActivityWatch(self.admin)

    def end_waits(self, error: TailraceError | None) -> None:
        self.feeds.close(error)
        self.jobs.close()

    async def close(self) -> None:
        self.access.close()
        with contextlib.suppress(TailraceError):  # Each sender has been told of its own failure.
            await self.producer.close()
        for descriptor in self._files:
            os.close(descriptor)


def _key_file(pair: KeyPair) -> int:
    """Return the descriptor of a certificate that exists only in memory."""
    lines = {b"public-key": pair.public, b"secret-key": pair.secret}
    descriptor = libc.memfd_create("key")
    os.write(descriptor, b"".join(b'%s = "%s"\n' % line for line in lines.items() if line[1]))
    return descriptor


class Logins:
    def __init__(self, settings: BrokerSettings, keyring: Keyring | None) -> None:
        self._settings, self._keyring = settings, keyring
        self._logins: dict[str, Account] = {} if keyring else {"": Account(settings, "", None)}
        """By login key."""
        self._known: dict[bytes, str] = {}
        """The login key for the digest of each `Authorization` header that has been accepted."""
        self._failures: Counter[str] = Counter()
        """By the client's host, in the minute that began at `_counted_since`."""
        self._counted_since = 0.0
        self._turn = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    def adopt(self, keyring: Keyring) -> None:
        """Take a new allow-list. The clients of a password that has left it are closed."""
        self._keyring, self._known = keyring, {}
        for key in self._logins.keys() - keyring.rights().keys():
            (login := self._logins.pop(key)).end_waits(refusal())
            self._closing.add(task := asyncio.create_task(login.close()))
            task.add_done_callback(self._closing.discard)

    async def of(self, authorization: bytes, host: str) -> Account:
        """Return the login that an `Authorization` header proves."""
        if self._keyring is None:
            return self._logins[""]
        if not authorization:
            raise AuthenticationError("give a name and a password of the broker's allow-list")
        if (digest := hashlib.sha256(authorization).digest()) not in self._known:
            async with self._turn:  # So that no client has more tries at once than in a row.
                if digest not in self._known:
                    await self._check(authorization, digest, host)
        return self._logins[self._known[digest]]

    async def _check(self, authorization: bytes, digest: bytes, host: str) -> None:
        if (now := time.monotonic()) - self._counted_since > 60:
            self._failures, self._counted_since = Counter(), now
        if self._failures[host] >= limits.FAILED_LOGINS_PER_MINUTE:
            raise RefusalError(
                "too_many_logins", "too many logins from this address have failed; wait a minute"
            )
        self._failures[host] += 1
        scheme, _, encoded = authorization.partition(b" ")
        try:
            name, _, password = base64.b64decode(encoded, validate=True).partition(b":")
        except ValueError:
            raise refusal() from None
        keyring = self._keyring
        assert keyring
        verifier, key = look_up(keyring, name, None)
        matches = await asyncio.to_thread(verifier.matches, password)
        if not (key and matches and scheme.lower() == b"basic" and keyring is self._keyring):
            raise refusal()
        self._failures[host] -= 1
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        self._known[digest] = key
        if key not in self._logins:
            broker = KeyPair(zmq.curve_public(keyring.secret_key), None)
            self._logins[key] = Account(
                self._settings, name.decode(), (keyring.stand_in(key), broker)
            )

    def end_waits(self) -> None:
        """End the tails and the waits for jobs, since the server is stopping."""
        for login in self._logins.values():
            login.end_waits(None)

    async def close(self) -> None:
        await asyncio.gather(*(login.close() for login in self._logins.values()))
