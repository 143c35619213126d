"""Joins a consumer, or jobs, to a producer's transaction. Each client has a driver of its own."""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

from tailrace._client.bases import BaseConsumer
from tailrace._client.group_consumer import GroupConsumerCore, in_group
from tailrace._client.jobs import BaseJob, Verdict
from tailrace._client.states import TransactionBlock
from tailrace._protocol import wire
from tailrace._protocol.errors import InvalidArgumentError, TailraceError
from tailrace._transport.session import Result, copy_of

TRANSACTION_PURPOSE = "take part in a transaction"


class Enlistment(TransactionBlock, ABC):
    """Begins and ends the reader's side of a transaction."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def offsets(self) -> wire.Commit | wire.Settle | None:
        """Return what the transaction has consumed, at the end of its block."""

    @abstractmethod
    def __exit__(self, kind: object, cause: object, _: object) -> None: ...

    @abstractmethod
    def finish_exit(self) -> None:
        """Do what is left of `__exit__`, if a signal handler has raised in it."""


def enlist(source: object) -> Enlistment:
    if isinstance(source, BaseConsumer | None):
        return _ConsumerEnlistment(source)
    jobs: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not all(isinstance(job, BaseJob) for job in jobs):
        raise InvalidArgumentError(
            f"a transaction takes a Consumer, a Job or a list of jobs, not {type(source)}"
        )
    return _JobEnlistment(jobs) if jobs else _ConsumerEnlistment(None)


class _ConsumerEnlistment(Enlistment):
    """Without a consumer it does nothing."""

    def __init__(self, consumer: BaseConsumer[Any, Any] | None) -> None:
        self._consumer = consumer and weakref.ref(consumer)  # Its core holds this block.

    def _call(self, step: Callable[..., Result], *arguments: object) -> Result | None:
        if not (consumer := self._consumer and self._consumer()):
            return None
        core = in_group(consumer._opened(), TRANSACTION_PURPOSE)
        return consumer._driver.call(step, core, *arguments)

    def __enter__(self) -> Self:
        self._call(GroupConsumerCore.begin_transaction, self)
        return self

    def offsets(self) -> wire.Commit | None:
        return self._call(GroupConsumerCore.transaction_offsets)

    def __exit__(self, kind: object, cause: object, _: object) -> None:
        self._call(GroupConsumerCore.end_transaction, kind is None, cause)

    def finish_exit(self) -> None:
        """The consumer's next call does that, since it finds the block over."""


class _JobEnlistment(Enlistment):
    """The commit acks the jobs. After an abort they are unsettled again."""

    def __init__(self, jobs: Iterable[BaseJob[Any, Any]]) -> None:
        self._jobs = list({id(job): job for job in jobs}.values())
        self._core = self._jobs[0]._core
        self._has_jobs = False
        if any(job._core is not self._core for job in self._jobs):
            raise InvalidArgumentError("the jobs of a transaction must come from one Queue")

    def __enter__(self) -> Self:
        for job in self._jobs:
            if isinstance(job._outcome, TailraceError):
                raise copy_of(job._outcome)
            if job.is_settled:
                raise InvalidArgumentError(f"the job at offset {job.offset} is settled already")
        self._has_jobs = True
        for job in self._jobs:
            job._verdict = Verdict.IN_TRANSACTION
        return self

    def offsets(self) -> wire.Settle:
        self._core.session.check_open()
        routes, topic = self._core.routes, self._core.options.topic
        epochs = defaultdict[int, dict[int, int]](dict)
        for job in self._jobs:
            if isinstance(job._outcome, TailraceError):
                raise copy_of(job._outcome)
            epochs[job.partition][job.offset] = job._epoch
        parts = [
            wire.SettlePart(topic, n, routes.topic_id, sorted(each), other_epochs=each)
            for n, each in epochs.items()
        ]
        return wire.Settle(parts, routes.member)

    def __exit__(self, kind: object, cause: object, _: object) -> None:
        self._core.driver.call(self._core.end_transaction, self._jobs, kind is None)
        self._has_jobs = False

    def finish_exit(self) -> None:
        if self._has_jobs:
            self._core.driver.call(self._core.end_transaction, self._jobs, False)
