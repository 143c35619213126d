"""The topic catalog: its file, and the changes that can be made to it, which worker 0 makes."""

import msgspec

from tailrace import _wire as wire
from tailrace._client.arguments import topic_name
from tailrace._errors import InvalidSettingError, InvalidTopicError, StartupError, TopicExistsError
from tailrace._limits import MAX_PARTITIONS, MAX_TOPICS, format_bytes
from tailrace._values import SettingValue
from workers import durable
from workers.api.data_directory import FORMAT_VERSION, DataDirectory
from workers.api.kafka import TryAlter, TryCreate
from workers.api.setting_kinds import kinds_of, parse_settings
from workers.api.settings import BrokerSettings
from workers.api.topics import BROKER_NAMES, Catalog, Topic, TopicSettings
from workers.wal.manifest import now_ms

MAX_TOTAL_PARTITIONS = 100_000


def prepare(directory: DataDirectory) -> None:
    """Make an empty data directory, unless it is one already."""
    formatted = directory.check_format()
    for folder in (directory.trash, directory.journals, directory.in_use):
        if not folder.is_dir():
            durable.make_folder(folder)
    if formatted:
        return
    if not directory.catalog.exists():
        for folder in (directory.topics, directory.tier):
            if folder.is_dir() and any(folder.iterdir()):
                raise StartupError(f"{folder} is not empty, but {directory.catalog} is missing")
        durable.save(directory.catalog, Catalog(version := now_ms(), {}, version))
    durable.replace_file(directory.format, b"%d\n" % FORMAT_VERSION)


def load(directory: DataDirectory) -> Catalog:
    catalog = durable.load(directory.catalog, Catalog)
    if catalog is None:
        raise StartupError(f"{directory.catalog} is missing; restore it from a backup")
    return catalog


def changed(
    catalog: Catalog, request: wire.CatalogRequest, broker: BrokerSettings, nodes: int = 1
) -> Catalog:
    """Return the next version of the catalog, or the same one if there is nothing to do."""
    name = topic_name(request.topic)
    topics, version = dict(catalog.topics), catalog.version + 1
    old, defaults = topics.get(name), broker.topic_defaults
    if isinstance(request, wire.CreateTopic):
        new = Topic(name, version, request.partitions, _merged({}, request.settings, defaults))
        if old:
            _check_same(old, new, request.exist_ok, defaults)
            return catalog
        topics[name] = new
    elif isinstance(request, wire.AlterTopic):
        topics[name] = _altered(catalog.topic(name), request, defaults)
    else:
        del topics[catalog.topic(name).name]
        return msgspec.structs.replace(catalog, version=version, topics=topics)
    _check_limits(topics, topics[name])
    _check_replicas(old, topics[name], broker, nodes)
    check_against(topics, broker)
    if isinstance(request, TryCreate | TryAlter):
        return catalog
    return msgspec.structs.replace(catalog, version=version, topics=topics)


def _merged(
    settings: dict[str, SettingValue], changes: dict[str, SettingValue], defaults: TopicSettings
) -> dict[str, SettingValue]:
    merged = settings | parse_settings(changes.items(), kinds_of(TopicSettings), BROKER_NAMES)
    # Always the topic's own, so that a new default cannot empty a topic that is already there.
    merged["cleanup_policy"] = merged.get("cleanup_policy") or defaults.cleanup_policy
    ephemeral = merged["cleanup_policy"] == "ephemeral"
    if ephemeral and merged.get("tiered"):
        raise InvalidSettingError("an ephemeral topic cannot be tiered")
    if merged.get("tiered") is None:  # Likewise.
        merged["tiered"] = defaults.tiered and not ephemeral
    if defaults.replicas > 1:  # Likewise, and so that all nodes agree.
        replicas = merged["replicas"] = merged.get("replicas") or defaults.replicas
        merged["min_replicas"] = merged.get("min_replicas") or min(
            defaults.min_replicas, int(replicas)
        )
    return {name: value for name, value in merged.items() if value is not None}


def _altered(old: Topic, request: wire.AlterTopic, defaults: TopicSettings) -> Topic:
    partitions = old.partitions if request.partitions is None else request.partitions
    if partitions < old.partitions:
        raise InvalidTopicError(
            f"topic {old.name!r} has {old.partitions} partitions, and cannot shrink to {partitions}"
        )
    new = Topic(old.name, old.id, partitions, _merged(old.settings, request.settings, defaults))
    if new.ephemeral != old.ephemeral:
        raise InvalidSettingError(
            f"the cleanup_policy of topic {old.name!r} cannot change to or from 'ephemeral'; "
            "create another topic"
        )
    if old.tiered and not new.tiered:
        raise InvalidSettingError(
            f"topic {old.name!r} cannot stop being tiered, since records may be only in the "
            "bucket; set local_retention_ms to -1 to keep new ones on disk too"
        )
    return new


def check_against(topics: dict[str, Topic], broker: BrokerSettings) -> None:
    """Raise if a broker with those settings cannot hold them."""
    for topic in topics.values():
        if topic.tiered and not broker.tier_url:
            raise InvalidSettingError(
                f"topic {topic.name!r} is tiered, so the broker needs tier_url"
            )
    needed = sum(
        topic.partitions * broker.topic_defaults.overridden(topic.settings).ephemeral_buffer_bytes
        for topic in topics.values()
        if topic.ephemeral
    )
    if needed > broker.ephemeral_memory_bytes:
        raise InvalidSettingError(
            f"the ephemeral partitions' buffers need {format_bytes(needed)} in all, which is over "
            f"ephemeral_memory_bytes ({format_bytes(broker.ephemeral_memory_bytes)}); raise that, "
            "or lower ephemeral_buffer_bytes"
        )


def _check_replicas(old: Topic | None, new: Topic, broker: BrokerSettings, nodes: int) -> None:
    settings = broker.topic_defaults.overridden(new.settings)
    before = broker.topic_defaults.overridden(old.settings) if old else None
    if settings.min_replicas > settings.replicas:
        raise InvalidSettingError(
            f"min_replicas ({settings.min_replicas}) cannot be above replicas ({settings.replicas})"
        )
    raised = not before or settings.replicas > before.replicas
    if raised and settings.replicas > nodes and not settings.ephemeral:
        has = f"the cluster has {nodes}" if broker.cluster_etcd else "this broker is in no cluster"
        raise InvalidSettingError(
            f"topic {new.name!r} would have {settings.replicas} replicas, each on a node of its "
            f"own, but {has}; add nodes, or set replicas lower"
        )


def _check_same(old: Topic, new: Topic, exist_ok: bool, defaults: TopicSettings) -> None:
    if not exist_ok:
        raise TopicExistsError(f"topic {old.name!r} already exists")
    has, wanted = (
        {"partitions": topic.partitions}
        | msgspec.structs.asdict(defaults.overridden(topic.settings))
        for topic in (old, new)
    )
    if differences := [f"{k} is {has[k]}, not {wanted[k]}" for k in has if has[k] != wanted[k]]:
        raise TopicExistsError(f"topic {old.name!r} exists, but {'; '.join(differences)}")


def _check_limits(topics: dict[str, Topic], topic: Topic) -> None:
    if not 1 <= topic.partitions <= MAX_PARTITIONS:
        raise InvalidTopicError(
            f"a topic has 1 to {MAX_PARTITIONS} partitions, not {topic.partitions}"
        )
    total = sum(each.partitions for each in topics.values())
    if len(topics) > MAX_TOPICS or total > MAX_TOTAL_PARTITIONS:
        raise InvalidTopicError(
            f"a broker holds at most {MAX_TOPICS} topics and {MAX_TOTAL_PARTITIONS} partitions"
        )
