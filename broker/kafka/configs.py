"""DescribeConfigs, AlterConfigs and IncrementalAlterConfigs: our settings under Kafka's names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import InvalidArgumentError, InvalidSettingError, TailraceError
from tailrace._protocol.values import SettingValue
from tailrace.broker.kafka import codes, group_configs
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.codec import Fields
from tailrace.workers.api.kafka import ConfigureGroup, Envelope, GroupConfigs
from tailrace.workers.api.kafka_configs import KEPT, PREFIX
from tailrace.workers.api.setting_kinds import UNLIMITED
from tailrace.workers.api.topics import BROKER_NAMES, Topic

_TOPIC, _BROKER, _GROUP = 2, 4, 32
_OWN, _STATIC, _DEFAULT, _GROUPS_OWN = 1, 4, 5, 8
"""Kafka's codes for where a value comes from."""
_SET, _DELETE, _APPEND, _SUBTRACT = range(4)
_RENAMED = {"min.insync.replicas": "min_replicas", "remote.storage.enable": "tiered"}
_KAFKA_NAMES = {ours: theirs for theirs, ours in _RENAMED.items()} | {
    "log_roll_hours": "log.roll.ms",
    "log_retention_hours": "log.retention.ms",
    "default_replicas": "default.replication.factor",
    "default_min_replicas": "min.insync.replicas",
}
_NO_LIMITS = dict.fromkeys(("local_retention_ms", "local_retention_bytes"), "-2") | dict.fromkeys(
    ("max_compaction_lag_ms", "message_timestamp_before_max_ms", "message_timestamp_after_max_ms"),
    str(2**63 - 1),
)
"""Kafka's value for no limit, in the settings where that is not -1."""
_BOOLEAN, _STRING, _INT, _LONG, _DOUBLE, _LIST = 1, 2, 3, 5, 6, 7
_TYPES = {bool: _BOOLEAN, str: _STRING, int: _LONG, float: _DOUBLE}
_INTS = re.compile(
    r"((log\.)?segment|message\.max|.*\.(index|interval|message))\.bytes|.*\.(level|partitions|factor)|min\.insync.*|share\..*\.(ms|limit)"
)
_NEVER_RESET = ("cleanup_policy", "tiered", "replicas", "min_replicas")
"""AlterConfigs resets the settings that it omits, except these, which could lose records."""


def settings_from(configs: Iterable[Fields]) -> dict[str, SettingValue]:
    settings: dict[str, SettingValue] = {}
    for each in configs:
        name = _RENAMED.get(each.name, each.name.replace(".", "_"))
        if each.name in KEPT:
            name = PREFIX + each.name
        is_unlimited = each.value is not None and each.value.strip() == _NO_LIMITS.get(name)
        settings[name] = UNLIMITED if is_unlimited else each.value
    return settings


def _type_of(name: str, value: object) -> int:
    if name.endswith((".policy", ".throttled.replicas")):
        return _LIST
    return _INT if _INTS.fullmatch(name) else _TYPES[type(value)]


def _entry(ours: str, value: object, source: int) -> Fields:
    name = _KAFKA_NAMES.get(ours, ours.removeprefix(PREFIX).replace("_", "."))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return Fields(
        name=name,
        value=_NO_LIMITS.get(ours, text) if value == UNLIMITED else text,
        read_only=source == _STATIC,
        config_source=source,
        config_type=_type_of(name, value),
        is_sensitive=False,
        synonyms=(),
        documentation=None,
    )


def entries_of(caller: Caller, topic: Topic) -> list[Fields]:
    values = msgspec.structs.asdict(caller.settings.settings_of(topic))
    values |= {PREFIX + name: each.default for name, each in KEPT.items()}
    # What a topic was given is shown as it was given, even where this broker does better.
    values |= topic.settings
    return [_entry(k, v, _OWN if k in topic.settings else _DEFAULT) for k, v in values.items()]


async def _topic(caller: Caller, resource: Fields) -> Topic:
    if resource.resource_type != _TOPIC:
        raise InvalidArgumentError("only topics and groups have settings that can be changed")
    await caller.ask(wire.GetMetadata([resource.resource_name]), wire.Metadata)
    return caller.metadata.catalog.topic(resource.resource_name)


async def _described(caller: Caller, resource: Fields) -> list[Fields]:
    if resource.resource_type == _GROUP:
        own = await group_configs.own(caller, resource.resource_name)
        return [
            _entry(name, own[name], _GROUPS_OWN)
            if name in own
            else _entry(name, each.default, _DEFAULT)
            for name, each in group_configs.CONFIGS.items()
        ]
    if resource.resource_type != _BROKER:
        return entries_of(caller, await _topic(caller, resource))
    if resource.resource_name not in ("", own_id := str(caller.this_node.node_id)):
        raise InvalidArgumentError(f"this is broker {own_id}, and describes no other")
    defaults = msgspec.structs.asdict(caller.settings.topic_defaults)
    shown = {name: defaults[default_of] for name, default_of in BROKER_NAMES.items()}
    shown |= {
        "num.partitions": caller.settings.num_partitions,
        "auto.create.topics.enable": caller.settings.auto_create_topics,
    }
    return [_entry(name, value, _STATIC) for name, value in shown.items()]


def _result(
    resource: Fields, error: TailraceError | None, configs: Sequence[Fields] = ()
) -> Fields:
    is_group = resource.resource_type == _GROUP
    return Fields(
        error_code=codes.of(error, codes.GROUP_CONFIGS if is_group else codes.TOPIC),
        error_message=codes.message(error),
        resource_type=resource.resource_type,
        resource_name=resource.resource_name,
        configs=configs,
    )


async def describe_configs(caller: Caller, request: Fields) -> Fields:
    results = []
    for resource in {(r.resource_type, r.resource_name): r for r in request.resources}.values():
        wanted = set(resource.configuration_keys or ())
        try:
            found = await _described(caller, resource)
            shown = [each for each in found if each.name in wanted or not wanted]
            results.append(_result(resource, None, shown))
        except TailraceError as error:
            results.append(_result(resource, error))
    return Fields(results=results)


def _apply_operation(config: Fields, settings: Mapping[str, SettingValue]) -> None:
    """Replace `config.value` with the setting's new value."""
    operation = config.config_operation
    if operation in (_APPEND, _SUBTRACT) and config.name == "cleanup.policy":
        has, given = (set(str(v).split(",")) for v in (settings["cleanup_policy"], config.value))
        config.value = ",".join(sorted(has | given if operation == _APPEND else has - given))
    elif operation == _DELETE:
        config.value = None
    elif operation != _SET:
        raise InvalidSettingError(f"{config.name!r:.100} can only be set or deleted")


async def _alter_topic(
    caller: Caller, resource: Fields, request: Fields, incremental: bool
) -> None:
    own = (await _topic(caller, resource)).settings
    for config in resource.configs if incremental else ():
        _apply_operation(config, own)
    resets = dict.fromkeys(() if incremental else own.keys() - _NEVER_RESET)
    alter = wire.AlterTopic(resource.resource_name, None, resets | settings_from(resource.configs))
    await caller.ask(Envelope(alter, validate_only=request.validate_only), wire.Done)


async def _alter_group(
    caller: Caller, resource: Fields, request: Fields, incremental: bool
) -> None:
    if caller.is_upgrading:
        raise InvalidArgumentError("some node's release lacks the configs of groups; upgrade it")
    changes = dict[str, str | None].fromkeys(() if incremental else group_configs.CONFIGS)
    for config in resource.configs:
        group_configs.checked(config.name, None)
        if incremental:
            _apply_operation(config, {})
        changes[config.name] = group_configs.checked(config.name, config.value)
    if changes.get(group_configs.DEAD_LETTER):  # It takes records from any topic of the group's.
        caller.require("*", "admin")
    configure = ConfigureGroup(resource.resource_name, {} if request.validate_only else changes)
    await caller.ask(configure, GroupConfigs)


def _check_form(resource: Fields, mentions: int) -> None:
    """Refuse a change whose meaning is in doubt, as Kafka does."""
    if not resource.resource_name and resource.resource_type in (_TOPIC, _GROUP):
        raise InvalidArgumentError("the topic or the group has no name")
    if mentions > 1:
        raise InvalidArgumentError(f"the request names {resource.resource_name!r:.100} twice")
    if len({each.name for each in resource.configs}) < len(resource.configs):
        raise InvalidArgumentError("the request names a config twice")
    for each in resource.configs:
        if each.value is None and each.get("config_operation") != _DELETE:
            raise InvalidArgumentError(f"{each.name!r:.100} needs a value, unless it is deleted")


async def alter(caller: Caller, request: Fields, *, incremental: bool) -> Fields:
    responses = []
    mentions = Counter((each.resource_type, each.resource_name) for each in request.resources)
    for resource in request.resources:
        try:
            _check_form(resource, mentions[resource.resource_type, resource.resource_name])
            change = _alter_group if resource.resource_type == _GROUP else _alter_topic
            await change(caller, resource, request, incremental)
            responses.append(_result(resource, None))
        except TailraceError as error:
            responses.append(_result(resource, error))
    return Fields(responses=responses)
