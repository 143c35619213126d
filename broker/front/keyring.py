"""What a secured front is given: too large for the control socket, so it crosses in a memfd."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from broker.front.rights import Grant, Rights


class Keyring(msgspec.Struct):
    secret_key: bytes
    grants: dict[str, Grant]
    """By name."""

    def __repr__(self) -> str:
        return f"Keyring({list(self.grants)})"

    def rights(self) -> dict[str, Rights]:
        """By public key, and by `login_key`."""
        return {
            key: Rights(name, grant)
            for name, grant in self.grants.items()
            for key in (grant.public_key, grant.login_key(name) if grant.scram else None)
            if key
        }

    @contextlib.contextmanager
    def shared(self) -> Iterator[int]:
        with open(os.memfd_create("keyring"), "w+b") as file:
            file.write(msgspec.msgpack.encode(self))
            file.seek(0)
            yield file.fileno()

    @classmethod
    def take(cls, descriptor: int) -> "Keyring":
        with open(descriptor, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=cls)
