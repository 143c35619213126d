"""OffsetCommit, TxnOffsetCommit and OffsetFetch, on the offsets that every group has."""

from kio.schema.errors import ErrorCode as Code

from broker.kafka import errors
from broker.kafka.caller import Caller
from broker.kafka.codec import Fields
from broker.kafka.errors import code_for
from broker.kafka.groups import claim_of
from tailrace import _wire as wire
from tailrace._errors import FencedError, NotAuthorizedError, TailraceError
from workers.api import kafka


def _gather(caller: Caller, request: Fields, generation: int) -> kafka.NotedCommit:
    """Give each partition its `error_code`, and return the commit of those that have none.

    It has no epochs: one from before a marker would pass for a log that was rewound.
    """
    is_member = generation >= 0 or request.get("member_id") or request.get("group_instance_id")
    claim = claim_of(request, generation) if is_member else None
    commit = kafka.NotedCommit(request.group_id, [], claim=claim)
    for topic in request.topics:
        for each in topic.partitions:
            note, each.error_code = each.committed_metadata or "", Code.none
            try:
                slot = caller.pin(topic.name, each.partition_index, "consume", "admin")
            except TailraceError as error:
                each.error_code = code_for(error, errors.TOPIC)
                continue
            if len(note) > kafka.MAX_NOTE_CHARACTERS:
                each.error_code = Code.offset_metadata_too_large
            elif each.committed_offset < 0 and request.get("transactional_id"):
                each.error_code = Code.offset_out_of_range
            elif each.committed_offset < 0:  # That is how KafkaJS resets a group.
                commit.cleared.append(wire.Part(*slot))
            else:
                commit.parts.append(wire.FetchPart(*slot, offset=each.committed_offset))
                commit.notes.append(note)
    return commit


def _response(request: Fields, code: Code) -> Fields:
    for topic in request.topics:
        for each in topic.partitions:
            each.error_code = each.error_code or code
    return Fields(topics=request.topics)


async def offset_commit(caller: Caller, request: Fields) -> Fields:
    commit = _gather(caller, request, request.generation_id_or_member_epoch)
    return _response(request, code_for(await caller.attempt(commit), errors.COMMIT))


async def txn_offset_commit(caller: Caller, request: Fields) -> Fields:
    commit = _gather(caller, request, request.get("generation_id", -1))
    alias = wire.ProducerId(request.producer_id, 0)
    verify = kafka.EnlistAlias(request.transactional_id, alias, [], request.group_id, verify=True)
    try:
        commit.producer = await caller.ask(verify, wire.ProducerId)
    except TailraceError as error:
        return _response(request, transaction_code(caller, request, error, retry=errors.COMMIT))
    failure = await caller.attempt(commit)
    if isinstance(failure, FencedError) and (ended := await caller.attempt(verify)):
        return _response(request, transaction_code(caller, request, ended, retry=errors.COMMIT))
    return _response(request, code_for(failure, errors.COMMIT))


def transaction_code(
    caller: Caller,
    request: Fields,
    error: TailraceError | None,
    retry: errors.Table = errors.TRANSACTION,
) -> Code:
    """For a call that names a transaction and a group."""
    if isinstance(error, NotAuthorizedError) and caller.lacks(request.group_id, "groups"):
        return Code.group_authorization_failed
    return code_for(error, retry if error and error.retriable else errors.TRANSACTION)


async def offset_fetch(caller: Caller, request: Fields) -> Fields:
    asked: dict[tuple[str, int], Code] = {}
    parts = []
    for topic in request.topics or ():
        for number in topic.partition_indexes:
            if (topic.name, number) in asked:
                continue
            asked[topic.name, number] = Code.none
            try:
                parts.append(wire.Part(*caller.pin(topic.name, number, "consume", "admin")))
            except NotAuthorizedError:
                asked[topic.name, number] = Code.topic_authorization_failed
            except TailraceError:  # A partition that does not exist has no offset, and no error.
                continue
    code, found = Code.none, kafka.NotedCommits([], [], [])
    try:
        lookup = kafka.GetNotedCommits(request.group_id, None if request.topics is None else parts)
        found = await caller.ask(lookup, kafka.NotedCommits)
    except TailraceError as error:
        code = code_for(error, errors.GROUP)
    committed = {
        (part.topic, part.partition): (part.offset, note)
        for part, note in zip(found.parts, found.notes, strict=True)
    }
    if request.topics is None:
        visible = (place for place in committed if not caller.lacks(place[0], "consume", "admin"))
        asked = dict.fromkeys(visible, Code.none)
    for part in found.pending if request.get("require_stable") else ():
        if (place := (part.topic, part.partition)) in asked:
            asked[place] = Code.unstable_offset_commit
    by_topic: dict[str, list[Fields]] = {}
    for place, its_code in asked.items():
        offset, note = (None if its_code else committed.get(place)) or (-1, "")
        by_topic.setdefault(place[0], []).append(
            Fields(
                partition_index=place[1],
                committed_offset=offset,
                committed_leader_epoch=-1,
                metadata=note,
                error_code=its_code or code,
            )
        )
    topics = [Fields(name=name, partitions=partitions) for name, partitions in by_topic.items()]
    return Fields(error_code=code, topics=topics)
