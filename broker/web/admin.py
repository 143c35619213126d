"""The calls about topics, groups and the broker. Each is one of `Admin`'s."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from tailrace._protocol import wire
from tailrace._protocol.errors import InvalidArgumentError
from tailrace._protocol.values import (
    BrokerInfo,
    ClusterDescription,
    GroupDescription,
    PartitionDescription,
    SettingValue,
)
from tailrace.broker.web.activity import Activities
from tailrace.broker.web.call import ApiCall
from tailrace.broker.web.queues import Success
from tailrace.broker.web.records import Partitions, range_of, start_of


class TopicSummary(Struct):
    name: str
    partitions: int
    cleanup_policy: str


class TopicList(Struct):
    topics: list[TopicSummary]


async def list_topics(call: ApiCall) -> TopicList:
    """List the topics."""
    metadata = await call.admin.run(call.admin.metadata(None, [0]))
    topics = sorted(metadata.topics, key=lambda t: t.name)
    return TopicList(
        [TopicSummary(t.name, t.partition_count, str(t.settings["cleanup_policy"])) for t in topics]
    )


class NewTopic(Struct, forbid_unknown_fields=True):
    name: str
    partitions: int = 1
    settings: dict[str, SettingValue] = {}
    exist_ok: bool = False


async def create_topic(call: ApiCall) -> Success:
    """Create a topic."""
    new = await call.json(NewTopic)
    await call.admin.run(
        call.admin.create_topic_with(new.name, new.partitions, new.exist_ok, new.settings)
    )
    return Success()


class TopicQuery(Struct, forbid_unknown_fields=True):
    partition: Partitions | None = None


class ShownTopic(Struct):
    name: str
    id: int
    partition_count: int
    partitions: list[PartitionDescription]
    settings: dict[str, SettingValue]


async def describe_topic(call: ApiCall) -> ShownTopic:
    """Show a topic's settings, and the offsets and size of its partitions."""
    view = await call.login.access.view(call.topic, range_of(call.query(TopicQuery).partition))
    known = view.metadata
    partitions = [log.describe(number) for number, log in view.logs.items()]
    return ShownTopic(known.name, known.id, known.partition_count, partitions, known.settings)


class TopicChanges(Struct, forbid_unknown_fields=True):
    partitions: Annotated[int, Meta(description="The new total.")] | None = None
    settings: Annotated[
        dict[str, SettingValue], Meta(description="null restores the broker's default.")
    ] = {}


async def alter_topic(call: ApiCall) -> Success:
    """Add partitions to a topic, or change its settings."""
    changes = await call.json(TopicChanges)
    await call.admin.run(
        call.admin.alter_topic_with(call.topic, changes.partitions, changes.settings)
    )
    return Success()


async def delete_topic(call: ApiCall) -> Success:
    """Delete a topic and all of its records."""
    await call.admin.run(call.admin.delete_topic(call.topic))
    return Success()


class TrimQuery(Struct, forbid_unknown_fields=True):
    partition: int
    before: Annotated[int, Meta(description="The first offset that stays.")]


async def delete_records(call: ApiCall) -> Success:
    """Remove a partition's records below an offset."""
    query = call.query(TrimQuery)
    await call.admin.run(call.admin.delete_records(call.topic, query.partition, query.before))
    return Success()


async def compact(call: ApiCall) -> Success:
    """Compact all that a topic holds now."""
    await call.admin.run(call.admin.compact(call.topic))
    return Success()


class GroupList(Struct):
    groups: list[str]


async def list_groups(call: ApiCall) -> GroupList:
    """List the groups."""
    return GroupList(await call.admin.run(call.admin.list_groups()))


async def describe_group(call: ApiCall) -> GroupDescription:
    """Show a group's members, and its offset and lag in each partition."""
    return await call.admin.run(call.admin.describe_group(call.group))


async def delete_group(call: ApiCall) -> Success:
    """Remove the offsets of a group that has no members."""
    await call.admin.run(call.admin.delete_group(call.group))
    return Success()


class ResetBody(Struct, forbid_unknown_fields=True):
    to: Annotated[
        str | int, Meta(description="earliest, latest, an offset, or a time with its zone.")
    ]
    topics: list[str] | None = None
    dry_run: bool = False


class NewOffset(Struct):
    topic: str
    partition: int
    offset: int


class NewOffsets(Struct):
    offsets: list[NewOffset]


async def reset_group(call: ApiCall) -> NewOffsets:
    """Set the offsets of a group that has no members, or with `dry_run` only show them."""
    body, admin = await call.json(ResetBody), call.admin
    found = await admin.run(
        admin.reset_group(
            call.group, start_of(str(body.to)), topics=body.topics, dry_run=body.dry_run
        )
    )
    return NewOffsets([NewOffset(*place, offset) for place, offset in found.items()])


class ShownCluster(Struct):
    broker: BrokerInfo
    """The node that was asked."""
    cluster: ClusterDescription | None
    """null for a single node."""
    login: str


async def describe_cluster(call: ApiCall) -> ShownCluster:
    """Show the broker, and the nodes and the problems of its cluster."""
    admin, cluster = call.admin, None
    broker = await admin.run(admin.info())
    try:
        cluster = (
            await admin.run(admin.ask_named_node(wire.GetCluster(), wire.ClusterInfo))
        ).cluster
    except InvalidArgumentError:  # It is in no cluster.
        cluster = None
    return ShownCluster(broker, cluster, call.login.name)


async def activity(call: ApiCall) -> Activities | Response:
    """Show each node's rates, lags, queues, workers and clients."""
    return Response(await call.login.activity.encoded(), media_type="application/json")
