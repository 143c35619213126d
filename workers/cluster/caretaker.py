"""Decides when a worker's logs are tidied and repaired, and tells which of them are in trouble."""

import asyncio
import contextlib
import logging

from tailrace._errors import TailraceError
from tailrace._values import LogProblem
from workers.api.link import LogsSummary
from workers.api.settings import BrokerSettings
from workers.cluster.owned import ClusterPartitions, Post
from workers.cluster.ports import Ports
from workers.pacing import Pacer

_TURN_SECONDS = 0.25
_LOOK_SECONDS = 10.0
_TIDIED_AT_ONCE = 8
_MAX_PROBLEMS = 1000
_log = logging.getLogger(__name__)


class Caretaker:
    def __init__(self, settings: BrokerSettings, ports: Ports, owned: ClusterPartitions) -> None:
        self.repaired_bytes = 0
        self._bytes_per_second = settings.cluster_repair_bytes_per_second / settings.workers
        self._ports = ports
        self._owned = owned
        self._untidy: dict[Post, None] = {}
        self._tidying: dict[Post, asyncio.Task[None]] = {}
        self._broken: dict[Post, None] = {}
        """Those that may need a repair, in turn."""
        self._mending: Post | None = None
        self._wake = asyncio.Event()
        owned.on_listing = self._note
        owned.on_catalog.append(self._note_all)

    async def pace(self, size: int) -> None:
        self.repaired_bytes += size
        await asyncio.sleep(size / self._bytes_per_second)

    def _note(self, post: Post) -> None:
        self._untidy[post] = None
        self._wake.set()

    def _note_all(self) -> None:
        for post in self._owned.posts.values():
            self._note(post)

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            await asyncio.gather(self._watch(), self._tidy_often(), self._mend())
        finally:
            for task in self._tidying.values():
                task.cancel()

    async def _watch(self) -> None:
        """Every log is looked at when any node's standing changes, and else now and then."""
        fleet, clock = self._ports.fleet, asyncio.get_running_loop().time
        seen, looked_at = None, clock()
        while True:
            await asyncio.sleep(_TURN_SECONDS)
            if (standing := fleet.standing()) != seen or clock() - looked_at >= _LOOK_SECONDS:
                seen, looked_at = standing, clock()
                self._note_all()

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
