"""What the holder of a key may do. Every request of every front is checked here."""

import fnmatch
import hashlib
import re
from collections.abc import Iterable
from typing import Literal, assert_never

from msgspec import Struct

from tailrace import _wire as wire
from tailrace._errors import NotAuthorizedError
from workers.api import kafka

Right = Literal["produce", "consume", "admin", "groups", "transactions"]
_NOUNS: dict[Right, str] = {"groups": "group", "transactions": "transactional id"}
_ANY_ON_TOPIC: tuple[Right, ...] = ("consume", "produce", "admin")


class Grant(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of the allow-list. Each right lists patterns of names."""

    public_key: str | None = None
    produce: tuple[str, ...] = ()
    consume: tuple[str, ...] = ()
    admin: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    transactions: tuple[str, ...] = ()
    monitor: bool = False
    scram: tuple[str, ...] = ()
    """The verifiers of a password, with which Kafka's clients log in under the entry's name."""

    def login_key(self, name: str) -> str:
        """It is no public key, and it changes with the password."""
        return f"{name!r} (password {hashlib.sha256(''.join(self.scram).encode()).hexdigest()[:8]})"


def _matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


class Rights:
    def __init__(self, name: str, grant: Grant) -> None:
        self.grant = grant
        self._name = name
        rights = (*_ANY_ON_TOPIC, *_NOUNS)
        self._matchers = {right: _matcher(getattr(grant, right)) for right in rights}

    def has(self, name: str, *rights: Right) -> bool:
        return any(self._matchers[right].match(name) for right in rights)

    def _need(self, name: str, *rights: Right) -> None:
        if not self.has(name, *rights):
            raise NotAuthorizedError(
                f"key {self._name!r} may not do that with {_NOUNS.get(rights[0], 'topic')} "
                f"{name!r}: the allow-list does not give it {' or '.join(map(repr, rights))} there"
            )

    def sees(self, topic: str) -> bool:
        return self.has(topic, *_ANY_ON_TOPIC)

    def may_create_by_use(self, topic: str) -> bool:
        return self.has(topic, "produce", "admin")

    def hide_others(self, listing: wire.Groups | wire.Transactions) -> None:
        if isinstance(listing, wire.Groups):
            listing.found = [name for name in listing.found if self.has(name, "groups")]
        else:
            listing.found = [
                each for each in listing.found if self.has(each.transactional_id, "transactions")
            ]

    def check_part(self, request: wire.PartsRequest, topic: str) -> None:
        """These are refused one by one, since one request may serve several topics."""
        if isinstance(request, wire.Produce):
            self._need(topic, "produce")
        elif isinstance(request, wire.Fetch):
            self._need(topic, "consume")
        elif isinstance(request, wire.GetOffsets):
            self._need(topic, *_ANY_ON_TOPIC)
        elif isinstance(request, wire.DeleteRecords | wire.Compact):
            self._need(topic, "admin")
        else:
            assert_never(request)

    def check(self, request: wire.Request | kafka.Request) -> None:
        """Of all but what `check_part` refuses, and what a listing leaves out."""
        if isinstance(request, wire.PartsRequest | wire.ListRequest | wire.Ping):
            return
        if isinstance(request, wire.GetMetadata):
            for topic in request.topics or ():
                self._need(topic, *_ANY_ON_TOPIC)
        elif isinstance(request, wire.CatalogRequest):
            self._need(request.topic, "admin")
        elif isinstance(request, kafka.GroupRequest):
            self._check_group(request)
        elif isinstance(request, wire.TransactionRequest):
            self._check_transaction(request)
        elif isinstance(request, wire.ChangeNode):
            if "*" not in self.grant.admin:
                raise NotAuthorizedError(
                    f"key {self._name!r} may not change the cluster: that takes 'admin' on '*'"
                )
        elif isinstance(request, wire.GetInfo | wire.GetReports | wire.GetCluster):
            if not self.grant.monitor:
                raise NotAuthorizedError(
                    f"key {self._name!r} may not look at the broker: the allow-list does not give "
                    "it 'monitor'"
                )
        else:
            assert_never(request)

    def _check_group(self, request: kafka.GroupRequest) -> None:
        self._need(request.group, "groups")
        if isinstance(request, wire.Heartbeat):
            for topic in request.topics:
                self._need(topic, "consume")
        elif isinstance(request, wire.Commit | wire.GetCommits):
            for topic in {part.topic for part in request.parts or ()}:
                self._need(topic, "consume", "admin")

    def _check_transaction(self, request: wire.TransactionRequest) -> None:
        self._need(request.transactional_id, "transactions")
        if isinstance(request, wire.Enlist):
            for topic in {part.topic for part in request.parts}:
                self._need(topic, "produce")
            if request.group is not None:
                self._need(request.group, "groups")
