"""The router's loop: requests from the socket into the rings, and answers back."""

import logging
import select
import signal
import socket
import time

from broker.front.front import Front
from broker.front.keyring import Keyring
from broker.router.listener import Listener
from ringbuf.layout import Descriptors
from ringbuf.spin import Spinner
from workers.api.board import PULSE_SECONDS, ROUTER_SLOT, Board
from workers.api.control import (
    Attach,
    Config,
    ControlSocket,
    Detach,
    Keys,
    Ready,
    Serving,
    Update,
    finish_loading,
)
from workers.api.link import FRONT_SIDE, Link

_CONTROL_SECONDS = 0.01
"""How long a busy loop may go without looking at its other descriptors."""
_DRAIN_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Router:
    def __init__(self, control: ControlSocket, config: Config, keyring: Keyring | None) -> None:
        self._control = control
        self._board = Board(config.board)
        self._spinner = Spinner()
        self._listener = Listener(
            config.settings.listen,
            self._spinner.note_message,
            keyring.secret_key if keyring else None,
            lambda key: self._front.admits(key),
            bool(config.settings.cluster_etcd),
        )
        rights = keyring.rights() if keyring else None
        self._front: Front = Front(config.settings, self._board, rights, self._listener.deliver)
        self._gate_busy = self._listener.gate is not None
        self._poller = select.epoll()
        self._signals, self._clapper = socket.socketpair()
        self._announced = False
        self._stop_at: float | None = None
        self._polled_at = self._swept_at = 0.0

    def run(self) -> None:
        self._clapper.setblocking(False)
        signal.set_wakeup_fd(self._clapper.fileno())
        signal.signal(signal.SIGTERM, lambda *_: None)
        for source in (self._control, self._listener, self._listener.gate, self._signals):
            if source:
                self._poller.register(source.fileno(), select.EPOLLIN)
        finish_loading()
        self._control.send(Ready(self._listener.url))
        while self._stop_at is None or not (self._front.idle or time.monotonic() > self._stop_at):
            self._turn()
        self._listener.close()

    def _turn(self) -> None:
        front, worked = self._front, False
        for worker, link in front.links.items():
            if link.channel.has_work():
                front.receive(worker)
                worked = True
        if not self._announced and front.serving:
            self._announced = True
            self._control.send(Serving())
        wait = front.expire()
        # Last, because any send can swallow the edge that the socket's descriptor would show.
        worked |= self._listener.receive(front.submit)
        if worked:
            self._spinner.found_work()
        busy = worked or self._spinner.spin()
        if busy or not all(link.channel.try_sleep() for link in front.links.values()):
            if time.monotonic() - self._polled_at > _CONTROL_SECONDS:
                self._poll(0)
        else:
            chores_in = self._swept_at + PULSE_SECONDS - time.monotonic()
            self._poll(0 if self._gate_busy else max(0, min(wait, chores_in)))

    def _poll(self, seconds: float) -> None:
        ready = dict(self._poller.poll(seconds))
        for link in self._front.links.values():
            link.channel.stay_awake()
            if link.channel.fileno() in ready:
                link.channel.silence()
        if self._control.fileno() in ready:
            self._on_control()
        if self._signals.fileno() in ready:
            self._signals.recv(4096)
            self._drain()
        if (gate := self._listener.gate) and (self._gate_busy or gate.fileno() in ready):
            self._gate_busy = gate.answer()
        self._polled_at = time.monotonic()
        if self._polled_at - self._swept_at >= PULSE_SECONDS:
            self._swept_at = self._polled_at
            self._listener.sweep()
            self._front.mappings.drop_idle()
            report = self._front.report()
            report.refused_connections = gate.refused if gate else 0
            self._board.beat(ROUTER_SLOT)
            self._board.post(ROUTER_SLOT, report)

    def _on_control(self) -> None:
        message, descriptors = self._control.receive()
        if isinstance(message, Attach):
            link = Link(Descriptors(*descriptors), FRONT_SIDE)
            self._poller.register(link.channel.fileno(), select.EPOLLIN)
            self._front.attach(message.worker, link)
        elif isinstance(message, Detach) and message.worker:
            if old := self._front.links.get(message.worker.id):
                self._poller.unregister(old.channel.fileno())
            self._front.detach(message.worker)
        elif isinstance(message, Update):
            self._front.update(message.worker)
        elif isinstance(message, Keys):
            rights = Keyring.take(*descriptors).rights()
            self._front.set_rights(rights)
            _log.info("the allow-list is reloaded; keys: %d", len(rights))
        elif message is None:
            self._poller.unregister(self._control.fileno())
            self._drain()

    def _drain(self) -> None:
        self._stop_at = self._stop_at or time.monotonic() + _DRAIN_SECONDS
        self._front.drain()
