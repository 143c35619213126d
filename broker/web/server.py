"""Runs uvicorn on the supervisor's socket, and keeps in touch with the supervisor."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from tailrace._protocol.errors import InvalidSettingError, OverloadedError
from tailrace.broker.front import tls
from tailrace.broker.web import limits
from tailrace.broker.web.app import make_app
from tailrace.broker.web.call import json_response
from tailrace.broker.web.failures import failure_of
from tailrace.broker.web.logins import Logins
from tailrace.workers.api.board import PULSE_SECONDS, Board, web_slot
from tailrace.workers.api.control import Config, ControlSocket, KeyUpdate, Ready, finish_loading
from tailrace.workers.api.keyring import Keyring
from tailrace.workers.api.reports import FrontReport

_DRAIN_SECONDS, _TICKS_PER_SECOND = 5, 10
_log = logging.getLogger(__name__)


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    error = OverloadedError(f"a server has at most {limits.MAX_CONNECTIONS:,} connections")
    status, failure = failure_of(error)
    response = json_response(failure, status)
    response.headers["connection"] = "close"
    await response(scope, receive, send)


class _HttpConnection(H11Protocol):
    """Parses with h11, since the other parser puts no limit on a request's head.

    uvicorn's own limit on connections would also refuse the requests of those that came first.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"transport": transport}  # For `Outlet`.
        if (excess := len(self.connections) - limits.MAX_CONNECTIONS) > limits.MAX_REFUSED:
            transport.abort()
        elif excess > 0:
            self.app = _refuse


class HttpServer(uvicorn.Server):
    """Holds its connections to the limits on their number, their heads and their time."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=limits.STUCK_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            h11_max_incomplete_event_size=limits.MAX_HEAD_BYTES,
        )
        config.load()
        super().__init__(config)
        self._idle_since: dict[tuple[Any, object], float] = {}

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave Ctrl-C to the supervisor, which stops its children in order."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            # Connections inherit this, so the kernel closes one whose client has stopped reading.
            stuck_ms = round(limits.STUCK_SECONDS * 1000)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stuck_ms)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._drop_stuck()
        return await super().on_tick(counter)

    def _drop_stuck(self) -> None:
        """Close the connections that take too long over a request's head. uvicorn never would."""
        now, connections = time.monotonic(), list[Any](self.server_state.connections)
        idle = ((c, c.cycle) for c in connections if not c.cycle or c.cycle.response_complete)
        self._idle_since = {each: self._idle_since.get(each, now) for each in idle}
        for (connection, _), since in self._idle_since.items():
            if (
                now - since > limits.STUCK_SECONDS
                and not connection.transport.get_write_buffer_size()
            ):
                connection.transport.abort()


async def serve(control: ControlSocket, config: Config) -> None:
    def stop() -> None:
        server.should_exit = True
        logins.end_waits()

    def on_control() -> None:
        message, descriptors = control.receive()
        if isinstance(message, KeyUpdate):
            logins.adopt(Keyring.take(*descriptors))
        elif message is None:
            loop.remove_reader(control.fileno())
            stop()

    def reload_certificate() -> None:
        try:
            if context and tls.load_context(settings, "http"):
                context.load_cert_chain(
                    str(settings.http_tls_cert_file), settings.http_tls_key_file
                )
        except (InvalidSettingError, OSError) as error:
            _log.error("keeping the certificate as it was: %s", error)

    def pulse() -> None:
        loop.call_later(PULSE_SECONDS, pulse)
        board, slot = Board(config.board), web_slot(settings.workers)
        board.beat(slot)
        board.post(slot, FrontReport(time.monotonic(), time.process_time()))

    settings, loop = config.settings, asyncio.get_running_loop()
    logins = Logins(settings, control.receive_keyring(settings))
    server = HttpServer(make_app(settings, logins))
    server.config.ssl = context = tls.load_context(settings, "http")
    loop.add_signal_handler(signal.SIGTERM, stop)
    loop.add_signal_handler(signal.SIGHUP, reload_certificate)
    loop.add_reader(control.fileno(), on_control)
    finish_loading()
    control.send(Ready())
    pulse()
    await server.serve([socket.socket(fileno=config.listening_socket)])
    await logins.close()
