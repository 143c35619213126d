"""CreateTopics, CreatePartitions and DeleteTopics."""

from kio.schema.errors import ErrorCode as Code

from broker.kafka import errors
from broker.kafka.caller import Caller
from broker.kafka.codec import Fields
from broker.kafka.configs import settings_from
from broker.kafka.errors import code_for, message_of
from tailrace import _wire as wire
from tailrace._client.arguments import topic_name
from tailrace._errors import InvalidTopicError, TailraceError
from workers.api.kafka import TryAlter, TryCreate

_DEFAULT = -1
_PLACED_HERE = "Tailrace places replicas itself; leave the assignments out"


def _result(name: str, code: Code, message: str | None = None) -> Fields:
    return Fields(name=name, error_code=code, error_message=message)


async def _change(caller: Caller, request: wire.CreateTopic | wire.AlterTopic) -> Fields:
    error = await caller.attempt(request)
    code = code_for(error, errors.TOPIC)
    # Its name has been checked, so this is about the number.
    code = Code.invalid_partitions if isinstance(error, InvalidTopicError) else code
    return _result(request.topic, code, message_of(error))


async def _create(caller: Caller, topic: Fields, kind: type[wire.CreateTopic]) -> Fields:
    if topic.assignments:
        return _result(topic.name, Code.invalid_replica_assignment, _PLACED_HERE)
    try:
        name, settings = topic_name(topic.name), settings_from(topic.configs)
    except TailraceError as error:
        return _result(topic.name, code_for(error, errors.TOPIC), message_of(error))
    partitions = 1 if topic.num_partitions == _DEFAULT else topic.num_partitions
    if topic.replication_factor == _DEFAULT:
        return await _change(caller, kind(name, partitions, settings))
    replicas = {"replicas": topic.replication_factor}
    result = await _change(caller, kind(name, partitions, settings | replicas))
    if result.error_code is Code.invalid_config:
        fewest = {"replicas": 1, "min_replicas": 1}
        if not await caller.attempt(TryCreate(name, partitions, settings | fewest)):
            result.error_code = Code.invalid_replication_factor
    return result


async def create_topics(caller: Caller, request: Fields) -> Fields:
    kind = TryCreate if request.validate_only else wire.CreateTopic
    return Fields(topics=[await _create(caller, topic, kind) for topic in request.topics])


async def _grow(caller: Caller, topic: Fields, kind: type[wire.AlterTopic]) -> Fields:
    if topic.assignments:
        return _result(topic.name, Code.invalid_replica_assignment, _PLACED_HERE)
    before = caller.directory.catalog.topics.get(topic.name)
    result = await _change(caller, kind(topic.name, topic.count))
    if before and before.partitions == topic.count and not result.error_code:
        return _result(topic.name, Code.invalid_partitions, f"it has {topic.count} already")
    return result


async def create_partitions(caller: Caller, request: Fields) -> Fields:
    kind = TryAlter if request.validate_only else wire.AlterTopic
    return Fields(results=[await _grow(caller, topic, kind) for topic in request.topics])


async def delete_topics(caller: Caller, request: Fields) -> Fields:
    responses = []
    for name in request.topic_names:
        error = await caller.attempt(wire.DeleteTopic(name))
        responses.append(_result(name, code_for(error, errors.TOPIC)))
    return Fields(responses=responses)
