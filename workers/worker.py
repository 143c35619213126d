"""A worker's event loop, and its round: drain the rings, append in order, sync once, answer."""

import asyncio
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ringbuf.channel import Channel
from ringbuf.layout import Descriptors
from ringbuf.spin import Spinner
from workers import catalog
from workers.api.board import Board, slot_of
from workers.api.control import (
    Attach,
    Config,
    ControlSocket,
    Detach,
    FrontName,
    Ready,
    finish_loading,
)
from workers.api.data_directory import DataDirectory
from workers.api.link import NO_TICKET, WORKER_SIDE, Body, Link
from workers.coordination.peers import Peers
from workers.coordinators import Coordinators
from workers.partitions.owned import OwnedPartitions
from workers.reporter import Reporter
from workers.requests import Requests
from workers.tasks import spawn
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
        self._fronts: dict[FrontName, Requests] = {}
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
        chores = [spawn(each.run()) for each in parts if each]
        if self._tiering:
            self._tiering.start()
        await self._stop.wait()
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        self._round()
        for name in list(self._fronts):
            self._detach(name)
        synced = self._owned.close()
        if self._cluster:
            await self._cluster.stop()  # Its successors go on with the bucket.
        elif self._tiering:
            await self._tiering.finish()
        return synced

    def _on_control(self) -> None:
        message, descriptors = self._control.receive()
        if isinstance(message, Attach):
            self._detach(message.front)
            self._attach(message, Link(Descriptors(*descriptors), WORKER_SIDE))
        elif isinstance(message, Detach) and isinstance(message.peer, str):
            self._detach(message.peer)
        elif message is None:
            self._loop.remove_reader(self._control.fileno())
            self._stop.set()

    def _attach(self, message: Attach, link: Link) -> None:
        front = self._fronts[message.front] = Requests(
            link,
            self._owned,
            self._upkeep.cleaner,
            self._coordinators,
            self._cluster,
            self._config.settings,
            self._spinner,
            self._turn_soon,
            self._announce,
        )
        self._loop.add_reader(link.channel.fileno(), self._on_bell, link.channel)
        if message.front == "router":
            self._coordinators.peers.attach(front.send)
        if self._cluster:
            self._cluster.attach(self._announce, message.url if message.front == "router" else None)
        elif self._config.index == 0:
            front.send(NO_TICKET, self._owned.catalog)
        self._turn_soon()

    def _detach(self, name: FrontName) -> None:
        if front := self._fronts.pop(name, None):
            self._loop.remove_reader(front.channel.fileno())
            front.close()
            if name == "router":
                self._coordinators.peers.detach()

    def _announce(self, body: Body) -> None:
        for front in self._fronts.values():
            front.send(NO_TICKET, body)

    def _round(self) -> None:
        for front in self._fronts.values():
            front.drain()
        self._owned.commit()

    def _on_bell(self, channel: Channel) -> None:
        if not self._next_turn:
            self._turn()
        channel.silence()
        self._turn_soon()

    def _turn_soon(self) -> None:
        self._next_turn = self._next_turn or self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Run a round if there is work. Then come again after the other tasks, or go to sleep."""
        self._next_turn = None
        fronts = self._fronts.values()
        for front in fronts:
            if front.channel.has_work():
                self._spinner.found_work()
                self._round()
                self._turn_soon()
                return
        if self._spinner.spin() or not all(front.channel.try_sleep() for front in fronts):
            self._turn_soon()


def _crash(_: object, context: dict[str, Any]) -> None:
    """End at once: after a bug in a round, only recovery knows the state of the logs."""
    _log.critical("%s", context["message"], exc_info=context.get("exception"))
    os._exit(1)
