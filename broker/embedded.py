"""The supervisor of an `EmbeddedBroker`. Settings come over a socket, and addresses go back."""

import socket
import sys

import msgspec

from broker import settings
from broker.supervisor import Supervisor
from broker.systemd import Notifier
from tailrace import TailraceError
from tailrace._limits import MIB
from tailrace._wire import Error
from workers.api.data_directory import DataDirectory
from workers.api.setting_kinds import fold
from workers.api.settings import BrokerSettings

_DEFAULTS = {"listen": "tcp://127.0.0.1:0", "kafka_listen": "127.0.0.1:0", "pin_workers": False}


def main() -> None:
    parent_pid, parent = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))

    def report(outcome: tuple[str, str | None] | Error) -> None:
        parent.send(msgspec.json.encode(outcome))

    def announce(ready: BrokerSettings) -> None:
        report((ready.listen, ready.kafka_listen))

    given = msgspec.json.decode(parent.recv(MIB), type=dict[str, object])
    defaults = {key: value for key, value in _DEFAULTS.items() if fold(key) not in map(fold, given)}
    try:
        loaded = settings.load((defaults | given).items(), {})
        own_bucket = DataDirectory(loaded.data_directory).own_bucket.as_uri()
        if not (loaded.tier_url or loaded.cluster_etcd):
            loaded = msgspec.structs.replace(loaded, tier_url=own_bucket)
        raise SystemExit(0 if Supervisor(loaded, announce, Notifier(), parent_pid).run() else 1)
    except TailraceError as error:
        report(Error.of(error))
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
