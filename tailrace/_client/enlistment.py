"""Joins a consumer to a producer's transaction. Each has a driver, and a lock, of its own."""

from collections.abc import Callable
from typing import Self

from tailrace import _wire as wire
from tailrace._client.consumer import Positions
from tailrace._client.group_consumer import GroupConsumerCore, in_group
from tailrace._client.session import Result
from tailrace._errors import InvalidArgumentError


class Enlistment:
    """The part of a consumer, if there is one, in a producer's transaction."""

    def __init__(self, consumer: Positions | None) -> None:
        if not isinstance(consumer, Positions | None):
            raise InvalidArgumentError(f"a transaction takes a Consumer, not {type(consumer)}")
        self._consumer = consumer

    def _call(self, step: Callable[..., Result], *arguments: object) -> Result | None:
        if self._consumer is None:
            return None
        core = in_group(self._consumer._core, "take part in a transaction")
        return self._consumer._driver.call(step, core, *arguments)

    def __enter__(self) -> Self:
        self._call(GroupConsumerCore.begin_transaction)
        return self

    def offsets(self) -> wire.Commit | None:
        return self._call(GroupConsumerCore.transaction_offsets)

    def __exit__(self, kind: object, *_: object) -> None:
        self._call(GroupConsumerCore.end_transaction, kind is None)
