"""What the Kafka gateway asks of workers, beyond the wire protocol.

A request that stays on its node is a wire request in an `Envelope`, whose fields are its options.
A request for a coordinator may be relayed to a node of another release, which would skip a field
that it does not know. Each of those is therefore a message of its own, and keeps its tag.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tailrace._protocol import wire
from tailrace._protocol.errors import RebalancedError, TailraceError
from tailrace._protocol.limits import MAX_PARTITIONS, MAX_TOPICS

_FEW = Meta(max_length=MAX_PARTITIONS)


class Acquiring(Struct):
    """The options of a `Take` for a share consumer. It is answered with `Acquired`."""

    partitions: Annotated[frozenset[int], _FEW]
    """Only these partitions give jobs."""
    max_bytes: int
    """No more jobs are added to a reply of this size."""


class Envelope(wire.Body, tag="envelope"):
    """A wire request with the options that only the gateway has. No router decodes an envelope."""

    request: (
        wire.Produce | wire.Fetch | wire.Subscribe | wire.Take | wire.CreateTopic | wire.AlterTopic
    )
    resume: bool = False
    """In a produce, a producer that the partition does not know may begin at any sequence."""
    describes: bool = False
    """The reply to a produce has each partition's start, and any timestamp that the broker set."""
    partition_bytes: wire.Natural | None = None
    """In a fetch, the limit for each partition. If it is set, the reply has `ranges`."""
    validate_only: bool = False
    """A change to a topic is checked as usual, but not made."""
    acquiring: Acquiring | None = None
    names_only: bool = False
    """A subscription pushes no records. It names each part once, and again after each change."""


class Pages(wire.Body, tag="pages"):
    """A long list. Each page is a msgpack array, so that no loop handles all of it in one step."""

    pages: list[bytes]


# Epochs


class EpochPart(wire.Part, kw_only=True):
    epoch: wire.Natural = 0
    """Asks where this epoch ends."""
    offset: wire.Natural = 0
    """Without an `epoch`, asks for the epoch of the record at this offset."""


class GetEpochs(wire.Request, tag="get_epochs"):
    parts: Annotated[list[EpochPart], _FEW]


class PartEpoch(Struct):
    epoch: int = 0
    end_offset: int = -1
    error: wire.Error | None = None


class EpochsFound(wire.Body, tag="epochs"):
    parts: list[PartEpoch]
    catalog_version: int = 0


# Transactions. Kafka's client keeps one producer id and epoch through all of its transactions. To
# the broker that id is an *alias* for the id and the epoch of whichever transaction is open.

ALIASED = 1 << 53
"""This bit is set in an alias and in the ids behind it, whose sequences go on across epochs."""


class InitAlias(wire.Request, tag="init_alias"):
    """Takes a transactional id, as `wire.InitProducer` does. The reply is a new alias."""

    transactional_id: wire.Name
    instance: wire.Natural
    timeout_ms: wire.Natural
    renews: bool = False
    """`instance` is the client's present alias, so that it takes over from no other client."""


class EnlistAlias(wire.Request, tag="enlist_alias"):
    """Adds partitions or a group to the alias's transaction. The reply is that transaction's id."""

    transactional_id: wire.Name
    producer: wire.ProducerId
    parts: Annotated[list[wire.Part], _FEW] = []  # noqa: RUF012
    group: wire.Name | None = None
    verify: bool = False
    """Add nothing, and refuse unless the transaction has these partitions and this group."""


class EndAlias(wire.Request, tag="end_alias"):
    """Commits or aborts the alias's transaction."""

    transactional_id: wire.Name
    producer: wire.ProducerId
    commit: bool


class RetireAlias(wire.Request, tag="retire_alias"):
    """Ends the alias's transaction, and the alias. The reply is the next transaction's own id.

    A client that can take a new id with each transaction (KIP-890) then goes on as Tailrace's do.
    """

    transactional_id: wire.Name
    producer: wire.ProducerId
    commit: bool


class GetTransactionalIds(wire.Request, tag="get_transactional_ids"):
    coordinator: wire.Natural
    name: wire.Name | None = None
    """If set, only this id is wanted, with its partitions. Otherwise the reply is `Pages`."""


class TransactionalId(Struct, array_like=True):
    name: str
    producer: wire.ProducerId
    status: str
    committed: bool | None
    """How this producer's last transaction has ended, if it had one."""
    timeout_ms: int
    started_ms: int
    age_ms: int
    partitions: list[tuple[str, int]]


class TransactionalIds(wire.Body, tag="transactional_ids"):
    found: list[TransactionalId]


class GetProducers(wire.Request, tag="get_producers"):
    parts: Annotated[list[wire.Part], _FEW]


class KnownProducer(Struct, array_like=True):
    id: int
    epoch: int
    last_sequence: int
    written_ms: int
    transaction_offset: int
    """Where its open transaction begins, or -1."""


class PartProducers(Struct):
    producers: list[KnownProducer] = []
    error: wire.Error | None = None


class ProducersFound(wire.Body, tag="producers"):
    parts: list[PartProducers]
    catalog_version: int = 0


class TransactionStateError(TailraceError):
    code = "transaction_state"


# Classic groups, whose leader assigns the partitions


class MemberClaim(Struct, frozen=True):
    """The member and the generation that a request claims to come from."""

    member_id: wire.Name
    instance_id: wire.Name | None = None
    generation: int = -1


class MemberProtocol(Struct, frozen=True):
    """An assignment strategy that a member supports."""

    name: wire.Name
    metadata: bytes
    topics: list[str]
    """The gateway parses these from `metadata`, if the member is a consumer."""


class MemberAssignment(wire.Body, tag="share"):
    data: bytes = b""
    partitions: list[tuple[str, int]] = []  # noqa: RUF012
    """The gateway parses these from `data`, if the member is a consumer."""


class ClassicMember(Struct, frozen=True):
    id: wire.Name
    instance_id: wire.Name | None
    client_id: wire.Name
    client_host: str
    session_timeout_ms: int
    rebalance_timeout_ms: int
    protocols: list[MemberProtocol] = field(name="offers")
    assignment: MemberAssignment | None = field(default=None, name="share")

    def protocol(self, name: str) -> MemberProtocol:
        return next((each for each in self.protocols if each.name == name), self.protocols[0])


class JoinGroup(wire.Request, tag="join", omit_defaults=True):
    """The reply waits for the other members. In a client's first join, `member.id` is empty."""

    group: wire.Name
    protocol_type: wire.Name
    member: ClassicMember = field(name="seat")
    new_id: str = field(name="fresh_id")
    """The id that the member gets if it has none."""
    two_step: bool = field(name="asks_again")
    """A first join only gives the client its id, so that a lost reply leaves no member behind."""
    first_delay_ms: wire.Natural = 0
    """How long an empty group waits for more members before its first rebalance."""


class Joined(wire.Body, tag="joined"):
    member_id: str
    generation: int = -1
    """-1 tells the client to join again with `member_id`."""
    protocol: str = ""
    leader: str = ""
    members: list[ClassicMember] = field(default=[], name="seats")
    """Only the leader gets these."""


class SyncGroup(wire.Request, tag="sync"):
    """The reply is the member's assignment. It waits until the leader has sent `assignments`."""

    group: wire.Name
    claim: MemberClaim
    assignments: dict[str, MemberAssignment] = field(name="shares")


class ClassicHeartbeat(wire.Request, tag="beat"):
    group: wire.Name
    claim: MemberClaim


class LeaveGroup(wire.Request, tag="quit"):
    group: wire.Name
    claim: MemberClaim


class GetClassicMembers(wire.Request, tag="get_seats"):
    """Each kind of group answers with a message of its own, and an empty group with `Members`."""

    group: wire.Name


CONSUMER = "consumer"
"""The protocol type of the groups that read topics."""
Phase = Literal["joining", "syncing", "stable"]


class ClassicMembers(wire.Body, tag="seats"):
    phase: Phase
    protocol_type: str
    protocol: str
    members: list[ClassicMember] = field(name="seats")


# Incremental groups (KIP-848), whose partitions the broker assigns

STATIC_LEAVE_EPOCH = -2
_Topics = Annotated[list[wire.Name], Meta(max_length=MAX_TOPICS)]


class MemberClient(Struct, frozen=True):
    id: wire.Name = ""
    host: str = ""
    instance_id: wire.Name | None = None
    rack_id: wire.Name | None = None


class MemberTopics(Struct, frozen=True):
    topics: list[str] = []
    pattern: str = ""
    matched: list[str] = []
    """The topics that the gateway has found for the pattern."""


class IncrementalHeartbeat(wire.Request, tag="incremental_heartbeat"):
    """Epoch 0 joins, and a negative epoch leaves. None and -1 stand for what has not changed."""

    group: wire.Name
    member_id: wire.Name
    epoch: int
    client: MemberClient
    rebalance_timeout_ms: int = -1
    topics: _Topics | None = None
    pattern: str | None = None
    matched: _Topics | None = None
    owned: Annotated[list[tuple[int, int]], _FEW] | None = None
    """The topic id and the number of each partition that the member holds."""


class MemberAssignments(wire.Body, tag="member_assignments"):
    epoch: int
    assigned: list[wire.TopicPartition] = []  # noqa: RUF012
    is_settled: bool = True
    subscription: MemberTopics = field(default_factory=MemberTopics)
    awaited: list[str] = []  # noqa: RUF012
    """In a share group: the topics that were made after a member had subscribed to them."""


class DescribedMember(Struct):
    id: str
    epoch: int
    client: MemberClient
    subscription: MemberTopics
    held: list[wire.TopicPartition]
    target: list[wire.TopicPartition]


class IncrementalMembers(wire.Body, tag="incremental_members"):
    members: list[DescribedMember]
    settled: bool


# Share groups (KIP-932). Such a group is a queue of its name in each topic that it reads.

SHARE = "share"
"""The protocol type of a share group."""


class ShareHeartbeat(wire.Request, tag="share_heartbeat"):
    """Epoch 0 joins, and a negative epoch leaves. The reply is `MemberAssignments`."""

    group: wire.Name
    member_id: wire.Name
    epoch: int
    client: MemberClient
    topics: _Topics | None = None
    """None if the subscription has not changed."""


class ShareMembers(wire.Body, tag="share_members"):
    members: list[DescribedMember]


class AcquiredPart(Struct, array_like=True):
    partition: int
    runs: list[tuple[int, int, int]]
    """The first offset, the last offset and the attempt of each run of jobs, in their order."""


class Acquired(wire.Body, tag="acquired"):
    """Each part's payload is batches that have only its jobs. `taken` has no parts."""

    parts: list[AcquiredPart]
    taken: wire.Taken


class RestartQueue(wire.Request, tag="restart_queue"):
    """Replaces a queue, in one step, by a new one that begins at these offsets."""

    topic: wire.Name
    group: wire.Name
    starts: Annotated[list[wire.FetchPart], _FEW]


class AskOwners(wire.Request, tag="ask_owners"):
    """Sends a request on to the owners of its parts, on whichever nodes they are."""

    group: wire.Name
    request: wire.GetOffsets | wire.CountJobs

    @property
    def parts(self) -> Sequence[wire.Part]:
        return self.request.parts


# Groups of any kind


class ConfigureGroup(wire.Request, tag="configure_group"):
    """Sets configs, or with None removes them. The reply has all that the group has now."""

    group: wire.Name
    changes: dict[wire.Name, wire.Name | None] = {}  # noqa: RUF012


class GroupConfigs(wire.Body, tag="configs"):
    values: dict[str, str]


class GetGroupSummaries(wire.Request, tag="get_group_summaries"):
    """The reply is `Pages`."""

    coordinator: wire.Natural


class GroupSummary(Struct, array_like=True):
    name: str
    phase: Phase | None = None
    """None if the group has no members."""
    protocol_type: str = CONSUMER
    is_incremental: bool = False


class DeleteOffsets(wire.Request, tag="delete_offsets"):
    """Removes a group's offsets, except in the topics that its members read."""

    group: wire.Name
    parts: Annotated[list[wire.Part], _FEW]


class TopicsInUse(wire.Body, tag="topics_in_use"):
    topics: list[str]


class OffsetCommit(wire.Request, tag="noted_commit", omit_defaults=True):
    """Kafka's commit, which keeps a text as metadata with each offset."""

    group: wire.Name
    parts: Annotated[list[wire.FetchPart], _FEW]
    producer: wire.ProducerId | None = None
    """If set, the offsets count only once that transaction commits."""
    claim: MemberClaim | None = None
    metadata: Annotated[list[str], _FEW] = field(default=[], name="notes")
    cleared: Annotated[list[wire.Part], _FEW] = []  # noqa: RUF012
    """The partitions whose offsets are to be removed. A transaction cannot remove any."""
    leader_epochs: Annotated[list[int], _FEW] = []  # noqa: RUF012
    """The client's epoch for each part, or -1. A node of an earlier release keeps none."""


class OffsetFetch(wire.Request, tag="get_noted_commits"):
    group: wire.Name
    parts: Annotated[list[wire.Part], _FEW] | None = None


class OffsetFetchReply(wire.Body, tag="noted_commits"):
    """The fields of `wire.Commits`, and the metadata and the leader epoch of each offset."""

    parts: list[wire.FetchPart]
    pending: list[wire.Part]
    metadata: list[str] = field(name="notes")
    leader_epochs: list[int] = []  # noqa: RUF012


class UnknownMemberError(RebalancedError):
    code = "unknown_member"


class RebalancingError(RebalancedError):
    code = "rebalancing"


class StaleEpochError(RebalancedError):
    code = "stale_epoch"


class InstanceInUseError(TailraceError):
    code = "instance_in_use"


class InconsistentProtocolError(TailraceError):
    code = "inconsistent_protocol"


Membership = (
    JoinGroup | SyncGroup | ClassicHeartbeat | LeaveGroup | IncrementalHeartbeat | ShareHeartbeat
)
Reply = (
    Joined
    | MemberAssignment
    | ClassicMembers
    | MemberAssignments
    | IncrementalMembers
    | ShareMembers
    | Acquired
    | GroupConfigs
    | Pages
    | OffsetFetchReply
    | TopicsInUse
    | TransactionalIds
    | ProducersFound
    | EpochsFound
)
Listing = GetGroupSummaries | GetTransactionalIds

# These unions have the requests of both protocols.
GroupRequest = (
    wire.GroupRequest
    | Membership
    | GetClassicMembers
    | OffsetCommit
    | OffsetFetch
    | DeleteOffsets
    | ConfigureGroup
)
TransactionRequest = wire.TransactionRequest | InitAlias | EnlistAlias | EndAlias | RetireAlias
CoordinatorRequest = GroupRequest | TransactionRequest | Listing
