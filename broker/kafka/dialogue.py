"""Turns each frame of one connection into its answer, and keeps all out until it has logged in.

As in Kafka, a call or a version that is not listed has no answer: the connection is closed.
"""

from collections import Counter
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any

from kio.schema.errors import ErrorCode as Code

from broker.kafka import apis, codec, sasl
from broker.kafka.caller import Caller
from broker.kafka.codec import Fields, Header, Pieces
from tailrace._errors import AuthenticationError, ProtocolError, TailraceError
from tailrace._limits import KIB, MAX_HEADER_BYTES, MAX_REQUEST_BYTES, format_bytes

Work = Coroutine[Any, Any, Pieces]

_MAX_LOGIN_BYTES = 16 * KIB


class Dialogue:
    """`calls` counts them by name."""

    def __init__(self, caller: Caller, calls: Counter[str]) -> None:
        self.caller = caller
        self.last_words: TailraceError | None = None
        """Why the connection is to be closed once it has had its answer."""
        self._calls = calls
        self._secured = caller.station.keyring is not None
        self._login: sasl.Login | None = None
        self._bare_tokens = False
        """After SaslHandshake 0, the login's messages come as frames with no header."""

    @property
    def admitted(self) -> bool:
        return not self._secured or self.caller.key is not None

    @property
    def max_frame_bytes(self) -> int:
        return MAX_REQUEST_BYTES if self.admitted else _MAX_LOGIN_BYTES

    def is_produce(self, frame: memoryview) -> bool:
        return self.admitted and frame[:2] == apis.PRODUCE.to_bytes(2)

    def begin(self, frame: memoryview) -> Work:
        """A produce is on its way to its workers when this returns."""
        if self._bare_tokens and not self.admitted:
            return self._bare_token(bytes(frame))
        header = codec.read_header(frame)
        api = apis.APIS.get(header.key)
        if not (api and api.lowest <= header.version <= api.highest):
            if header.key == apis.API_VERSIONS:
                return _written(header._replace(version=0), apis.versions(Code.unsupported_version))
            name = api.name if api else f"call {header.key}"
            raise ProtocolError(f"version {header.version} of {name} is not supported")
        if api.handler and not self.admitted:
            raise AuthenticationError(f"it sent {api.name} without logging in by SASL")
        if header.key != apis.PRODUCE and len(frame) > MAX_HEADER_BYTES:
            raise ProtocolError(f"{api.name} is over the limit of {format_bytes(MAX_HEADER_BYTES)}")
        request = codec.read_request(header, frame)
        self._calls[api.name] += 1
        if api.handler:
            return _written(header, api.handler(self.caller, request))
        if header.key == apis.API_VERSIONS:
            return _written(header, apis.versions(Code.none))
        step = self._handshake if header.key == apis.SASL_HANDSHAKE else self._authenticate
        return _written(header, step(request))

    async def _handshake(self, request: Fields) -> Fields:
        if self.admitted or self._login:
            return Fields(error_code=Code.illegal_sasl_state, mechanisms=())
        if request.mechanism not in sasl.MECHANISMS:
            self.last_words = AuthenticationError(f"it asked for {request.mechanism!r:.100}")
            return Fields(error_code=Code.unsupported_sasl_mechanism, mechanisms=sasl.MECHANISMS)
        self._login = sasl.Login(request.mechanism, lambda: self.caller.station.keyring)
        self._bare_tokens = not request.version
        return Fields(error_code=Code.none, mechanisms=sasl.MECHANISMS)

    async def _step(self, token: bytes) -> bytes:
        assert self._login
        answer = await self._login.step(token)
        self.caller.key = self._login.key
        return answer

    async def _bare_token(self, token: bytes) -> Pieces:
        return codec.bare_frame(await self._step(token))

    async def _authenticate(self, request: Fields) -> Fields:
        code, message, token = Code.illegal_sasl_state, None, b""
        if self._login and not self.admitted:
            try:
                code, token = Code.none, await self._step(request.auth_bytes)
            except AuthenticationError as error:
                code, message, self.last_words = Code.sasl_authentication_failed, str(error), error
        return Fields(
            error_code=code, error_message=message, auth_bytes=token, session_lifetime=timedelta(0)
        )


async def _written(header: Header, answering: Coroutine[Any, Any, Fields | None]) -> Pieces:
    response = await answering
    return codec.write_response(header, response) if response else []
