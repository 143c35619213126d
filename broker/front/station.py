"""A front as a process: what it hears from the supervisor and the workers, and what it reports."""

import logging
import time
from collections.abc import Callable

from broker.front.account import Deliver
from broker.front.front import Front
from broker.front.keyring import Keyring
from ringbuf.channel import Channel
from ringbuf.layout import Descriptors
from workers.api.board import Board
from workers.api.control import Attach, Config, ControlSocket, Detach, Keys, Serving, Update
from workers.api.link import FRONT_SIDE, Link
from workers.api.reports import FrontReport

_DRAIN_SECONDS = 5.0
_log = logging.getLogger(__name__)


def first_keyring(control: ControlSocket, config: Config) -> Keyring | None:
    """A secured broker's front gets this before all else."""
    if not config.settings.secret_key_file:
        return None
    message, descriptors = control.receive()
    if not isinstance(message, Keys):
        raise SystemExit(1)
    return Keyring.take(*descriptors)


class Station:
    """`watch(channel, wanted)` is told of each channel to sleep on, and of its end."""

    def __init__(
        self,
        control: ControlSocket,
        config: Config,
        slot: int,
        keyring: Keyring | None,
        deliver: Deliver,
        watch: Callable[[Channel, bool], None],
    ) -> None:
        self.keyring = keyring
        self._control = control
        self._board = Board(config.board)
        self._slot = slot
        self._watch = watch
        rights = keyring.rights() if keyring else None
        self.front = Front(config.settings, self._board, rights, deliver)
        self._announced = False
        self._stop_at: float | None = None

    def take_answers(self) -> bool:
        """Return whether there were any."""
        front, worked = self.front, False
        for worker, link in front.links.items():
            if link.channel.has_work():
                front.receive(worker)
                worked = True
        if not self._announced and front.serving:
            self._announced = True
            self._control.send(Serving())
        return worked

    def try_sleep(self) -> bool:
        return all(link.channel.try_sleep() for link in self.front.links.values())

    def pulse(self, report: FrontReport) -> None:
        self.front.mappings.drop_idle()
        self._board.beat(self._slot)
        self._board.post(self._slot, report)

    def hear_supervisor(self) -> bool:
        """Take one message. Return False if the supervisor has gone."""
        message, descriptors = self._control.receive()
        if isinstance(message, Attach):
            link = Link(Descriptors(*descriptors), FRONT_SIDE)
            self._watch(link.channel, True)
            self.front.attach(message.worker, link)
        elif isinstance(message, Detach) and not isinstance(message.peer, str):
            if old := self.front.links.get(message.peer.id):
                self._watch(old.channel, False)
            self.front.detach(message.peer)
        elif isinstance(message, Update):
            self.front.update(message.worker)
        elif isinstance(message, Keys):
            self.keyring = Keyring.take(*descriptors)
            self.front.set_rights(self.keyring.rights())
            _log.info("the allow-list is reloaded; keys: %d", len(self.keyring.grants))
        elif message is None:
            self.drain()
        return message is not None

    def drain(self) -> None:
        self._stop_at = self._stop_at or time.monotonic() + _DRAIN_SECONDS
        self.front.drain()

    @property
    def finished(self) -> bool:
        return self._stop_at is not None and (self.front.idle or time.monotonic() > self._stop_at)
