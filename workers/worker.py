"""A worker's event loop, and its round: drain the rings, append in order, sync once, answer."""

import asyncio
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ringbuf.layout import Descriptors
from ringbuf.spin import Spinner
from workers import catalog
from workers.api.board import Board, slot_of
from workers.api.control import Attach, Config, ControlSocket, Ready, finish_loading
from workers.api.data_directory import DataDirectory
from workers.api.link import WORKER_SIDE, Link
from workers.coordination.peers import Peers
from workers.coordinators import Coordinators
from workers.partitions.owned import OwnedPartitions
from workers.reporter import Reporter
from workers.requests import Requests
from workers.tier.service import Tiering
from workers.upkeep import Upkeep

if TYPE_CHECKING:
    from workers.cluster.service import Cluster

_THREADS = 4
_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, control: ControlSocket, config: Config, cluster: "Cluster | None") -> None:
        self._control = control
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(_crash)
        # Threads inherit the pin, and would then compete with the round for its CPU.
        self._loop.set_default_executor(
            ThreadPoolExecutor(
                _THREADS, initializer=os.sched_setaffinity, initargs=(0, config.cpus)
            )
        )
        settings = config.settings
        self._cluster = cluster
        self._tiering = None
        if cluster:
            self._owned: OwnedPartitions = cluster.owned
        else:
            topics = catalog.load(DataDirectory(settings.data_directory))
            self._owned = OwnedPartitions(settings, config.index, topics)
        if settings.tier_url:
            make_shelf = cluster.shelf if cluster else None
            self._tiering = Tiering(self._owned, settings, config.index, config.cpus, make_shelf)
        self._upkeep = Upkeep(self._owned, settings)
        self._coordinators = Coordinators(self._owned, cluster.peers if cluster else Peers())
        self._reporter = Reporter(
            Board(config.board),
            slot_of(config.index),
            self._owned,
            self._coordinators,
            self._tiering,
            cluster,
        )
        self._front: Requests | None = None
        self._spinner = Spinner()
        self._next_turn: asyncio.Handle | None = None
        self._stop = asyncio.Event()

    async def run(self) -> bool:
        """Serve until told to stop. Return whether all is synced."""
        self._owned.recover()
        await self._coordinators.load()
        finish_loading()
        self._loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        self._loop.add_reader(self._control.fileno(), self._on_control)
        self._control.send(Ready())
        parts = (self._upkeep, self._coordinators, self._reporter, self._cluster)
        chores = [asyncio.create_task(each.run()) for each in parts if each]
        for chore in chores:
            chore.add_done_callback(lambda task: task.cancelled() or task.result())
        if self._tiering:
            self._tiering.start()
        await self._stop.wait()
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        self._round()
        self._detach()
        synced = self._owned.close()
        if self._cluster:
            await self._cluster.stop()  # Its successors go on with the bucket.
        elif self._tiering:
            await self._tiering.finish()
        return synced

    def _on_control(self) -> None:
        message, descriptors = self._control.receive()
        self._detach()
        if isinstance(message, Attach):
            link = Link(Descriptors(*descriptors), WORKER_SIDE)
            self._front = Requests(
                link,
                self._owned,
                self._upkeep.cleaner,
                self._coordinators,
                self._cluster,
                self._config.settings,
                self._spinner,
                self._turn_soon,
            )
            self._loop.add_reader(link.channel.fileno(), self._on_bell)
            if self._cluster:
                self._cluster.attach(self._front.announce, message.url)
            elif self._config.index == 0:
                self._front.announce(self._owned.catalog)
            self._turn_soon()
        elif message is None:
            self._loop.remove_reader(self._control.fileno())
            self._stop.set()

    def _detach(self) -> None:
        if self._front:
            self._loop.remove_reader(self._front.channel.fileno())
            self._front.close()
            self._front = None

    def _round(self) -> None:
        if self._front:
            self._front.drain()
            self._owned.commit()

    def _on_bell(self) -> None:
        if self._front:
            if not self._next_turn:
                self._turn()
            self._front.channel.silence()
            self._turn_soon()

    def _turn_soon(self) -> None:
        self._next_turn = self._next_turn or self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Run a round if there is work. Then come again after the other tasks, or go to sleep."""
        self._next_turn = None
        if self._front is None:
            return
        channel = self._front.channel
        if channel.has_work():
            self._spinner.found_work()
            self._round()
            self._turn_soon()
        elif self._spinner.spin() or not channel.try_sleep():
            self._turn_soon()


def _crash(_: object, context: dict[str, Any]) -> None:
    """End at once: after a bug in a round, only recovery knows the state of the logs."""
    _log.critical("%s", context["message"], exc_info=context.get("exception"))
    os._exit(1)
