"""The router's loop: requests from the socket into the rings, and answers back."""

import select
import signal
import socket
import time

from broker.front.keyring import Keyring
from broker.front.station import Station
from broker.router.listener import Listener
from ringbuf.channel import Channel
from ringbuf.spin import Spinner
from workers.api.board import PULSE_SECONDS, ROUTER_SLOT
from workers.api.control import Config, ControlSocket, Ready, finish_loading

_CONTROL_SECONDS = 0.01
"""How long a busy loop may go without looking at its other descriptors."""


class Router:
    def __init__(self, control: ControlSocket, config: Config, keyring: Keyring | None) -> None:
        self._control = control
        self._spinner = Spinner()
        self._listener = listener = Listener(
            config.settings.listen,
            self._spinner.note_message,
            keyring.secret_key if keyring else None,
            lambda key: self._station.front.admits(key),
            bool(config.settings.cluster_etcd),
        )
        self._station: Station = Station(
            control, config, ROUTER_SLOT, keyring, listener.deliver, self._watch
        )
        self._front = self._station.front
        self._gate_busy = listener.gate is not None
        self._poller = select.epoll()
        self._signals, self._clapper = socket.socketpair()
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
        while not self._station.finished:
            self._turn()
        self._listener.close()

    def _watch(self, channel: Channel, wanted: bool) -> None:
        if wanted:
            self._poller.register(channel.fileno(), select.EPOLLIN)
        else:
            self._poller.unregister(channel.fileno())

    def _turn(self) -> None:
        worked = self._station.take_answers()
        wait = self._front.expire()
        # Last, because any send can swallow the edge that the socket's descriptor would show.
        worked |= self._listener.receive(self._front.submit)
        if worked:
            self._spinner.found_work()
        busy = worked or self._spinner.spin()
        if busy or not self._station.try_sleep():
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
        if self._control.fileno() in ready and not self._station.hear_supervisor():
            self._poller.unregister(self._control.fileno())
        if self._signals.fileno() in ready:
            self._signals.recv(4096)
            self._station.drain()
        if (gate := self._listener.gate) and (self._gate_busy or gate.fileno() in ready):
            self._gate_busy = gate.answer()
        self._polled_at = time.monotonic()
        if self._polled_at - self._swept_at >= PULSE_SECONDS:
            self._swept_at = self._polled_at
            self._listener.sweep()
            report = self._front.report()
            report.refused_connections = gate.refused if gate else 0
            self._station.pulse(report)
