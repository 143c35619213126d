"""The batches on their way to the copyset of one open segment, and how far each member has got."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tailrace._errors import TailraceError
from tailrace._records.layout import BatchHeader
from workers.api.copies import Address
from workers.cluster.ports import Members, append_part

_LAG_SECONDS = 0.5
"""Without an ack, while another member has one. It holds only where waiting is no use."""
STALL_SECONDS = 3.0
"""Without an ack, whatever the others do."""
_DRAGGED_RELEASES = 10


@dataclass(slots=True)
class Batch:
    data: bytes
    header: BatchHeader
    offset: int
    end_offset: int
    acked_at: float | None = None
    """By the latest member to have done so."""


@dataclass
class _Member:
    address: Address
    synced_offset: int
    waited_seconds: float = 0.0


class Stream:
    """`on_release` is given batches in order, and `on_failure` a member and its error."""

    def __init__(
        self,
        members: Members,
        copyset: list[Address],
        offset: int,
        clock: Callable[[], float],
        on_release: Callable[[list[Batch]], None],
        on_failure: Callable[[str, TailraceError], None],
    ) -> None:
        self.copyset = [address.directory for address in copyset]
        self.unreleased: deque[Batch] = deque()
        self._transport = members
        self._members = [_Member(address, offset) for address in copyset]
        self._clock = clock
        self._on_release = on_release
        self._on_failure = on_failure
        self._stopped = False
        self._sample_from = offset
        self._drags: deque[tuple[str, float]] = deque(maxlen=_DRAGGED_RELEASES)
        """For the last releases: which member they waited for alone, and how long."""

    def send(self, batch: Batch) -> None:
        batch.acked_at = None
        self.unreleased.append(batch)
        for member in self._members:
            on_reply = functools.partial(self._on_reply, member, batch)
            self._transport.append(append_part(member.address, batch.offset), batch.data, on_reply)

    def stop(self) -> deque[Batch]:
        """★ For good: the segment is about to be closed where it ends now. Return the rest."""
        self._stopped = True
        return self.unreleased

    def _on_reply(self, member: _Member, batch: Batch, error: TailraceError | None) -> None:
        if self._stopped:
            return
        if error:
            self._on_failure(member.address.directory, error)
            return
        now = self._clock()
        member.synced_offset = max(member.synced_offset, batch.end_offset)
        member.waited_seconds = 0.0
        alone_since, batch.acked_at = batch.acked_at, now
        point = min(each.synced_offset for each in self._members)  # ★ Every member.
        released = []
        while self.unreleased and self.unreleased[0].end_offset <= point:
            released.append(self.unreleased.popleft())
        if released:
            if batch.offset >= self._sample_from:  # One hiccup delays all that is on its way.
                self._drags.append((member.address.directory, now - (alone_since or now)))
                self._sample_from = (self.unreleased or released)[-1].end_offset
            self._on_release(released)

    def tick(self, seconds: float, is_hopeless: Callable[[str], bool]) -> list[str]:
        """Return the members that lag. Ticks are counted, so that a pause here blames nobody."""
        ahead = max(member.synced_offset for member in self._members)
        lagging = []
        for member in self._members:
            if self.unreleased and member.synced_offset < self.unreleased[-1].end_offset:
                member.waited_seconds += seconds
                hasty = member.synced_offset < ahead and is_hopeless(member.address.directory)
                patience = _LAG_SECONDS if hasty else STALL_SECONDS
                if member.waited_seconds >= patience:
                    lagging.append(member.address.directory)
        return lagging

    def dragging(self, seconds: float) -> list[str]:
        """The member for which each of the last releases has waited that long, if there is one."""
        last = {directory if drag > seconds else "" for directory, drag in self._drags}
        return list(last - {""}) if len(last) == 1 and len(self._drags) == _DRAGGED_RELEASES else []
