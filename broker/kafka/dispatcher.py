"""Turns each frame of one connection into its response, and refuses calls before the login.

As in Kafka, a call or a version that is not listed has no answer: the connection is closed.
"""

from collections import Counter
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any

from kio.schema.errors import ErrorCode as Code

from tailrace._protocol.errors import AuthenticationError, ProtocolError, TailraceError
from tailrace._protocol.limits import KIB, MAX_REQUEST_BYTES, MIB, format_bytes
from tailrace.broker.kafka import apis, codec, sasl
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.codec import Fields, Header, Pieces

Work = Coroutine[Any, Any, Pieces]

MAX_CALL_BYTES = 4 * MIB
"""The size limit of every request but a produce."""
_MAX_LOGIN_BYTES = 16 * KIB
_REPORTED_CHARACTERS = 100
_RECORD_CALLS = ("Produce", "Fetch", "ShareFetch")
_TRANSACTION_FIELDS = ("transactional_id", "v3_and_below_transactional_id")


class Dispatcher:
    """`calls` counts the calls by name. `weigh` is told whether the connection carries records."""

    def __init__(
        self,
        caller: Caller,
        calls: Counter[str],
        weigh: Callable[[bool], None],
        client_has_left: Callable[[], bool],
    ) -> None:
        self.caller = caller
        self.closing_error: TailraceError | None = None
        """If set, the connection is closed with this error after the current response."""
        self._calls = calls
        self._weigh = weigh
        self._client_has_left = client_has_left
        self._carries_records: bool | None = None
        self._secured = caller.process.keyring is not None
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
        """Return the coroutine that makes the response. A produce is sent before this returns."""
        if self._bare_tokens and not self.admitted:
            return self._bare_token(bytes(frame))
        header = codec.read_header(frame)
        api = apis.APIS.get(header.key)
        if not (api and api.lowest <= header.version <= api.highest):
            if header.key == apis.API_VERSIONS:
                return _written(
                    header._replace(version=0), apis.versions(self.caller, Code.unsupported_version)
                )
            name = api.name if api else f"call {header.key}"
            raise ProtocolError(f"version {header.version} of {name} is not supported")
        if api.handler and not self.admitted:
            raise AuthenticationError(f"it sent {api.name} without logging in by SASL")
        if header.key != apis.PRODUCE and len(frame) > MAX_CALL_BYTES:
            raise ProtocolError(f"{api.name} is over the limit of {format_bytes(MAX_CALL_BYTES)}")
        request = codec.read_request(header, frame)
        self._calls[api.name] += 1
        self.caller.calls += 1
        self.caller.client_id = request.client_id[:_REPORTED_CHARACTERS]
        if api.handler:
            self._prepare(api.name, request)
            return _written(header, api.handler(self.caller, request))
        if header.key == apis.API_VERSIONS:
            return _written(header, apis.versions(self.caller, Code.none))
        step = self._handshake if header.key == apis.SASL_HANDSHAKE else self._authenticate
        return _written(header, step(request))

    def _prepare(self, call: str, request: Fields) -> None:
        """Do what a call needs because there may be other gateways."""
        carries_records = self._carries_records or call in _RECORD_CALLS
        if carries_records != self._carries_records:
            self._carries_records = carries_records
            self._weigh(carries_records)
        # If this gateway was slow, the client may have gone on to its next transaction through
        # another. The request does not name its transaction, and would become part of that one.
        if any(map(request.get, _TRANSACTION_FIELDS)) and self._client_has_left():
            raise ProtocolError(f"it has hung up, so its {call} for a transaction is dropped")
        self.caller.process.read_links()  # Learn of any topic just changed through another front.

    async def _handshake(self, request: Fields) -> Fields:
        if self.admitted or self._login:
            return Fields(error_code=Code.illegal_sasl_state, mechanisms=())
        if request.mechanism not in sasl.MECHANISMS:
            self.closing_error = AuthenticationError(f"it asked for {request.mechanism!r:.100}")
            return Fields(error_code=Code.unsupported_sasl_mechanism, mechanisms=sasl.MECHANISMS)
        self._login = sasl.Login(request.mechanism, lambda: self.caller.process.keyring)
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
                code, message = Code.sasl_authentication_failed, str(error)
                self.closing_error = error
        return Fields(
            error_code=code, error_message=message, auth_bytes=token, session_lifetime=timedelta(0)
        )


async def _written(header: Header, answering: Coroutine[Any, Any, Fields | None]) -> Pieces:
    response = await answering
    return codec.write_response(header, response) if response else []
