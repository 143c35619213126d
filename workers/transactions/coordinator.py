"""Decides the transactions whose ids hash to one partition of `__transaction_state`.

    idle -- enlist --> open -- end, time-out, operator or takeover --> committing | aborting
      ^------------------------------ every marker is durable ----------------------'

Each decision gives the client a new epoch, so no message of one transaction fits the next. Kafka's
clients cannot be told, so they get an alias, which stands for whichever transaction is open.
"""

import random
from typing import Any

import msgspec

from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._errors import (
    BrokerUnavailableError,
    FencedError,
    InvalidArgumentError,
    LimitExceededError,
    TransactionAbortedError,
    UnknownTransactionError,
)
from tailrace._limits import MAX_PARTITIONS, MAX_TRANSACTION_TIMEOUT_MS
from tailrace._values import TransactionDescription
from workers.api.kafka import ALIASED, EndAlias, EnlistAlias, InitAlias, TransactionStateError
from workers.api.link import Admit, Verdict, WriteMarkers
from workers.api.setting_kinds import HOUR_MS
from workers.api.topics import COORDINATORS, GROUPS, Catalog, coordinator_of
from workers.coordination.state_log import Appender
from workers.transactions.entries import Decision, Entry, State

MAX_IDS = 4096
"""Of one coordinator."""
ID_EXPIRATION_MS = 7 * 24 * HOUR_MS
_LAST_EPOCH = 2**15 - 2
"""Its markers take the one after it."""
_ID_BITS = 49
"""With the coordinator's number, an id then fits a JSON reader's float."""


class TransactionCoordinator:
    def __init__(self, log: Appender[Entry], number: int, dice: random.Random) -> None:
        self.states: dict[str, State] = {}
        """In the order of their last changes."""
        self.unended: dict[str, State] = {}
        self._log = log
        self._number = number
        self._dice = dice

    def apply(self, name: str, state: State | None) -> None:
        self.states.pop(name, None)
        self.unended.pop(name, None)
        if state:
            self.states[name] = state
            if state.status != "idle":
                self.unended[name] = state

    def _record(self, name: str, state: State | None) -> None:
        self._log.append([(name, state)])
        self.apply(name, state)

    def _change(self, name: str, now_ms: int, **changes: Any) -> None:
        self._record(name, msgspec.structs.replace(self.states[name], changed_ms=now_ms, **changes))

    def _new_producer(self, aliased: bool) -> wire.ProducerId:
        producer_id = self._dice.getrandbits(_ID_BITS) * COORDINATORS + self._number
        return wire.ProducerId(producer_id + ALIASED * aliased, 0)

    def _decide(self, name: str, now_ms: int, *, commit: bool, imposed: bool = True) -> None:
        state = self.states[name]
        successor = wire.ProducerId(state.producer.id, state.producer.epoch + 1)
        if successor.epoch > _LAST_EPOCH:
            successor = self._new_producer(state.alias is not None)
        decision = Decision(state.producer, commit, successor, imposed)
        status = ("committing" if commit else "aborting") if state.slots else "idle"
        self._change(name, now_ms, producer=successor, status=status, decision=decision)

    # Carrying out

    def markers(self, name: str) -> WriteMarkers | None:
        """What is to be sent, once the log is durable and until `finish`."""
        state = self.unended.get(name)
        if state is None or state.status == "open":
            return None
        assert state.decision
        parts = [wire.Part(*slot) for slot in state.slots]
        return WriteMarkers(parts, state.decision.producer, state.decision.commit)

    def finish(self, name: str, producer: wire.ProducerId, now_ms: int) -> None:
        if (markers := self.markers(name)) and markers.producer == producer:
            self._change(name, now_ms, status="idle", slots=[], groups=[])

    def tick(self, now_ms: int) -> None:
        for name, state in list(self.unended.items()):
            if state.status == "open" and now_ms - state.started_ms > state.timeout_ms:
                self._decide(name, now_ms, commit=False)
        while oldest := next((name for name in self.states if name not in self.unended), None):
            if now_ms - self.states[oldest].changed_ms <= ID_EXPIRATION_MS:
                break
            self._record(oldest, None)

    def fence_older(self, than_ms: int, now_ms: int) -> None:
        """After a restore, a producer may be in a transaction whose first records are lost."""
        for name, state in list(self.states.items()):
            if state.changed_ms < than_ms:
                successor = wire.InitProducer(name, self._dice.getrandbits(63), state.timeout_ms)
                self.init(successor, max(now_ms, than_ms))

    # Requests

    def init(self, request: wire.InitProducer, now_ms: int) -> wire.ProducerId:
        name = arguments.label("transactional_id", request.transactional_id)
        timeout_ms = arguments.timeout_ms(
            "transaction_timeout", request.timeout_ms / 1000, MAX_TRANSACTION_TIMEOUT_MS
        )
        old, aliased = self.states.get(name), isinstance(request, InitAlias)
        producer = self._new_producer(aliased)
        alias = producer.id if aliased else None
        renews = isinstance(request, InitAlias) and request.renews
        if old is None:
            if len(self.states) >= MAX_IDS:
                raise LimitExceededError(
                    f"the coordinator of {name!r} has {MAX_IDS:,} transactional ids, which is the "
                    "limit; give each pipeline one id, and keep it across restarts"
                )
            self._record(name, State(request.instance, producer, timeout_ms, now_ms, alias=alias))
        elif request.instance == old.replaced or (
            renews and request.instance not in (old.instance, old.alias)
        ):
            raise _fenced(name)
        elif request.instance != old.instance:
            abort = {"status": "aborting", "decision": Decision(old.producer, False, None)}
            self._change(
                name,
                now_ms,
                instance=request.instance,
                replaced=old.instance,
                producer=producer,
                alias=alias,
                timeout_ms=timeout_ms,
                **abort if old.status == "open" else {},
            )
        state = self.states[name]
        return state.producer if state.alias is None else wire.ProducerId(state.alias, 0)

    def _state(self, name: str) -> State:
        if name not in self.states:
            raise UnknownTransactionError(f"transactional_id {name!r} is unknown, or has expired")
        return self.states[name]

    def unalias(self, request: EnlistAlias | EndAlias) -> wire.Enlist | wire.EndTransaction:
        """The request that a client who knew the transaction's own id would have sent."""
        name = request.transactional_id
        state = self._state(name)
        if request.producer.id != state.alias:
            raise _fenced(name)
        last = state.predecessor
        # After an abort that it has not heard of, the client is still in that transaction.
        producer = last.producer if last and last.imposed else state.producer
        if isinstance(request, EnlistAlias):
            if request.verify:
                self._verify(self._current(name, producer), request)
            return wire.Enlist(name, producer, request.parts, request.group)
        if last and last.imposed:
            producer = producer if request.commit else state.producer
        elif last and state.status != "open":  # It can only be a repeat.
            if last.commit != request.commit:
                raise TransactionStateError(f"the last transaction of {name!r} ended otherwise")
            producer = last.producer
        return wire.EndTransaction(name, producer, request.commit)

    def _verify(self, state: State, request: EnlistAlias) -> None:
        wanted = {part.slot for part in request.parts}
        if request.group not in (None, *state.groups) or not wanted.issubset(state.slots):
            raise TransactionStateError(
                f"no open transaction of {request.transactional_id!r} has added that"
            )

    def _current(self, name: str, producer: wire.ProducerId) -> State:
        """Return the state, if `producer` is of the open transaction or the next one."""
        state = self._state(name)
        if producer != state.producer:
            last = state.predecessor
            if not last or last.producer != producer:
                raise _fenced(name)
            if last.commit:
                raise FencedError(f"that transaction of {name!r} has been committed")
            raise TransactionAbortedError(
                f"the transaction of {name!r} was aborted: it took longer than its "
                f"transaction_timeout ({state.timeout_ms / 1000:g} s), or an operator ended it"
            )
        if self.markers(name):
            raise BrokerUnavailableError(f"the last transaction of {name!r} is still ending")
        return state

    def enlist(self, request: wire.Enlist, catalog: Catalog, now_ms: int) -> Admit:
        """Return what is to be sent once the log is durable, before the client is answered."""
        name, parts = request.transactional_id, list(request.parts)
        state = self._current(name, request.producer)
        for part in parts:
            if catalog.pin(part).ephemeral:
                raise InvalidArgumentError(
                    f"topic {part.topic!r} is ephemeral, so it cannot be part of a transaction; "
                    "write to it with a producer that has no transactional_id"
                )
        groups = set(state.groups)
        if request.group is not None:
            groups.add(arguments.label("a group's name", request.group))
            parts.append(wire.Part(GROUPS.name, coordinator_of(request.group), GROUPS.id))
        slots = {*state.slots, *(part.slot for part in parts)}
        if len(slots) + len(groups) > MAX_PARTITIONS:
            raise LimitExceededError(f"a transaction has at most {MAX_PARTITIONS:,} partitions")
        if len(slots) + len(groups) > len(state.slots) + len(state.groups):
            started_ms = state.started_ms if state.status == "open" else now_ms
            self._change(
                name,
                now_ms,
                status="open",
                started_ms=started_ms,
                slots=sorted(slots),
                groups=sorted(groups),
            )
        elif now_ms - state.changed_ms > HOUR_MS:  # Empty transactions keep an id alive too.
            self._change(name, now_ms)
        return Admit(parts, request.producer, state.alias)

    def end(self, request: wire.EndTransaction, now_ms: int) -> wire.ProducerId:
        """Return the id for the next transaction. A repeat gets the same answer."""
        name = request.transactional_id
        decision = self.states[name].decision if name in self.states else None
        asked = request.producer, request.commit
        if decision and decision.successor and (decision.producer, decision.commit) == asked:
            return decision.successor
        self._current(name, request.producer)
        self._decide(name, now_ms, commit=request.commit, imposed=False)
        return self.states[name].producer

    def abort(self, name: str, now_ms: int) -> None:
        if name not in self.unended or self.unended[name].status == "committing":
            raise UnknownTransactionError(f"transactional_id {name!r} has no open transaction")
        if self.unended[name].status == "open":
            self._decide(name, now_ms, commit=False)

    def verdict(self, producer: wire.ProducerId, now_ms: int) -> Verdict:
        """For a partition in which it is open. Only damage to a log leaves one there unknown."""
        for name, state in self.states.items():
            if state.producer == producer and state.status == "idle":
                self._decide(name, now_ms, commit=False)
                return Verdict(False)
            if state.producer == producer:
                return Verdict(None)
            if state.decision and state.decision.producer == producer:
                return Verdict(None if self.markers(name) else state.decision.commit)
        return Verdict(False)

    def describe(self) -> list[TransactionDescription]:
        return [
            TransactionDescription(
                name,
                state.status,
                state.started_ms,
                state.timeout_ms,
                [slot[:2] for slot in state.slots if slot[0] != GROUPS.name],
                state.groups,
            )
            for name, state in self.unended.items()
            if state.status != "idle"
        ]


def _fenced(name: str) -> FencedError:
    return FencedError(f"a newer producer, or a later transaction, has transactional_id {name!r}")
