"""ListTransactions, DescribeTransactions and DescribeProducers."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from kio.schema.errors import ErrorCode as Code

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    LimitExceededError,
    NotAuthorizedError,
    TailraceError,
    UnknownTransactionError,
)
from tailrace.broker.kafka import codes, patterns
from tailrace.broker.kafka.caller import Caller, parts_of
from tailrace.broker.kafka.codec import EncodedArray, Fields, time_of
from tailrace.broker.kafka.produce import partition_of
from tailrace.workers.api import kafka
from tailrace.workers.api.topics import TRANSACTIONS, coordinator_of

_MAX_DESCRIBED_PRODUCERS = 100_000
_UNENDED = {"open": "Ongoing", "committing": "PrepareCommit", "aborting": "PrepareAbort"}
_ENDED = {None: "Empty", True: "CompleteCommit", False: "CompleteAbort"}
_STATES = {*_UNENDED.values(), *_ENDED.values(), "Dead", "PrepareEpochFence"}
_NOWHERE = kafka.TransactionalId("", wire.ProducerId(0, 0), "idle", None, 0, -1, 0, [])


def _state_of(found: kafka.TransactionalId) -> str:
    return _UNENDED.get(found.status) or _ENDED[found.committed]


async def list_transactions(caller: Caller, request: Fields) -> Fields:
    """A client asks every node, so each node lists only the ids that it coordinates."""
    states, producers = set(request.state_filters), set(request.producer_id_filters)
    least_ms, pattern = request.get("duration_filter", -1), request.get("transactional_id_pattern")
    response = Fields(error_code=Code.none, transaction_states=[])
    response.unknown_state_filters = sorted(states - _STATES)
    rows = EncodedArray(flexible=True)
    endings = {state: rows.string(state) for state in _STATES if not states or state in states}
    try:
        if pattern:
            await patterns.select(pattern, ())  # It is refused even if there is no id.
        for number in caller.own_coordinators(TRANSACTIONS):
            lookup = kafka.GetTransactionalIds(number)
            async for page in caller.pages(lookup, kafka.TransactionalId):
                if pattern:
                    matched = set(await patterns.select(pattern, (each.name for each in page)))
                    page = [each for each in page if each.name in matched]
                rows.extend(
                    [
                        rows.string(each.name) + each.producer.id.to_bytes(8) + ending
                        for each in page
                        if (ending := endings.get(_state_of(each)))
                        and (not producers or each.producer.id in producers)
                        and (least_ms < 0 or each.age_ms > least_ms)
                        and not caller.lacks(each.name, "transactions")
                    ]
                )
        response.rows = rows
    except TailraceError as error:
        response.error_code = codes.of(error, codes.LISTING)
    return response


async def _describe(caller: Caller, name: str) -> Fields:
    code, found = Code.none, _NOWHERE
    try:
        if caller.lacks(name, "transactions"):
            raise NotAuthorizedError(f"the allow-list does not give it {name!r}")
        lookup = kafka.GetTransactionalIds(coordinator_of(name), name)
        if not (known := (await caller.ask(lookup, kafka.TransactionalIds)).found):
            raise UnknownTransactionError(f"transactional_id {name!r} is unknown")
        (found,) = known
    except TailraceError as error:
        code = codes.of(error, codes.LISTING) if name else Code.invalid_request
    topics: dict[str, list[int]] = {}
    for topic, number in found.partitions:
        if caller.sees(topic):
            topics.setdefault(topic, []).append(number)
    return Fields(
        error_code=code,
        transactional_id=name,
        transaction_state="" if code else _state_of(found),
        transaction_timeout=timedelta(milliseconds=found.timeout_ms),
        transaction_start_time=time_of(found.started_ms),
        producer_id=found.producer.id,
        producer_epoch=found.producer.epoch,
        topics=[Fields(topic=topic, partitions=numbers) for topic, numbers in topics.items()],
    )


async def describe_transactions(caller: Caller, request: Fields) -> Fields:
    names = dict.fromkeys(request.transactional_ids)
    return Fields(transaction_states=[await _describe(caller, name) for name in names])


def _producer(found: kafka.KnownProducer) -> Fields:
    return Fields(
        producer_id=found.id,
        producer_epoch=found.epoch,
        last_sequence=found.last_sequence,
        last_timestamp=found.written_ms,
        coordinator_epoch=-1,
        current_txn_start_offset=found.transaction_offset,
    )


def _within_limit(parts: Iterable[kafka.PartProducers]) -> Iterator[kafka.PartProducers]:
    """Each worker bounds only its own share of the answer."""
    room = _MAX_DESCRIBED_PRODUCERS
    refusal = LimitExceededError("that is too many producers; ask for fewer partitions")
    for part in parts:
        if len(part.producers) > room:
            yield kafka.PartProducers(error=wire.Error.of(refusal))
        else:
            room -= len(part.producers)
            yield part


async def describe_producers(caller: Caller, request: Fields) -> Fields:
    asked = [(topic.name, n) for topic in request.topics for n in topic.partition_indexes]
    lookup = kafka.GetProducers([wire.Part(name, partition_of(n)) for name, n in asked])
    answers = _within_limit(parts_of(await caller.submit(lookup), kafka.PartProducers, len(asked)))
    for topic in request.topics:
        topic.partitions = [
            Fields(
                partition_index=number,
                error_code=codes.of(found.error, codes.PARTITION),
                error_message=found.error and found.error.message,
                active_producers=list(map(_producer, found.producers)),
            )
            for number, found in zip(topic.partition_indexes, answers, strict=False)
        ]
    return Fields(topics=request.topics)
