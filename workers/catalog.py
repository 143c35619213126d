"""The changes that can be made to the topic catalog. Only worker 0 makes them."""

import msgspec

from tailrace import _wire as wire
from tailrace._client.arguments import topic_name
from tailrace._errors import InvalidTopicError, StartupError, TopicExistsError, UnknownTopicError
from tailrace._limits import MAX_PARTITIONS, MAX_TOPICS
from tailrace._values import SettingValue
from workers import durable
from workers.api.data_directory import FORMAT_VERSION, DataDirectory
from workers.api.setting_kinds import kinds_of, parse_settings
from workers.api.topics import BROKER_NAMES, Catalog, Topic, TopicSettings

MAX_TOTAL_PARTITIONS = 100_000


def prepare(directory: DataDirectory) -> None:
    """Make an empty data directory, unless it is one already."""
    if directory.check_format():
        return
    durable.make_folder(directory.trash)
    if not directory.catalog.exists():
        if directory.topics.is_dir() and any(directory.topics.iterdir()):
            raise StartupError(
                f"{directory.topics} is not empty, but {directory.catalog} is missing"
            )
        durable.save(directory.catalog, Catalog())
    durable.replace_file(directory.format, b"%d\n" % FORMAT_VERSION)


def load(directory: DataDirectory) -> Catalog:
    catalog = durable.load(directory.catalog, Catalog)
    if catalog is None:
        raise StartupError(f"{directory.catalog} is missing; restore it from a backup")
    return catalog


def changed(catalog: Catalog, request: wire.CatalogRequest, defaults: TopicSettings) -> Catalog:
    """Return the next version of the catalog, or the same one if there is nothing to do."""
    name = topic_name(request.topic)
    topics, version = dict(catalog.topics), catalog.version + 1
    old = topics.get(name)
    if isinstance(request, wire.CreateTopic):
        new = Topic(name, version, request.partitions, _merged({}, request.settings))
        if old:
            _check_same(old, new, request.exist_ok, defaults)
            return catalog
        topics[name] = new
    elif old is None:
        raise UnknownTopicError(f"there is no topic {name!r}")
    elif isinstance(request, wire.AlterTopic):
        topics[name] = _altered(old, request)
    else:
        del topics[name]
        return Catalog(version, topics)
    _check_limits(topics, topics[name])
    return Catalog(version, topics)


def _merged(
    settings: dict[str, SettingValue], changes: dict[str, SettingValue]
) -> dict[str, SettingValue]:
    merged = settings | parse_settings(changes.items(), kinds_of(TopicSettings), BROKER_NAMES)
    return {name: value for name, value in merged.items() if value is not None}


def _altered(old: Topic, request: wire.AlterTopic) -> Topic:
    partitions = old.partitions if request.partitions is None else request.partitions
    if partitions < old.partitions:
        raise InvalidTopicError(
            f"topic {old.name!r} has {old.partitions} partitions, and cannot shrink to {partitions}"
        )
    return Topic(old.name, old.id, partitions, _merged(old.settings, request.settings))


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
