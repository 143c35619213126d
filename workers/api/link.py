"""The messages between a front and a worker, over one shared-memory channel.

    header length u32 | msgpack [ticket, body, payloads] | the bytes of the payloads

`payloads` gives the length of each payload that follows, or an extent that stands for one.

A worker calls another through its front, with a `PeerRequest` under a ticket of its own. Those are
no part of the wire protocol, so no client can send one. In a cluster they also go to other nodes'
routers, which take them only from a connection that has the cluster's key.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Literal

import msgspec

from ringbuf.channel import Channel
from ringbuf.layout import Descriptors
from tailrace import _wire as wire
from tailrace._errors import InvalidArgumentError
from tailrace._values import LogProblem
from workers.api import kafka
from workers.api.copies import AppendCopies, CopyReply, CopyRequest, Probe
from workers.api.extents import Extent
from workers.api.roster import Roster
from workers.api.topics import Catalog

FRONT_SIDE, WORKER_SIDE = 0, 1
NO_TICKET = 0


class Hurry(wire.Body, tag="hurry"):
    """Tells a worker to answer the fetch or the heartbeat with this ticket now."""


class Usage(wire.Body, tag="usage"):
    """A worker's answer to `GetInfo`."""

    log_bytes: int


class Admit(wire.Body, tag="admit"):
    """Lets partitions take a transaction's batches. Answered with `Produced`."""

    parts: list[wire.Part]
    producer: wire.ProducerId
    alias: int | None = None
    """The producer id that its batches will have instead."""


class WriteMarkers(wire.Body, tag="write_markers"):
    """Ends a transaction in partitions. Answered with `Produced`."""

    parts: list[wire.Part]
    producer: wire.ProducerId
    commit: bool


class Inquire(wire.Body, tag="inquire"):
    """Asks the coordinator about a transaction that is open in a partition."""

    producer: wire.ProducerId


class Verdict(wire.Body, tag="verdict"):
    commit: bool | None
    """None while the coordinator has it in hand."""


class Relayed(wire.Body, tag="relayed"):
    """A client's request, for the node that has its coordinator. It goes no further."""

    request: kafka.CoordinatorRequest | wire.ListRequest
    topic: str
    partition: int


class ListLogs(wire.Body, tag="list_logs"):
    pass


class LogsSummary(msgspec.Struct):
    """Of the logs whose sequencer is one worker."""

    logs: int = 0
    under_replicated: int = 0
    waiting: int = 0
    problems: list[LogProblem] = []
    copies: dict[str, int] = {}
    """How many each directory is listed for."""


class Logs(wire.Body, tag="logs"):
    found: list[LogsSummary]


class CopiesChanged(wire.Body, tag="copies_changed"):
    """Tells a front that a copy has been found damaged."""


PeerRequest = (
    Admit | WriteMarkers | Inquire | Relayed | ListLogs | AppendCopies | CopyRequest | Probe
)
Request = wire.Request | kafka.Request | PeerRequest
Reply = wire.Reply | kafka.Reply | Verdict | Logs | CopyReply
Body = Request | Reply | Catalog | Roster | Hurry | Usage | CopiesChanged
Message = tuple[int, Body, list[memoryview | Extent]]

_LENGTH = struct.Struct("=I")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, Body, list[int | Extent]]).decode

# The headers between nodes.
_requests = msgspec.msgpack.Decoder(tuple[Literal[1], wire.Natural, Request])
_replies = msgspec.msgpack.Decoder(tuple[Literal[1], int, Reply])
decode_request = functools.partial(wire.decode_request, decode=_requests.decode)
decode_reply = functools.partial(wire.decode_reply, decode=_replies.decode)


def check(request: Request) -> None:
    """For a request that no decoder has seen yet: a worker takes all in its ring to be valid."""
    try:
        _decode(_encode((NO_TICKET, request, ())))
    except msgspec.ValidationError as cause:
        raise InvalidArgumentError(str(cause)) from None


class Link:
    def __init__(self, descriptors: Descriptors, side: int) -> None:
        self.channel = Channel(descriptors, side)

    def send(self, ticket: int, body: Body, payloads: Sequence[wire.Payload | Extent] = ()) -> None:
        listed = [each if isinstance(each, Extent) else len(each) for each in payloads]
        header = _encode((ticket, body, listed))
        inline = [each for each in payloads if not isinstance(each, Extent)]
        self.channel.send([_LENGTH.pack(len(header)) + header, *inline])

    def receive(self) -> list[Message]:
        """Return what has arrived. Payloads lie in the ring, until `channel.release()`."""
        messages: list[Message] = []
        for raw in self.channel.receive():
            at = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
            ticket, body, listed = _decode(raw[_LENGTH.size : at])
            payloads: list[memoryview | Extent] = []
            for each in listed:
                if isinstance(each, Extent):
                    payloads.append(each)
                else:
                    payloads.append(raw[at : at + each])
                    at += each
            messages.append((ticket, body, payloads))
        return messages
