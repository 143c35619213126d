"""The messages between a client and a broker. docs/protocol.md is their reference.

A message is one msgpack header, `[version, request id, body]`, and then payload frames. Bodies
have named fields and unknown ones are skipped, so a field can be added without a new version.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace._protocol import errors, limits, values
from tailrace._protocol.errors import ProtocolError, TailraceError, UnsupportedVersionError

VERSION = 1
DIRECT, SUBSCRIPTIONS, CHECKED_RECORDS = FEATURES = ("direct", "subscriptions", "checked_records")
"""What a broker may know beyond its first release. An older one skips the fields that it lacks."""
MAX_REJOINS = 16
DEFAULT_URL = "tcp://127.0.0.1:5570"

Payload = bytes | bytearray | memoryview
Format = Literal["batch", "records"]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=1024)]
Settings = Annotated[dict[Name, values.SettingValue], Meta(max_length=100)]
_FEW = Meta(max_length=limits.MAX_PARTITIONS)


class Body(Struct, tag_field="type"):
    """What a header carries: a request or a reply."""


class Request(Body):
    """The base of every request. Each needs a row in the broker's table of requests."""


class Reply(Body):
    """The base of every reply that a client can get."""


class Error(Reply, tag="error"):
    """The reply to a request that failed as a whole, or the error of one of its parts."""

    code: str
    message: str
    retriable: bool = False
    maybe_written: bool = False

    @classmethod
    def of(cls, error: TailraceError) -> "Error":
        return cls(error.code, str(error), error.retriable, error.maybe_written)

    def exception(self) -> TailraceError:
        error = errors.BY_CODE.get(self.code, TailraceError)(self.message)
        error.code, error.maybe_written = self.code, self.maybe_written
        return error


class Done(Reply, tag="done"):
    pass


class Ping(Request, tag="ping"):
    pass


class Pong(Reply, tag="pong", omit_defaults=True):
    oldest_pending: int
    """No request of this connection with a lower id will be answered after this."""
    stalled: bool = False
    """True if a worker of this node is stalled, so its cluster may soon go on without the node."""
    features: tuple[str, ...] = ()


class GetEndpoint(Request, tag="get_endpoint"):
    worker: Natural


class Endpoint(Reply, tag="endpoint"):
    """Where one worker takes direct connections, and a ticket that admits the caller there."""

    socket: str
    """The abstract name of its Unix socket."""
    namespace: str
    """Where that name holds, as `stream.namespace` gives it."""
    port: int | None
    router: str
    """Where the router listens. A client that has called another port has come through a proxy."""
    ticket: bytes
    proof: bytes
    """What the worker will answer to the ticket."""


class Hello(Request, tag="hello"):
    """The first request of a direct connection."""

    ticket: Annotated[bytes, Meta(max_length=512)]
    maps: bool = False
    """The client can map the ranges of files."""


class Welcome(Reply, tag="welcome"):
    proof: bytes


class GetMetadata(Request, tag="get_metadata"):
    topics: Annotated[list[Name], Meta(max_length=limits.MAX_TOPICS)] | None = None
    create: bool = False
    partitions: tuple[Natural, Natural] | None = None
    """The first and the last partition whose owners are wanted. An older broker gives all."""


class TopicMetadata(Struct, omit_defaults=True):
    name: str
    id: int
    owners: list[tuple[int, int]]
    """The node and the worker of each partition from `skipped` on. There is at least one."""
    settings: dict[str, values.SettingValue]
    batch_bytes: int
    """A batch of several records should be no larger, uncompressed."""
    skipped: int = 0
    remaining: int = 0
    """How many partitions come before those of `owners`, and how many after them."""

    @property
    def partition_count(self) -> int:
        return self.skipped + len(self.owners) + self.remaining


class Metadata(Reply, tag="metadata"):
    catalog_version: int
    nodes: list[tuple[int, str | None]]
    """Each node's id and URL. None stands for the address that the client called."""
    topics: list[TopicMetadata]


class Part(Struct):
    """Names one partition in a request."""

    topic: Name
    partition: Natural
    topic_id: Natural = 0
    """0 means whichever topic has the name now."""

    @property
    def tp(self) -> "TopicPartition":
        return self.topic, self.partition, self.topic_id


TopicPartition = tuple[str, int, int]
"""A `Part` as a key."""


class ProducePart(Part, omit_defaults=True):
    oldest: bool = False
    """The producer waits for no earlier batch, so this one may skip sequence numbers."""
    checksum: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    """The CRC-32 of a `records` payload. Only that format has this field and the following."""
    producer_id: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = -1
    producer_epoch: Annotated[int, Meta(ge=0, lt=2**15)] = 0
    sequence: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    transactional: bool = False
    timestamp_ms: Annotated[int, Meta(ge=-1, le=limits.MAX_TIMESTAMP_MS)] | None = None
    """The timestamp of each record that has none. With None, the broker's clock is used."""


class Produce(Request, tag="produce", omit_defaults=True):
    """Followed by one payload frame for each part."""

    parts: Annotated[list[ProducePart], _FEW]
    format: Format = "records"
    catalog_version: Natural = 0
    """The version of the client's metadata. A worker that is asked directly waits for it."""


class ProducedPart(Struct, omit_defaults=True):
    offset: int = -1
    error: Error | None = None
    start_offset: int = -1
    """Only the Kafka gateway gets this field and the next."""
    appended_ms: int = -1
    """The records' timestamp, if the broker has set it."""


class Produced(Reply, tag="produced"):
    parts: list[ProducedPart]
    catalog_version: int = 0


class CloseProducer(Request, tag="close_producer"):
    """Tells partitions that a producer will send nothing more. Answered with `Produced`."""

    parts: Annotated[list[Part], _FEW]
    producer_id: Natural


class FetchPart(Part, kw_only=True):
    offset: Natural
    epoch: Natural = 0
    """The epoch that came with the records before `offset`. 0 if there were none."""
    horizon: Natural | None = None
    """The reader needs no tombstone below this. None marks a new reader, and is committed as 0."""


class ReadPart(FetchPart, kw_only=True, omit_defaults=True):
    detour: bool = False
    """The reader can follow a `CopyHint`."""
    segment: Natural = 0
    """The segment that a `CopyHint` has named."""


class CopyHint(Struct):
    """Another node has the offsets up to `stop_offset` on its disk."""

    url: str
    segment: int
    stop_offset: int
    epoch: int


class Fetch(Request, tag="fetch"):
    parts: Annotated[list[ReadPart], _FEW]
    max_bytes: Natural = limits.MIB
    max_wait_ms: Annotated[int, Meta(ge=0, le=limits.MAX_FETCH_WAIT_MS)] = 0
    format: Format = "records"
    isolation: values.Isolation = "read_committed"
    catalog_version: Natural = 0


class Subscribe(Request, tag="subscribe"):
    """Is answered with any number of `Pushed`, and then with `Done` or an error.

    All of the parts must have the same owner.
    """

    parts: Annotated[list[ReadPart], Meta(min_length=1, max_length=limits.MAX_PARTITIONS)]
    credit_bytes: Natural
    max_bytes: Natural = limits.MIB
    format: Format = "records"
    isolation: values.Isolation = "read_committed"
    catalog_version: Natural = 0


class AddCredit(Request, tag="add_credit"):
    subscription: Natural
    """The id of the `Subscribe` request."""
    credit_bytes: Natural = 0


class Credited(Reply, tag="credited"):
    pushes: int
    """The number of pushes so far."""
    caught_up: bool
    """Those pushes hold all that the partitions had when the request arrived."""
    catalog_version: int = 0


class Unsubscribe(Request, tag="unsubscribe"):
    subscription: Natural


class FetchedPart(Struct):
    topic: str
    partition: int
    next_offset: int = -1
    end_offset: int = -1
    epoch: int = 0
    gap: values.GapReason | None = None
    """Why the offsets from the one asked for up to `next_offset` cannot be had."""
    rewound: bool = False
    """The log forked at `next_offset`, below the offset asked for."""
    error: Error | None = None
    copy: CopyHint | None = None
    horizon: int = 0
    """The horizon to send with the next fetch. If a `trimmed` gap leaves the offset as it was, the
    reader has missed tombstones between that offset and the horizon."""
    checksum: int | None = None
    """The CRC-32 of a payload in the `records` format."""


class PartitionRange(Struct, array_like=True):
    topic: str
    partition: int
    start_offset: int
    stable_offset: int
    end_offset: int


class Fetched(Reply, tag="fetched"):
    """Lists only the partitions that have something to report, each with one payload frame."""

    parts: list[FetchedPart]
    catalog_version: int = 0
    ranges: list[PartitionRange] | msgspec.UnsetType = msgspec.UNSET
    """The range of every partition that was asked for. Only the Kafka gateway gets these."""


class Pushed(Reply, tag="pushed"):
    """Like `Fetched`, but more replies to the same request follow."""

    number: int
    """A subscription's pushes count from 1."""
    parts: list[FetchedPart]
    catalog_version: int = 0


class OffsetsPart(Part):
    timestamp_ms: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None


class GetOffsets(Request, tag="get_offsets"):
    parts: Annotated[list[OffsetsPart], _FEW]


class BeforeOffsetPart(Part, kw_only=True):
    before_offset: Natural


class DeleteRecords(Request, tag="delete_records"):
    parts: Annotated[list[BeforeOffsetPart], _FEW]


class Compact(Request, tag="compact"):
    """The client repeats this request until each part's reply has an `offset`."""

    parts: Annotated[list[BeforeOffsetPart], _FEW]


class PartOffsets(Struct):
    start_offset: int = -1
    end_offset: int = -1
    stable_offset: int = -1
    size_bytes: int = 0
    offset: int | None = None
    """The first offset at or after `timestamp_ms`, or the one below which all is compacted."""
    tiered_offset: int | None = None
    problems: list[str] = []
    error: Error | None = None
    epoch: int = 0
    """The last record's epoch. A fetch or a commit may send it with any offset up to the end."""
    timestamp_ms: int | None = None
    """The timestamp of the record that a lookup by time has found, unless that record is lost."""
    horizon: int = 0
    """The horizon for a reader that begins now, at any offset."""
    local_offset: int | None = None
    """In a tiered partition, the first offset that is on the disk."""

    def describe(self, number: int) -> values.PartitionDescription:
        offsets = self.start_offset, self.end_offset, self.stable_offset
        return values.PartitionDescription(
            number, *offsets, self.size_bytes, self.problems, self.tiered_offset
        )


class Offsets(Reply, tag="offsets"):
    parts: list[PartOffsets]
    catalog_version: int = 0


class CreateTopic(Request, tag="create_topic"):
    topic: Name
    partitions: int = 1
    settings: Settings = {}
    exist_ok: bool = False


class AlterTopic(Request, tag="alter_topic"):
    topic: Name
    partitions: int | None = None
    """The new number of partitions."""
    settings: Settings = {}
    """A value of None goes back to the broker's default."""


class DeleteTopic(Request, tag="delete_topic"):
    topic: Name


class GetInfo(Request, tag="get_info"):
    pass


class Info(Reply, tag="info"):
    broker: values.BrokerInfo


class GetReports(Request, tag="get_reports"):
    pass


class Reports(Reply, tag="reports"):
    """What `tailrace top` shows. Only the broker's own version can read these bytes."""

    front: bytes
    workers: list[bytes]
    gateways: list[bytes] = []
    at: float = 0.0
    """When they were read, on the clock that their own times are from."""


class GetCluster(Request, tag="get_cluster"):
    pass


class ClusterInfo(Reply, tag="cluster"):
    cluster: values.ClusterDescription


class ChangeNode(Request, tag="change_node"):
    node: Natural
    action: Literal["drain", "resume", "remove", "declare_lost"]


class AcknowledgeLoss(Request, tag="acknowledge_loss"):
    topic: Name


class MemberIdentity(Struct):
    """Identifies a consumer in a group, from one join until it leaves or is evicted."""

    id: Name
    instance: Natural
    """Random, and new with each join."""
    generation: Natural = 0
    """The generation of the member's last assignment. 0 asks to join."""


class Heartbeat(Request, tag="heartbeat"):
    group: Name
    member: MemberIdentity
    topics: Annotated[list[Name], Meta(max_length=limits.MAX_SUBSCRIBED_TOPICS)]
    session_timeout_ms: Natural
    max_poll_interval_ms: Natural
    releasing: Annotated[list[Part], _FEW] = []
    """The partitions that the member still owns although they are not in its last assignment."""
    rejoins: Annotated[list[Natural], Meta(max_length=MAX_REJOINS)] = []
    """This consumer's earlier instances. If any are given, the join replaces only those."""
    max_wait_ms: Annotated[int, Meta(ge=0, le=limits.MAX_FETCH_WAIT_MS)] = 0


class Assignment(Reply, tag="assignment"):
    generation: int
    parts: list[Part] | None
    """None if the heartbeat had this generation."""
    settled: bool
    """No partition is on its way to this member."""
    catalog_version: int


class Leave(Request, tag="leave"):
    group: Name
    member: MemberIdentity


class ProducerId(Reply, tag="producer_id"):
    """What a transaction's batches carry. Each transaction has an epoch of its own."""

    id: Natural
    epoch: Annotated[int, Meta(ge=0, lt=2**15)]


class Commit(Request, tag="commit"):
    group: Name
    parts: Annotated[list[FetchPart], _FEW]
    """The positions to commit, as the next fetch would send them."""
    member: MemberIdentity | None = None
    """A commit without a member is accepted only while the group has no members."""
    sequence: Natural = 0
    """Rises with each commit of the member, so that a late one cannot undo a later one."""
    producer: ProducerId | None = None
    """If set, the offsets count only once that transaction commits."""
    expected: Annotated[list[Natural | None], _FEW] | None = None
    """If set, the group's offset in each part must still be this, or else nothing is committed."""
    initial: bool = False
    """The offsets are where a new group starts. They count only in partitions that have no offset,
    of topics that no member reads."""


class GetCommits(Request, tag="get_commits"):
    group: Name
    parts: Annotated[list[Part], _FEW] | None = None


class Commits(Reply, tag="commits"):
    parts: list[FetchPart]
    pending: list[Part]
    """The partitions whose offsets an open transaction may yet change."""


class GetMembers(Request, tag="get_members"):
    group: Name
    roll_call: bool = False
    """Have every member send a heartbeat now, and list only those that do."""


class Members(Reply, tag="members"):
    members: list[values.GroupMember]
    settled: bool


class DeleteGroup(Request, tag="delete_group"):
    group: Name
    evict: bool = False
    """Evict the group's members, instead of refusing because of them."""


class ListGroups(Request, tag="list_groups"):
    pass


class Groups(Reply, tag="groups"):
    found: list[str]


DELIVER_AT = "tailrace-deliver-at"
"""A record with this header is no job before that time, in decimal milliseconds since 1970."""


class DeclareQueue(Request, tag="declare_queue"):
    """Creates a queue unless it exists. `starts` counts only then."""

    topic: Name
    group: Name
    dead_letter: Name | None = None
    """None keeps the queue's dead-letter topic, or gives a new queue the default one."""
    order_by_key: bool = False
    """False keeps the queue as it is."""
    starts: Annotated[list[FetchPart], _FEW] = []


class DeleteQueue(Request, tag="delete_queue"):
    topic: Name
    group: Name


class ListQueues(Request, tag="list_queues"):
    topic: Name | None = None


class QueueInfo(Struct):
    topic: str
    group: str
    id: int
    dead_letter: str
    order_by_key: bool


class Queues(Reply, tag="queues"):
    found: list[QueueInfo]


class QueueMember(Struct, array_like=True):
    """A client that works on a queue. It needs no join."""

    group: Name
    queue_id: Natural
    dead_letter: Name
    """The queue's dead-letter topic. The client's right to it is checked with each request."""
    id: Natural
    """Random."""
    lease_ms: Annotated[int, Meta(ge=limits.MIN_TIMEOUT_MS, le=limits.MAX_LEASE_MS)]
    max_attempts: Annotated[int, Meta(ge=1, le=limits.MAX_ATTEMPTS)]


class Take(Request, tag="take", omit_defaults=True):
    """Leases jobs from any of the topic's partitions that have the same owner as `partition`."""

    topic: Name
    partition: Natural
    member: QueueMember
    max_jobs: Annotated[int, Meta(ge=0, le=limits.MAX_TAKEN_JOBS)] = 1
    """With 0, the reply only says whether jobs are ready."""
    max_wait_ms: Annotated[int, Meta(ge=0, le=limits.MAX_FETCH_WAIT_MS)] = 0
    sequence: Natural = 0
    """Rises with each request of the member, so that a late `Settle` undoes no later `Take`."""
    has_suspect: bool = False
    """The member has a suspect job from another owner, so it must get none here."""
    catalog_version: Natural = 0


class TakenPart(Struct, array_like=True):
    partition: int
    checksum: int
    """The CRC-32 of the payload."""
    epoch: int = 0
    """The log's epoch at the last of these jobs."""


class Taken(Reply, tag="taken", omit_defaults=True):
    """Followed by a payload for each part: records as a fetch gives them, each with its attempt."""

    parts: list[TakenPart] = []
    gaps: list[values.Gap] = []
    """A reply has gaps or jobs, and never both. A gap is reported until it is settled."""
    ready: bool = False
    suspect: bool = False
    """The reply has one job, which may be what has killed its earlier workers."""
    report: bool = False
    """The owner has restarted, and waits for a `complete` settlement from this member."""
    catalog_version: int = 0


class Failure(Struct, array_like=True):
    offset: Natural
    attempt: Annotated[int, Meta(ge=0, le=2 * limits.MAX_ATTEMPTS)]
    """0 stands for the attempt that the member has now. Such a failure must not be repeated."""
    delay_ms: Annotated[int, Meta(ge=0, le=limits.MAX_DELAY_MS)] | None
    """None rejects the job."""
    error: Annotated[str, Meta(max_length=limits.MAX_ERROR_LENGTH)] = ""


_JobOffsets = Annotated[list[Natural], Meta(max_length=limits.MAX_JOBS_IN_FLIGHT)]


class SettlePart(Part, omit_defaults=True):
    acks: _JobOffsets = []
    failures: Annotated[list[Failure], Meta(max_length=limits.MAX_JOBS_IN_FLIGHT)] = []
    released: _JobOffsets = []
    """These jobs were not run, and use no attempt."""
    renewed: _JobOffsets = []
    overdue: _JobOffsets = []
    """The member still has these jobs, but lets their leases run out."""
    gaps: Annotated[list[tuple[Natural, Natural]], _FEW] = []
    """The first and the last offset of each gap that the application has been told of."""
    repeat: bool = False
    """Some of this was sent before, so a job that is settled already does not count as lost."""
    complete: bool = False
    """The member has no job but those that are listed. Any other is released."""
    epoch: Natural = 0
    """The epoch that the jobs were taken with, or 0. A job is lost if the log has forked below it
    since, as in a restore, because its offset may be another record's now."""
    other_epochs: Annotated[
        dict[Natural, Natural], Meta(max_length=2 * limits.MAX_JOBS_IN_FLIGHT)
    ] = {}
    """The jobs that were taken with another epoch, by offset."""


class Settle(Request, tag="settle", omit_defaults=True):
    """Is answered once the settlements are durable, with any dead letters that they have made."""

    parts: Annotated[list[SettlePart], _FEW]
    member: QueueMember
    sequence: Natural = 0
    leaving: bool = False
    """The member's waiting `Take` ends, and the jobs that it still has are given back."""
    producer: ProducerId | None = None
    """If set, only the acks count, and only once that transaction commits."""
    catalog_version: Natural = 0


class SettledPart(Struct, omit_defaults=True):
    lost: list[int] = []
    """The listed jobs that are not this member's, or never were."""
    unburied: list[int] = []
    """The failed jobs whose dead letters cannot be written now. The broker keeps trying."""
    problem: Error | None = None
    """Why they cannot."""
    report: bool = False
    error: Error | None = None


class Settled(Reply, tag="settled"):
    parts: list[SettledPart]
    catalog_version: int = 0


class CountJobs(Request, tag="count_jobs"):
    parts: Annotated[list[Part], _FEW]
    group: Name


class PurgeQueue(Request, tag="purge_queue"):
    """Drops the jobs below those offsets, but for the ones in flight. The reply counts them."""

    parts: Annotated[list[BeforeOffsetPart], _FEW]
    group: Name


class CountDeadLetters(Request, tag="count_dead_letters"):
    topic: Name
    group: Name
    dead_letter: Name


class Redrive(Request, tag="redrive"):
    """Makes jobs of some dead letters. Repeat it until its reply has come to `before_offset`."""

    topic: Name
    group: Name
    dead_letter: Name
    before_offset: Natural
    is_single: bool = False
    """Redrive only the letter just before `before_offset`."""


class DeadLetterCount(Reply, tag="dead_letter_count"):
    count: int
    end_offset: int
    """How far into the dead-letter topic the count goes."""
    first_offset: int = 0
    redriven: list[int] = []
    """In a count: the letters from `first_offset` on that were redriven singly."""


class JobCounts(Struct, omit_defaults=True):
    ready: int = 0
    delayed: int = 0
    in_flight: int = 0
    oldest_ready_ms: int | None = None
    error: Error | None = None
    first_offset: int = 0
    """In a count, the offset below which every job is settled, but for the redriven ones."""
    redriven: int = 0
    has_workers: bool = False


class Counted(Reply, tag="counted"):
    parts: list[JobCounts]
    catalog_version: int = 0


class InitProducer(Request, tag="init_producer"):
    transactional_id: Name
    instance: Natural
    """Random. It tells a repeat of this request from a successor's."""
    timeout_ms: Natural


class Enlist(Request, tag="enlist"):
    """Adds partitions to the transaction, and opens it with the first."""

    transactional_id: Name
    producer: ProducerId
    parts: Annotated[list[Part], _FEW] = []
    group: Name | None = None
    jobs: Annotated[list[Part], _FEW] = []
    """The partitions of which the transaction acks jobs."""


class EndTransaction(Request, tag="end_transaction"):
    transactional_id: Name
    producer: ProducerId
    commit: bool
    closing: bool = False
    """No transaction will follow, so the id may be forgotten to make room for another."""


class AbortTransaction(Request, tag="abort_transaction"):
    """An operator's request to abort whichever transaction the id has open."""

    transactional_id: Name


class ListTransactions(Request, tag="list_transactions"):
    pass


class Transactions(Reply, tag="transactions"):
    found: list[values.TransactionDescription]


class TakeCut(Request, tag="take_cut"):
    """Takes a consistent cut for a backup. Compaction spares its partitions until `EndCut`."""


class Unended(Struct, array_like=True):
    """A transaction that a cut leaves out, identified by its producer's id and epoch."""

    id: int
    epoch: int
    first_offset: int = 0


class Position(Struct, omit_defaults=True):
    """One partition in a cut."""

    topic_id: int = 0
    partition: int = 0
    start_offset: int = 0
    end_offset: int = 0
    transactions: list[Unended] = []
    """The transactions that have records below the end, but are no part of the cut."""
    epochs: list[tuple[int, int]] = []
    purged_offset: int = 0
    """The offset after the last tombstone that compaction has removed."""
    size_bytes: int = 0
    url: str | None = None
    """In a cluster, the URL of the partition's node."""
    error: Error | None = None


class Cut(Reply, tag="cut"):
    id: int
    catalog: bytes
    parts: list[Position]
    """Only the partitions that have had a record, or that have an error."""


class ReadCut(Fetch, tag="read_cut"):
    """Reads past open transactions, but not aborted ones, and may name the internal topics."""


class EndCut(Request, tag="end_cut"):
    """Fails unless these compacted partitions are still as the cut had them."""

    cut: Natural
    parts: Annotated[list[Part], _FEW]


class Positions(Reply, tag="positions"):
    parts: list[Position]
    catalog_version: int = 0


class Purge(Request, tag="purge"):
    """Asks a node to remove deleted bytes from the bucket. Repeat it until all workers are done."""

    id: Natural
    """Random. It tells a repeat of this request from a later purge."""
    catalog_version: Natural = 0
    """A worker begins only when it knows the topics up to this version."""


class PurgeState(Struct):
    done: bool
    left: list[str] = []
    """The keys of objects that may still have deleted bytes."""


class Purged(Reply, tag="purged"):
    found: list[PurgeState]


GroupRequest = Heartbeat | Leave | Commit | GetCommits | GetMembers | DeleteGroup
TransactionRequest = InitProducer | Enlist | EndTransaction | AbortTransaction
ListRequest = ListGroups | ListTransactions
CatalogRequest = CreateTopic | AlterTopic | DeleteTopic | DeclareQueue | DeleteQueue
OwnerRequest = GetOffsets | DeleteRecords | Compact | CountJobs | PurgeQueue | Settle
DeadLetterRequest = CountDeadLetters | Redrive

Decode = Callable[[Payload], tuple[int, int, Any]]
"""Decodes a header. The nodes of a cluster know more bodies than clients do."""


def subclasses(base: type[Body]) -> list[type[Body]]:
    """Return every class that has so far been derived from `base`, directly or not."""
    return [each for direct in base.__subclasses__() for each in (direct, *subclasses(direct))]


def union_of(kinds: Iterable[Any]) -> Any:
    """Return the union to decode. `Request` and `Reply` stand for all of their subclasses."""
    groups = (subclasses(kind) if kind in (Request, Reply) else [kind] for kind in kinds)
    return functools.reduce(operator.or_, chain.from_iterable(groups))


def request_decoder(kinds: Iterable[type]) -> Decode:
    body = union_of(kinds)
    return msgspec.msgpack.Decoder(tuple[Literal[1], Natural, body]).decode  # type: ignore[valid-type]


def reply_decoder(kinds: Iterable[type]) -> Decode:
    body = union_of(kinds)
    return msgspec.msgpack.Decoder(tuple[Literal[1], int, body]).decode  # type: ignore[valid-type]


CLIENT_REQUESTS = subclasses(Request)
"""The requests of this module. The broker defines more, which no client may send."""

_encode = msgspec.msgpack.Encoder().encode
_decode_request = request_decoder(CLIENT_REQUESTS)
_decode_reply = reply_decoder([Reply])
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _HeaderStart(Struct, array_like=True):
    """What every version of a header starts with."""

    version: int
    request_id: Natural


def encode_header(request_id: int, body: Body) -> bytes:
    return _encode((VERSION, request_id, body))


def decode_request(header: Payload, decode: Decode = _decode_request) -> tuple[int, Any]:
    """Return the request's id and body, or the error to answer it with. An unreadable id is 0."""
    if len(header) > limits.MAX_HEADER_BYTES:
        limit = limits.format_bytes(limits.MAX_HEADER_BYTES)
        return 0, Error.of(ProtocolError(f"the header is over the limit of {limit}"))
    try:
        _, request_id, request = decode(header)
    except _MALFORMED as cause:
        return _refusal(header, f"malformed header: {str(cause)[:300]}")
    return request_id, request


def _refusal(header: Payload, reason: str) -> tuple[int, Error]:
    try:
        envelope = msgspec.msgpack.decode(header, type=_HeaderStart)
    except _MALFORMED:
        return 0, Error.of(ProtocolError(reason))
    if envelope.version != VERSION:
        reason = f"protocol version {envelope.version} is unknown; this broker speaks {VERSION}"
        return envelope.request_id, Error.of(UnsupportedVersionError(reason))
    return envelope.request_id, Error.of(ProtocolError(reason))


def decode_reply(header: Payload, decode: Decode = _decode_reply) -> tuple[int, Any]:
    try:
        _, request_id, reply = decode(header)
    except _MALFORMED as cause:
        raise ProtocolError(f"the reply is not from a Tailrace broker: {cause}") from None
    return request_id, reply
