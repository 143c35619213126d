"""Writes to a streaming response without a task. ASGI has no call for that."""

import asyncio

from starlette.types import Scope


class Outlet:
    """Use it only between two parts of a body that has no stated length. `HttpServer` gives
    each request its connection.
    """

    def __init__(self, scope: Scope) -> None:
        self._transport: asyncio.Transport = scope["state"]["transport"]
        self._is_chunked = scope["http_version"] >= "1.1"

    def is_clear(self) -> bool:
        """Whether the connection is open, and the kernel has taken all that was written."""
        return not (self._transport.is_closing() or self._transport.get_write_buffer_size())

    def write(self, data: bytes) -> None:
        if data:  # An empty chunk would end the body.
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
