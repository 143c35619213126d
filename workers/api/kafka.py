"""What the Kafka gateway asks of workers, beyond the wire protocol.

Most are a wire request with one difference, and derive from it, so that a front routes them and
checks their rights as it does that one's.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tailrace import _wire as wire
from tailrace._errors import RebalancedError, TailraceError
from tailrace._limits import MAX_PARTITIONS

MAX_NOTE_CHARACTERS = 4096

# Logs


class Resume(wire.Produce, tag="resume"):
    """A producer that the partition does not know, or has forgotten, may begin at any sequence."""


class FetchAll(wire.Fetch, tag="fetch_all"):
    """Answered with `FetchedAll`."""

    partition_bytes: wire.Natural = 0


class Range(Struct, array_like=True):
    topic: str
    partition: int
    start_offset: int
    stable_offset: int
    end_offset: int


class FetchedAll(wire.Fetched, tag="fetched_all"):
    ranges: list[Range] = []  # noqa: RUF012 (msgspec copies it)
    """Of the partitions without news too."""


class TryCreate(wire.CreateTopic, tag="try_create"):
    """Is refused as the real one would be, and changes nothing."""


class TryAlter(wire.AlterTopic, tag="try_alter"):
    """Likewise."""


# Transactions. Kafka's client keeps one producer id and epoch through all of its transactions. To
# the broker that id is an *alias* for the id and the epoch of whichever transaction is open.

ALIASED = 1 << 53
"""Is set in an alias, and in each id that it stands for. Their sequences go on across epochs."""


class InitAlias(wire.InitProducer, tag="init_alias"):
    """The reply is a new alias."""

    renews: bool = False
    """`instance` is the client's present alias, so that it takes over from no other."""


class EnlistAlias(wire.Enlist, tag="enlist_alias"):
    """The reply is the open transaction's own id."""

    verify: bool = False
    """Add nothing: refuse, unless the transaction has all these already."""


class EndAlias(wire.EndTransaction, tag="end_alias"):
    pass


class TransactionStateError(TailraceError):
    code = "transaction_state"


# Classic groups, whose leader assigns the partitions


class Claim(Struct, frozen=True):
    """Who a client says that it is."""

    member_id: wire.Name
    instance_id: wire.Name | None = None
    generation: int = -1


class Offer(Struct, frozen=True):
    """One way of assigning that a member supports."""

    name: wire.Name
    metadata: bytes
    topics: list[str]
    """From `metadata`, if that is a consumer's."""


class Share(wire.Body, tag="share"):
    data: bytes = b""
    partitions: list[tuple[str, int]] = []  # noqa: RUF012
    """From `data`, if that is a consumer's."""


class Seat(Struct, frozen=True):
    """A member."""

    id: wire.Name
    instance_id: wire.Name | None
    client_id: wire.Name
    client_host: str
    session_timeout_ms: int
    rebalance_timeout_ms: int
    offers: list[Offer]
    share: Share | None = None

    def offer(self, name: str) -> Offer:
        return next((each for each in self.offers if each.name == name), self.offers[0])


class Join(wire.Body, tag="join"):
    """Waits for the others. The seat's id is empty the first time."""

    group: wire.Name
    protocol_type: wire.Name
    seat: Seat
    fresh_id: str
    """For a member that has none yet."""
    asks_again: bool
    """The client can be given just its id at first, so that a lost reply leaves no member."""


class Joined(wire.Body, tag="joined"):
    member_id: str
    generation: int = -1
    """-1 if it is to ask again with that id."""
    protocol: str = ""
    leader: str = ""
    seats: list[Seat] = []  # noqa: RUF012
    """Only for the leader."""


class Sync(wire.Body, tag="sync"):
    """Waits for the leader's, which has the shares. Answered with the member's."""

    group: wire.Name
    claim: Claim
    shares: dict[str, Share]


class Beat(wire.Body, tag="beat"):
    group: wire.Name
    claim: Claim


class Quit(wire.Body, tag="quit"):
    group: wire.Name
    claim: Claim


class GetSeats(wire.GetMembers, tag="get_seats"):
    """Answered with `Seats` if the group has classic members, and else with `Members`."""


Phase = Literal["joining", "syncing", "stable"]


class Seats(wire.Body, tag="seats"):
    phase: Phase
    protocol_type: str
    protocol: str
    seats: list[Seat]


class NotedCommit(wire.Commit, tag="noted_commit"):
    claim: Claim | None = None
    notes: Annotated[list[str], Meta(max_length=MAX_PARTITIONS)] = []  # noqa: RUF012
    """A text to keep with each offset."""
    cleared: Annotated[list[wire.Part], Meta(max_length=MAX_PARTITIONS)] = []  # noqa: RUF012
    """Where the group is to have no offset. Not in a transaction."""


class GetNotedCommits(wire.GetCommits, tag="get_noted_commits"):
    pass


class NotedCommits(wire.Commits, tag="noted_commits"):
    notes: list[str]


class UnknownMemberError(RebalancedError):
    code = "unknown_member"


class RebalancingError(RebalancedError):
    code = "rebalancing"


class InconsistentProtocolError(TailraceError):
    code = "inconsistent_protocol"


class SessionTimeoutError(TailraceError):
    code = "session_timeout"


Membership = Join | Sync | Beat | Quit
ForCoordinator = (
    Membership | GetSeats | NotedCommit | GetNotedCommits | InitAlias | EnlistAlias | EndAlias
)
Request = Resume | FetchAll | TryCreate | TryAlter | ForCoordinator
Reply = FetchedAll | Joined | Share | Seats | NotedCommits

GroupRequest = wire.GroupRequest | Membership
CoordinatorRequest = wire.CoordinatorRequest | ForCoordinator
"""These two are of both protocols."""
Parking = wire.Heartbeat | Join | Sync
"""A coordinator holds these until it has news."""
