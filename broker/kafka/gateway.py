"""The gateway's event loop: its connections, its rings, and the bounds on what clients hold."""

import asyncio
import logging
import math
import signal
import socket
import ssl
import time
from collections import Counter

from broker.front.keyring import Keyring
from broker.front.station import Station
from broker.kafka import apis, tls
from broker.kafka.caller import Caller, deliver
from broker.kafka.connection import Connection
from broker.kafka.dialogue import Dialogue
from ringbuf.channel import Channel
from tailrace._errors import AuthenticationError, InvalidSettingError, ProtocolError, TailraceError
from tailrace._limits import MIB
from workers.api.board import GATEWAY_SLOT, PULSE_SECONDS
from workers.api.control import Config, ControlSocket, Ready, finish_loading

MAX_CONNECTIONS = 10_000
LOGIN_SECONDS = 10.0
STUCK_SECONDS = 60.0
"""How long a client may leave a request half sent, or an answer unread."""
STUCK_BYTES, CROWDED_SECONDS = 64 * MIB, 1.0
"""While such clients hold more than that in all, they get only this long."""
_BACKLOG = 1024
_COMPLAINTS_PER_PULSE = 5
_STEP_SECONDS = 0.01
_log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, control: ControlSocket, config: Config, keyring: Keyring | None) -> None:
        self._control = control
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._station = Station(control, config, GATEWAY_SLOT, keyring, deliver, self._watch)
        self._front = self._station.front
        self._tls = tls.load_context(config.settings)
        self._connections: set[Connection] = set()
        self._calls = Counter({api.name: 0 for api in apis.APIS.values()})
        self._refused = self._complaints = 0
        self._next_turn: asyncio.Handle | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._stop = asyncio.Event()

    async def run(self) -> None:
        self._loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        self._loop.add_reader(self._control.fileno(), self._on_control)
        finish_loading()
        self._control.send(Ready())
        self._pulse()
        # Clients queue meanwhile. It does not wait long for a worker that is down.
        patience = time.monotonic() + PULSE_SECONDS
        while not (self._front.serving or self._stop.is_set() or time.monotonic() > patience):
            await asyncio.sleep(_STEP_SECONDS)
        if self._tls:
            self._tls.sni_callback = self._present_certificate
        server = await self._loop.create_server(
            lambda: Connection(self),
            sock=socket.socket(fileno=self._config.kafka_socket),
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=LOGIN_SECONDS if self._tls else None,
        )
        await self._stop.wait()
        server.close()
        self._station.drain()
        while not self._station.finished:
            await asyncio.sleep(_STEP_SECONDS)
        await asyncio.sleep(_STEP_SECONDS)  # For the last answers to be written.
        for connection in list(self._connections):
            connection.hang_up(None, flush=True)

    def _present_certificate(self, client: ssl.SSLObject, *_: object) -> None:
        assert self._tls
        client.context = self._tls

    # The supervisor and the workers

    def _on_control(self) -> None:
        keyring = self._station.keyring
        if not self._station.hear_supervisor():
            self._loop.remove_reader(self._control.fileno())
            self._stop.set()
        if self._station.keyring is not keyring:
            self._after_reload()
        self._turn_soon()

    def _after_reload(self) -> None:
        for connection in list(self._connections):
            if (key := connection.dialogue.caller.key) and not self._front.admits(key):
                connection.hang_up(AuthenticationError("its password has left the allow-list"))
        try:
            self._tls = tls.load_context(self._config.settings)
        except InvalidSettingError as error:
            _log.error("keeping the certificate as it was: %s", error)

    def _watch(self, channel: Channel, wanted: bool) -> None:
        if wanted:
            self._loop.add_reader(channel.fileno(), self._on_bell, channel)
        else:
            self._loop.remove_reader(channel.fileno())

    def _on_bell(self, channel: Channel) -> None:
        channel.silence()
        if not self._next_turn:
            self._turn()

    def _turn_soon(self) -> None:
        self._next_turn = self._next_turn or self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._next_turn = None
        self._station.take_answers()
        if self._expiry:
            self._expiry.cancel()
        wait = self._front.expire()
        self._expiry = self._loop.call_later(wait, self._turn_soon) if wait < math.inf else None
        if not self._station.try_sleep():
            self._turn_soon()

    def _after_submit(self) -> None:
        """It sleeps on the rings already, but not for room in them, nor until a deadline."""
        if not self._front.restful:
            self._turn_soon()

    def _pulse(self) -> None:
        self._loop.call_later(PULSE_SECONDS, self._pulse)
        self._sweep()
        report = self._front.report()
        report.requests, report.connections = self._calls, len(self._connections)
        report.refused_connections, self._complaints = self._refused, 0
        self._station.pulse(report)

    # Connections

    def admit(self, connection: Connection, hosts: tuple[str, str]) -> Dialogue | None:
        if len(self._connections) >= MAX_CONNECTIONS:
            self._refused += 1
            return None
        self._connections.add(connection)
        caller = Caller(self._station, self._config.settings, self._after_submit, hosts)
        return Dialogue(caller, self._calls)

    def release(self, connection: Connection) -> None:
        self._connections.discard(connection)

    def complain(self, connection: Connection, error: TailraceError) -> None:
        self._refused += isinstance(error, AuthenticationError)
        self._complaints += 1
        if self._complaints <= _COMPLAINTS_PER_PULSE:
            _log.warning("closing a connection from %s: %s", connection.dialogue.caller.host, error)

    @property
    def congested(self) -> bool:
        return any(map(self._front.is_congested, self._front.links))

    def _sweep(self) -> None:
        held = {each: size for each in self._connections if (size := each.stuck_bytes())}
        patience = CROWDED_SECONDS if sum(held.values()) > STUCK_BYTES else STUCK_SECONDS
        now = time.monotonic()
        for each in list(self._connections):
            if each in held and now - each.moved_at >= patience:
                each.hang_up(ProtocolError("it has stopped in a request, or does not read"))
            elif not each.dialogue.admitted and now - each.opened_at > LOGIN_SECONDS:
                each.hang_up(
                    AuthenticationError(f"it has not logged in within {LOGIN_SECONDS:g} s")
                )
