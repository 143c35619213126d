"""Decides the transactions whose ids hash to one partition of `__transaction_state`.

    idle -- enlist --> open -- end, time-out, operator or takeover --> committing | aborting
      ^------------------------------ every marker is durable ----------------------'

Each decision gives the client a new epoch, so no message of one transaction fits the next. Kafka's
clients get an alias, which stands for whichever transaction is open. One that can be told of a new
epoch gives its alias up with its first transaction.
"""

import random
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from tailrace._protocol import arguments, errors, wire
from tailrace._protocol.limits import MAX_PARTITIONS, MAX_TRANSACTION_TIMEOUT_MS
from tailrace._protocol.values import TransactionDescription
from tailrace.workers.api import kafka
from tailrace.workers.api.link import Admit, TransactionOutcome, WriteMarkers
from tailrace.workers.api.setting_kinds import HOUR_MS
from tailrace.workers.api.topics import COORDINATORS, GROUPS, Catalog, coordinator_of, holds_state
from tailrace.workers.clock import Clock, age_ms
from tailrace.workers.coordination.state_log import Appender
from tailrace.workers.transactions.entries import Decision, Entry, TransactionState

MAX_IDS = 65_536
"""How many transactional ids one coordinator keeps. Flink takes a new one for each checkpoint."""
ID_EXPIRATION_MS = 7 * 24 * HOUR_MS
SPARE_SILENCE_MS = MAX_TRANSACTION_TIMEOUT_MS
"""An id idle for this long may be dropped to make room, since Kafka's clients never close ids."""
_LAST_EPOCH = 2**15 - 2
"""The last epoch of a producer id. The markers of that transaction take one more."""
_ID_BITS = 49
"""With the coordinator's number added, a producer id still fits a JSON reader's float."""


class TransactionCoordinator:
    def __init__(self, log: Appender[Entry], number: int, rng: random.Random) -> None:
        self.states: OrderedDict[str, TransactionState] = OrderedDict()
        """By transactional id, in the order of their last changes."""
        self.unended: dict[str, TransactionState] = {}
        self._closed: OrderedDict[str, None] = OrderedDict()
        """The idle ids whose producers have closed, in the same order."""
        self._deadlines: dict[tuple[int, int], int] = {}
        """The uptime at which each open transaction times out, by producer id and epoch."""
        self._restored_ms = 0
        self._log = log
        self._number = number
        self._rng = rng

    def apply(self, name: str, state: TransactionState | None) -> None:
        self.states.pop(name, None)
        self.unended.pop(name, None)
        self._closed.pop(name, None)
        if state:
            self.states[name] = state
            if state.status != "idle":
                self.unended[name] = state
            elif state.closed:
                self._closed[name] = None

    def _longest_idle(self) -> str | None:
        return next((name for name in self.states if name not in self.unended), None)

    def _record(self, name: str, state: TransactionState | None) -> None:
        self._log.append([(name, state)])
        self.apply(name, state)

    def _change(self, name: str, now_ms: int, **changes: Any) -> None:
        self._record(name, replace(self.states[name], changed_ms=now_ms, **changes))

    def _new_producer(self, aliased: bool) -> wire.ProducerId:
        producer_id = self._rng.getrandbits(_ID_BITS) * COORDINATORS + self._number
        return wire.ProducerId(producer_id + kafka.ALIASED * aliased, 0)

    def _decide(
        self, name: str, now_ms: int, *, commit: bool, imposed: bool = True, retires: bool = False
    ) -> None:
        state = self.states[name]
        alias = None if retires else state.alias
        successor = wire.ProducerId(state.producer.id, state.producer.epoch + 1)
        if successor.epoch > _LAST_EPOCH or retires:
            successor = self._new_producer(alias is not None)
        decision = Decision(state.producer, commit, successor, imposed)
        status = ("committing" if commit else "aborting") if state.tps else "idle"
        self._change(
            name, now_ms, producer=successor, status=status, decision=decision, alias=alias
        )

    # Markers, time-outs and restores

    def markers(self, name: str) -> WriteMarkers | None:
        """Return the markers to write once the log is durable. They are due until `finish`."""
        state = self.unended.get(name)
        if state is None or state.status == "open":
            return None
        assert state.decision
        parts = [wire.Part(*tp) for tp in state.tps]
        return WriteMarkers(parts, state.decision.producer, state.decision.commit)

    def finish(self, name: str, producer: wire.ProducerId, now_ms: int) -> None:
        if (markers := self.markers(name)) and markers.producer == producer:
            self._change(name, now_ms, status="idle", tps=[], groups=[])

    def tick(self, clock: Clock) -> None:
        uptime_ms, known, self._deadlines = clock.uptime_ms(), self._deadlines, {}
        late = []
        for name, state in self.unended.items():
            if state.status == "open":
                key = state.producer.id, state.producer.epoch
                by_stamp = uptime_ms + state.timeout_ms - clock.age_ms(state.started_ms)
                self._deadlines[key] = known.get(key, by_stamp)
                if uptime_ms > self._deadlines[key]:
                    late.append(name)
        for name in late:
            self._decide(name, clock.now_ms(), commit=False)
        while oldest := self._longest_idle():
            if not clock.has_expired(self.states[oldest].changed_ms, ID_EXPIRATION_MS):
                break
            self._record(oldest, None)

    def fence_older(self, than_ms: int, now_ms: int) -> None:
        """Fence the producers from before a restore, whose transactions may have lost records."""
        self._restored_ms = than_ms
        for name, state in list(self.states.items()):
            by_stamp = state.restored_ms is None  # This is right only if no clock was wrong.
            if state.changed_ms < than_ms if by_stamp else state.restored_ms != than_ms:
                successor = wire.InitProducer(name, self._rng.getrandbits(63), state.timeout_ms)
                self.init(successor, now_ms)

    # Requests

    def init(self, request: wire.InitProducer | kafka.InitAlias, now_ms: int) -> wire.ProducerId:
        name = arguments.label("transactional_id", request.transactional_id)
        timeout_ms = arguments.timeout_ms(
            "transaction_timeout", request.timeout_ms / 1000, MAX_TRANSACTION_TIMEOUT_MS
        )
        old, aliased = self.states.get(name), isinstance(request, kafka.InitAlias)
        producer = self._new_producer(aliased)
        renews = isinstance(request, kafka.InitAlias) and request.renews
        owner: dict[str, Any] = {
            "instance": request.instance,
            "producer": producer,
            "alias": producer.id if aliased else None,
            "timeout_ms": timeout_ms,
            "restored_ms": self._restored_ms,
        }
        if old is None:
            if len(self.states) >= MAX_IDS:
                self._make_room(name, now_ms)
            self._record(name, TransactionState(changed_ms=now_ms, **owner))
        elif request.instance == old.replaced or (renews and not _is_own(old, request.instance)):
            raise _fenced(name)
        elif request.instance != old.instance:
            if old.status == "open":
                owner.update(status="aborting", decision=Decision(old.producer, False, None))
            owner.update(replaced=old.instance, closed=False, takeovers=old.takeovers + 1)
            self._change(name, now_ms, **owner)
        state = self.states[name]
        if state.alias is None:
            return state.producer
        # An alias's epoch fences nothing. Flink tells a used id from a new one by it.
        return wire.ProducerId(state.alias, min(state.takeovers, _LAST_EPOCH))

    def _make_room(self, name: str, now_ms: int) -> None:
        """Forget the oldest id that is closed, or else an id that has long been idle."""
        spare = next(iter(self._closed), None) or self._longest_idle()
        state = self.states.get(spare or "")
        if not (spare and state and (state.closed or now_ms - state.changed_ms > SPARE_SILENCE_MS)):
            raise errors.LimitExceededError(
                f"the coordinator of {name!r} has {MAX_IDS:,} transactional ids in use, which is "
                "the limit; give each pipeline one id, and keep it across restarts"
            )
        self._record(spare, None)

    def _state(self, name: str) -> TransactionState:
        if name not in self.states:
            raise errors.UnknownTransactionError(
                f"transactional_id {name!r} is unknown, or has expired"
            )
        return self.states[name]

    def _behind_alias(self, name: str, alias: wire.ProducerId) -> wire.ProducerId:
        """Return the id of the transaction that the alias's client believes it is in."""
        state = self._state(name)
        if alias.id != state.alias:
            raise _fenced(name)
        last = state.predecessor
        # After an abort that it has not heard of, the client is still in the aborted transaction.
        return last.producer if last and last.imposed else state.producer

    def enlist_alias(self, request: kafka.EnlistAlias, catalog: Catalog, now_ms: int) -> Admit:
        name, parts, group = request.transactional_id, request.parts, request.group
        producer = self._behind_alias(name, request.producer)
        if request.verify:
            state = self._current(name, producer)
            if group not in (None, *state.groups) or not {p.tp for p in parts}.issubset(state.tps):
                raise kafka.TransactionStateError(f"no open transaction of {name!r} has added that")
        return self.enlist(wire.Enlist(name, producer, parts, group), catalog, now_ms)

    def end_alias(self, request: kafka.EndAlias, now_ms: int) -> wire.ProducerId:
        name = request.transactional_id
        producer, state = self._behind_alias(name, request.producer), self.states[name]
        last = state.predecessor
        if last and last.imposed:
            producer = producer if request.commit else state.producer
        elif last and state.status != "open":  # The request can only be a repeat.
            if last.commit != request.commit:
                raise kafka.TransactionStateError(
                    f"the last transaction of {name!r} ended otherwise"
                )
            producer = last.producer
        return self.end(wire.EndTransaction(name, producer, request.commit), now_ms)

    def retire_alias(self, request: kafka.RetireAlias, now_ms: int) -> wire.ProducerId:
        state = self._state(name := request.transactional_id)
        last = state.predecessor
        if state.alias is None and last and last.producer.id == request.producer.id:  # A repeat.
            return self.end(wire.EndTransaction(name, last.producer, request.commit), now_ms)
        producer = self._behind_alias(name, request.producer)
        self._current(name, producer if request.commit else state.producer)
        self._decide(name, now_ms, commit=request.commit, imposed=False, retires=True)
        return self.states[name].producer

    def _current(self, name: str, producer: wire.ProducerId) -> TransactionState:
        """Return the state. Raise unless `producer` names the open or the next transaction."""
        state = self._state(name)
        if producer != state.producer:
            last = state.predecessor
            if not last or last.producer != producer:
                raise _fenced(name)
            if last.commit:
                raise errors.FencedError(f"that transaction of {name!r} has been committed")
            raise errors.TransactionAbortedError(
                f"the transaction of {name!r} was aborted: it took longer than its "
                f"transaction_timeout ({state.timeout_ms / 1000:g} s), or an operator ended it"
            )
        if self.markers(name):
            raise errors.BrokerUnavailableError(f"the last transaction of {name!r} is still ending")
        return state

    def enlist(self, request: wire.Enlist, catalog: Catalog, now_ms: int) -> Admit:
        """Return the `Admit` to send once the log is durable, before the client is answered."""
        name, parts = request.transactional_id, list(request.parts)
        state = self._current(name, request.producer)
        for part in parts:
            if catalog.pin(part).ephemeral:
                raise errors.InvalidArgumentError(
                    f"topic {part.topic!r} is ephemeral, so it cannot be part of a transaction; "
                    "write to it with a producer that has no transactional_id"
                )
        for part in request.jobs:
            if (log := catalog.queue_log(catalog.pin(part))) is None:
                raise errors.UnknownQueueError(f"topic {part.topic!r} has no queue")
            parts.append(wire.Part(log.name, part.partition, log.id))
        groups = set(state.groups)
        if request.group is not None:
            groups.add(arguments.label("a group's name", request.group))
            parts.append(wire.Part(GROUPS.name, coordinator_of(request.group), GROUPS.id))
        tps = {*state.tps, *(part.tp for part in parts)}
        if max(sum(tp[0] != GROUPS.name for tp in tps), len(groups)) > MAX_PARTITIONS:
            raise errors.LimitExceededError(
                f"a transaction has at most {MAX_PARTITIONS:,} partitions, and as many groups"
            )
        if len(tps) + len(groups) > len(state.tps) + len(state.groups):
            opening = {} if state.status == "open" else {"status": "open", "started_ms": now_ms}
            self._change(name, now_ms, tps=sorted(tps), groups=sorted(groups), **opening)
        elif abs(now_ms - state.changed_ms) > HOUR_MS:  # Empty transactions keep an id alive too.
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
        # A needless decision would replace the last one, which a partition may yet inquire about.
        if not (request.closing and self.states[name].status == "idle"):
            self._decide(name, now_ms, commit=request.commit, imposed=False)
        if request.closing:
            self._change(name, now_ms, closed=True)
        return self.states[name].producer

    def abort(self, name: str, now_ms: int) -> None:
        if name not in self.unended or self.unended[name].status == "committing":
            raise errors.UnknownTransactionError(
                f"transactional_id {name!r} has no open transaction"
            )
        if self.unended[name].status == "open":
            self._decide(name, now_ms, commit=False)

    def outcome(self, producer: wire.ProducerId, now_ms: int) -> TransactionOutcome:
        """Answer a partition in which the transaction is open. Only damage makes it unknown."""
        for name, state in chain(self.unended.items(), self.states.items()):  # Likeliest first.
            if state.producer == producer and state.status == "idle":
                self._decide(name, now_ms, commit=False)
                return TransactionOutcome(False)
            if state.producer == producer:
                return TransactionOutcome(None)
            if state.decision and state.decision.producer == producer:
                return TransactionOutcome(None if self.markers(name) else state.decision.commit)
        return TransactionOutcome(False)

    def describe(self) -> list[TransactionDescription]:
        return [
            TransactionDescription(
                name,
                state.status,
                state.started_ms,
                state.timeout_ms,
                [tp[:2] for tp in state.tps if not holds_state(tp[0])],
                state.groups,
                age_ms(state.started_ms),
            )
            for name, state in self.unended.items()
            if state.status != "idle"
        ]

    def names(self) -> list[str]:
        return list(dict.keys(self.states))  # An OrderedDict's own iterator looks each key up.

    def describe_ids(
        self, names: Sequence[str], *, with_partitions: bool = False
    ) -> list[kafka.TransactionalId]:
        found = []
        for name in names:
            if (state := self.states.get(name)) is None:
                continue
            last, is_idle = state.predecessor, state.status == "idle"
            ending = state.decision if state.status in ("committing", "aborting") else None
            tps = state.tps if with_partitions else ()
            started_ms = -1 if is_idle and not last else state.started_ms
            found.append(
                kafka.TransactionalId(
                    name,
                    (ending or state).producer,
                    state.status,
                    last.commit if last else None,
                    state.timeout_ms,
                    started_ms,
                    0 if is_idle else age_ms(started_ms),
                    [tp[:2] for tp in tps if not holds_state(tp[0])],
                )
            )
        return found


def _is_own(state: TransactionState, known_id: int) -> bool:
    """Whether the present instance may know itself by that id."""
    last = state.predecessor
    ids = state.instance, state.alias, state.producer.id, last.producer.id if last else None
    return known_id in ids


def _fenced(name: str) -> errors.FencedError:
    return errors.FencedError(
        f"a newer producer, or a later transaction, has transactional_id {name!r}"
    )
