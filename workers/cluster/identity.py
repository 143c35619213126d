"""Who a data directory is in a cluster."""

import os

from msgspec import Struct

from workers import durable
from workers.api.data_directory import DataDirectory


class Identity(Struct):
    """It lies among the copies, so a directory that loses those gets a new one."""

    directory: str
    cluster: str = ""
    node: int = -1
    starts: int = 0
    joined: bool = False

    @classmethod
    def new(cls) -> "Identity":
        return cls(os.urandom(8).hex())


def load(directory: DataDirectory) -> Identity | None:
    return durable.load(directory.identity, Identity)


def save(directory: DataDirectory, identity: Identity) -> None:
    for folder in (directory.seals, directory.copies):
        if not folder.is_dir():
            durable.make_folder(folder)
    durable.save(directory.identity, identity)
