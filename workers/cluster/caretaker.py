"""What a worker does unasked in a cluster: it tidies and repairs its logs, and drops old copies."""

import asyncio
import contextlib
import logging

import msgspec

from tailrace._errors import TailraceError
from tailrace._values import LogProblem
from workers.api.link import LogsSummary
from workers.api.settings import BrokerSettings
from workers.cluster.copies import Copies
from workers.cluster.documents import Charter, Log, Placed
from workers.cluster.member import Member
from workers.cluster.owned import ClusterPartitions, Post
from workers.cluster.ports import Ports, Transaction
from workers.pacing import Pacer

_TURN_SECONDS = 0.25
_LOOK_SECONDS, _SWEEP_SECONDS = 10.0, 3600.0
_TIDIED_AT_ONCE = 8
_MAX_PROBLEMS = 1000
_log = logging.getLogger(__name__)


class Caretaker:
    def __init__(
        self,
        settings: BrokerSettings,
        ports: Ports,
        owned: ClusterPartitions,
        member: Member,
        copies: Copies,
        cluster_id: str,
    ) -> None:
        self.repaired_bytes = 0
        self._bytes_per_second = settings.cluster_repair_bytes_per_second / settings.workers
        self._ports = ports
        self._owned = owned
        self._member = member
        self._copies = copies
        self._cluster_id = cluster_id
        self._untidy: dict[Post, None] = {}
        self._tidying: dict[Post, asyncio.Task[None]] = {}
        self._broken: dict[Post, None] = {}
        """Those that may need a repair, in turn."""
        self._mending: Post | None = None
        self._wake = asyncio.Event()
        self._sweep_at = 0.0
        owned.on_listing = self._note
        owned.on_catalog.append(self._on_catalog)
        self._topic_ids: set[int] = set()

    async def pace(self, size: int) -> None:
        self.repaired_bytes += size
        await asyncio.sleep(size / self._bytes_per_second)

    def _note(self, post: Post) -> None:
        self._untidy[post] = None
        self._wake.set()

    def _on_catalog(self) -> None:
        before, self._topic_ids = (
            self._topic_ids,
            {t.id for t in self._owned.catalog.topics.values()},
        )
        if before - self._topic_ids:
            self._drop_deleted()
        for post in self._owned.posts.values():
            self._note(post)

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            await asyncio.gather(self._watch(), self._tidy_often(), self._mend(), self._sweep())
        finally:
            for task in self._tidying.values():
                task.cancel()

    # As a sequencer

    async def _watch(self) -> None:
        """Every log is looked at when any node's standing changes, and else now and then."""
        fleet, clock = self._ports.fleet, asyncio.get_running_loop().time
        seen, looked_at = None, clock()
        while True:
            await asyncio.sleep(_TURN_SECONDS)
            if (standing := fleet.standing()) != seen or clock() - looked_at >= _LOOK_SECONDS:
                seen, looked_at = standing, clock()
                for post in self._owned.posts.values():
                    self._note(post)

    async def _tidy_often(self) -> None:
        pacer = Pacer()
        while True:
            await self._wake.wait()
            self._wake.clear()
            for post in list(self._untidy) if self._ports.store.in_touch else ():
                if len(self._tidying) >= _TIDIED_AT_ONCE:
                    break
                if post not in self._tidying and post is not self._mending:
                    del self._untidy[post]
                    if post.repair and post.listing and post.listing.by_id:
                        task = self._tidying[post] = asyncio.create_task(self._tidy(post))
                        task.add_done_callback(lambda task: task.cancelled() or task.result())
                    await pacer.breathe()

    async def _tidy(self, post: Post) -> None:
        try:
            if repair := post.repair:
                with contextlib.suppress(TailraceError):  # The next look tries again.
                    await repair.tidy()
                if repair.has_work():
                    self._broken[post] = None
                if repair.unchecked:
                    await asyncio.sleep(_TURN_SECONDS)
                    self._untidy[post] = None
        finally:
            del self._tidying[post]
            self._wake.set()

    async def _mend(self) -> None:
        while True:
            post = next((each for each in self._broken if each not in self._tidying), None)
            if post is None:
                await asyncio.sleep(_TURN_SECONDS)
                continue
            del self._broken[post]
            self._mending = post
            try:
                if post.repair:
                    await post.repair.mend()
                    self._note(post)
            except TailraceError as error:
                _log.warning("a repair has to wait: %s", error)
            finally:
                self._mending = None
                self._wake.set()
            await asyncio.sleep(0)

    async def summary(self) -> LogsSummary:
        found, pacer = LogsSummary(), Pacer()
        for post in list(self._owned.posts.values()):
            found.logs += 1
            for segment in post.listing.by_id.values() if post.listing else ():
                for directory in segment.info.copies:
                    found.copies[directory] = found.copies.get(directory, 0) + 1
            if problem := self._problem(post):
                found.waiting += problem.state == "waiting"
                found.under_replicated += problem.state == "under-replicated"
                if len(found.problems) < _MAX_PROBLEMS:
                    found.problems.append(problem)
            await pacer.breathe()
        return found

    def _problem(self, post: Post) -> LogProblem | None:
        where = post.part.topic, post.part.partition
        sequencer, repair = post.sequencer, post.repair
        try:
            self._owned.get(post.part)
        except TailraceError as error:
            return LogProblem(*where, "waiting", str(error))
        if not (sequencer and repair):
            return None
        if sequencer.trouble:
            return LogProblem(*where, "waiting", str(sequencer.trouble))
        replicas = sequencer.settings.replicas
        counts = [(repair.reachable_copies(each), each.info) for each in repair.needed()]
        for count, info in counts:
            if not count and (silent := sequencer.reader.silent_sources(info)):
                cause = sequencer.reader.waiting_for(silent, f"offset {info.base_offset}")
                return LogProblem(*where, "waiting", str(cause))
        if short := [count for count, _ in counts if count < replicas]:
            detail = (
                f"{len(short)} of its segments have as few as {min(short)} of {replicas} copies"
            )
            return LogProblem(*where, "under-replicated", detail)
        return None

    # As a member

    def _drop_deleted(self) -> None:
        """A topic's id is never used again, so this needs no read."""
        catalog = self._owned.catalog
        ids = {topic.id for topic in catalog.with_internal().values()}
        for log in self._copies.logs() | self._copies.known_logs():
            if log.topic_id not in ids and log.topic_id <= catalog.version:
                with contextlib.suppress(TailraceError):
                    self._copies.drop_log(log)
                self._member.forget(log)

    async def _sweep(self) -> None:
        member, clock = self._member, asyncio.get_running_loop().time
        while True:
            if clock() >= self._sweep_at:
                self._sweep_at = clock() + _SWEEP_SECONDS
                self._drop_deleted()
                names = {t.id: name for name, t in self._owned.catalog.with_internal().items()}
                member.doubtful.update(
                    log
                    for log in self._copies.logs()
                    if log.topic_id in names
                    and self._owned.owns(names[log.topic_id], log.partition)
                )
            for log in list(member.doubtful):
                member.doubtful.discard(log)
                try:
                    done = await self._sweep_log(log)
                except TailraceError:
                    member.doubtful.add(log)
                    break
                if not done:
                    member.doubtful.add(log)
            await asyncio.sleep(4 * _TURN_SECONDS)

    async def _sweep_log(self, log: Log) -> bool:
        keys, decode = self._ports.keys, msgspec.json.decode
        _, revision, found = await self._ports.store.transact(
            Transaction(reads=[keys.charter, keys.segments(log)])
        )
        charter = found.pop(keys.charter, None)
        if charter is None or decode(charter.value, type=Charter).id != self._cluster_id:
            return True  # An etcd that has lost its keys lists nothing.
        infos = (decode(stored.value, type=Placed) for stored in found.values())
        listed = [info.id for info in infos if self._ports.fleet.own in info.copies]
        return self._member.sweep(log, listed, revision)
