"""The messages between a client and a router. docs/protocol.md is their reference.

A message is one msgpack header, `[version, request id, body]`, and then payload frames. Bodies
have named fields and unknown ones are skipped, so a field can be added without a new version.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace import _errors, _limits
from tailrace._errors import ProtocolError, TailraceError, UnsupportedVersionError
from tailrace._values import (
    BrokerInfo,
    ClusterDescription,
    GapReason,
    GroupMember,
    Isolation,
    SettingValue,
    TransactionDescription,
)

VERSION = 1
MAX_REJOINS = 16
DEFAULT_URL = "tcp://127.0.0.1:5570"

Payload = bytes | bytearray | memoryview
Format = Literal["batch", "records"]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=1024)]
Settings = Annotated[dict[Name, SettingValue], Meta(max_length=100)]
_FEW = Meta(max_length=_limits.MAX_PARTITIONS)


class Body(Struct, tag_field="type"):
    """What a header carries: a request or a reply."""


class Error(Body, tag="error"):
    """The reply to a request that failed as a whole, and the error of one part."""

    code: str
    message: str
    retriable: bool = False
    maybe_written: bool = False

    @classmethod
    def of(cls, error: TailraceError) -> "Error":
        return cls(error.code, str(error), error.retriable, error.maybe_written)

    def exception(self) -> TailraceError:
        error = _errors.BY_CODE.get(self.code, TailraceError)(self.message)
        error.code, error.maybe_written = self.code, self.maybe_written
        return error


class Done(Body, tag="done"):
    pass


class Ping(Body, tag="ping"):
    pass


class Pong(Body, tag="pong", omit_defaults=True):
    oldest_pending: int
    """No request of this connection with a lower id will be answered after this."""
    stalled: bool = False
    """One of the node's workers is, so its cluster may be about to go on without it."""


class GetMetadata(Body, tag="get_metadata"):
    topics: Annotated[list[Name], Meta(max_length=_limits.MAX_TOPICS)] | None = None
    create: bool = False


class TopicMetadata(Struct):
    name: str
    id: int
    owners: list[tuple[int, int]]
    """The node and the worker of each partition."""
    settings: dict[str, SettingValue]
    batch_bytes: int
    """A batch of several records should be no larger, uncompressed."""


class Metadata(Body, tag="metadata"):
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
    def slot(self) -> "Slot":
        return self.topic, self.partition, self.topic_id


Slot = tuple[str, int, int]
"""A `Part` as a key."""


class ProducePart(Part, omit_defaults=True):
    oldest: bool = False
    """The producer waits for no earlier batch, so this one may skip sequence numbers."""


class Produce(Body, tag="produce"):
    """Followed by one payload frame for each part."""

    parts: Annotated[list[ProducePart], _FEW]
    format: Format = "records"


class ProducedPart(Struct, omit_defaults=True):
    offset: int = -1
    error: Error | None = None


class Produced(Body, tag="produced"):
    parts: list[ProducedPart]
    catalog_version: int = 0


class FetchPart(Part, kw_only=True):
    offset: Natural
    epoch: Natural = 0
    """The epoch that came with the records before `offset`. 0 if there were none."""


class ReadPart(FetchPart, kw_only=True, omit_defaults=True):
    detour: bool = False
    """The reader can follow a `CopyHint`."""
    segment: Natural = 0
    """From such a hint."""


class CopyHint(Struct):
    """Another node has the offsets up to `stop_offset` on its disk."""

    url: str
    segment: int
    stop_offset: int
    epoch: int


class Fetch(Body, tag="fetch"):
    parts: Annotated[list[ReadPart], _FEW]
    max_bytes: Natural = _limits.MIB
    max_wait_ms: Annotated[int, Meta(ge=0, le=_limits.MAX_FETCH_WAIT_MS)] = 0
    format: Format = "records"
    isolation: Isolation = "read_committed"


class FetchedPart(Struct):
    topic: str
    partition: int
    next_offset: int = -1
    end_offset: int = -1
    epoch: int = 0
    gap: GapReason | None = None
    """Why the offsets from the one asked for up to `next_offset` cannot be had."""
    rewound: bool = False
    """The log forked at `next_offset`, below the offset asked for."""
    error: Error | None = None
    copy: CopyHint | None = None


class Fetched(Body, tag="fetched"):
    """Only the partitions that have news, each with one payload frame."""

    parts: list[FetchedPart]
    catalog_version: int = 0


class OffsetsPart(Part):
    timestamp_ms: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None


class GetOffsets(Body, tag="get_offsets"):
    parts: Annotated[list[OffsetsPart], _FEW]


class CutPart(Part, kw_only=True):
    before_offset: Natural


class DeleteRecords(Body, tag="delete_records"):
    parts: Annotated[list[CutPart], _FEW]


class Compact(Body, tag="compact"):
    """To be repeated until each part's reply has an `offset`."""

    parts: Annotated[list[CutPart], _FEW]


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
    """Of the last record. It may go with any offset up to the end, in a fetch or a commit."""
    timestamp_ms: int | None = None
    """Of the record that a lookup by time has found, unless that is lost."""


class Offsets(Body, tag="offsets"):
    parts: list[PartOffsets]
    catalog_version: int = 0


class CreateTopic(Body, tag="create_topic"):
    topic: Name
    partitions: int = 1
    settings: Settings = {}
    exist_ok: bool = False


class AlterTopic(Body, tag="alter_topic"):
    topic: Name
    partitions: int | None = None
    """The new total."""
    settings: Settings = {}
    """A value of None goes back to the broker's default."""


class DeleteTopic(Body, tag="delete_topic"):
    topic: Name


class GetInfo(Body, tag="get_info"):
    pass


class Info(Body, tag="info"):
    broker: BrokerInfo


class GetReports(Body, tag="get_reports"):
    pass


class Reports(Body, tag="reports"):
    """What `tailrace top` shows. Only the broker's own version can read these bytes."""

    front: bytes
    workers: list[bytes]


class GetCluster(Body, tag="get_cluster"):
    pass


class Cluster(Body, tag="cluster"):
    cluster: ClusterDescription


class ChangeNode(Body, tag="change_node"):
    node: Natural
    action: Literal["drain", "resume", "remove", "declare_lost"]


class Member(Struct):
    """One stay of one consumer in a group."""

    id: Name
    instance: Natural
    """Random, and new with each join."""
    generation: Natural = 0
    """Of the last assignment that it has had. 0 asks to join."""


class Heartbeat(Body, tag="heartbeat"):
    group: Name
    member: Member
    topics: Annotated[list[Name], Meta(max_length=_limits.MAX_SUBSCRIBED_TOPICS)]
    session_timeout_ms: Natural
    max_poll_interval_ms: Natural
    releasing: Annotated[list[Part], _FEW] = []
    """What it still holds beyond that assignment."""
    rejoins: Annotated[list[Natural], Meta(max_length=MAX_REJOINS)] = []
    """The instances that this consumer was before. With any, it takes over from no other."""
    max_wait_ms: Annotated[int, Meta(ge=0, le=_limits.MAX_FETCH_WAIT_MS)] = 0


class Assignment(Body, tag="assignment"):
    generation: int
    parts: list[Part] | None
    """None if the heartbeat had this generation."""
    settled: bool
    """No partition is on its way to this member."""
    catalog_version: int


class Leave(Body, tag="leave"):
    group: Name
    member: Member


class ProducerId(Body, tag="producer_id"):
    """What a transaction's batches carry. Each transaction has an epoch of its own."""

    id: Natural
    epoch: Annotated[int, Meta(ge=0, lt=2**15)]


class Commit(Body, tag="commit"):
    group: Name
    parts: Annotated[list[FetchPart], _FEW]
    """Each as it would stand in the next fetch."""
    member: Member | None = None
    """Without one, the group must have none."""
    sequence: Natural = 0
    """Rises with each commit of the member, so that a late one cannot undo a later one."""
    producer: ProducerId | None = None
    """If set, the offsets count only once that transaction commits."""
    expected: Annotated[list[Natural | None], _FEW] | None = None
    """If set, the group's offset in each part must still be this, or else nothing is committed."""


class GetCommits(Body, tag="get_commits"):
    group: Name
    parts: Annotated[list[Part], _FEW] | None = None


class Commits(Body, tag="commits"):
    parts: list[FetchPart]
    pending: list[Part]
    """Those that an open transaction may yet change."""


class GetMembers(Body, tag="get_members"):
    group: Name


class Members(Body, tag="members"):
    members: list[GroupMember]
    settled: bool


class DeleteGroup(Body, tag="delete_group"):
    group: Name


class ListGroups(Body, tag="list_groups"):
    pass


class Groups(Body, tag="groups"):
    found: list[str]


class InitProducer(Body, tag="init_producer"):
    transactional_id: Name
    instance: Natural
    """Random. It tells a repeat of this request from a successor's."""
    timeout_ms: Natural


class Enlist(Body, tag="enlist"):
    """Adds partitions to the transaction, and opens it with the first."""

    transactional_id: Name
    producer: ProducerId
    parts: Annotated[list[Part], _FEW] = []
    group: Name | None = None


class EndTransaction(Body, tag="end_transaction"):
    transactional_id: Name
    producer: ProducerId
    commit: bool


class AbortTransaction(Body, tag="abort_transaction"):
    """Of an operator: whichever transaction is open."""

    transactional_id: Name


class ListTransactions(Body, tag="list_transactions"):
    pass


class Transactions(Body, tag="transactions"):
    found: list[TransactionDescription]


GroupRequest = Heartbeat | Leave | Commit | GetCommits | GetMembers | DeleteGroup
TransactionRequest = InitProducer | Enlist | EndTransaction | AbortTransaction
CoordinatorRequest = GroupRequest | TransactionRequest
ListRequest = ListGroups | ListTransactions
CatalogRequest = CreateTopic | AlterTopic | DeleteTopic
ClusterRequest = GetCluster | ChangeNode
OffsetsRequest = GetOffsets | DeleteRecords | Compact
PartsRequest = Produce | Fetch | OffsetsRequest
Request = (
    PartsRequest
    | CatalogRequest
    | ClusterRequest
    | Ping
    | GetMetadata
    | GetInfo
    | GetReports
    | CoordinatorRequest
    | ListRequest
)
Reply = (
    Produced
    | Fetched
    | Offsets
    | Done
    | Pong
    | Metadata
    | Info
    | Reports
    | Cluster
    | Error
    | Assignment
    | Commits
    | Members
    | Groups
    | ProducerId
    | Transactions
)

Decode = Callable[[Payload], tuple[int, int, Any]]
"""Of a header. The nodes of a cluster know more bodies than clients do."""

_encode = msgspec.msgpack.Encoder().encode
_decode_request = msgspec.msgpack.Decoder(tuple[Literal[1], Natural, Request]).decode
_decode_reply = msgspec.msgpack.Decoder(tuple[Literal[1], int, Reply]).decode
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Envelope(Struct, array_like=True):
    """What every version of a header starts with."""

    version: int
    request_id: Natural


def encode_header(request_id: int, body: Body) -> bytes:
    return _encode((VERSION, request_id, body))


def decode_request(header: Payload, decode: Decode = _decode_request) -> tuple[int, Any]:
    """Return the request's id and body, or the error to answer it with. An unreadable id is 0."""
    if len(header) > _limits.MAX_HEADER_BYTES:
        limit = _limits.format_bytes(_limits.MAX_HEADER_BYTES)
        return 0, Error.of(ProtocolError(f"the header is over the limit of {limit}"))
    try:
        _, request_id, request = decode(header)
    except _MALFORMED as cause:
        return _refusal(header, f"malformed header: {str(cause)[:300]}")
    return request_id, request


def _refusal(header: Payload, reason: str) -> tuple[int, Error]:
    try:
        envelope = msgspec.msgpack.decode(header, type=_Envelope)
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


def cost_bytes(request: Body, payloads: Sequence[Payload]) -> int:
    """What a request takes of its connection's credit until it is answered."""
    if isinstance(request, Fetch):
        return _limits.FETCH_COST_BYTES
    return _limits.REQUEST_COST_BYTES + sum(map(len, payloads))
