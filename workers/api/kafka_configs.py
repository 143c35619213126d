"""The topic configs of Kafka's that a topic only keeps, since they tune what Tailrace lacks.

They are stored among its settings, under `PREFIX` and Kafka's name. A client can tell that one of
them has no effect: a queue drops no job, so `errors.deadletterqueue.group.enable` cannot keep dead
letters out of a topic. docs/kafka.md lists that among the differences.
"""

import re
from typing import NamedTuple

from tailrace._protocol.limits import MAX_RECORD_BYTES
from tailrace._protocol.values import SettingValue
from tailrace.workers.api.setting_kinds import Count, Kind, switch

PREFIX = "kafka:"
_INT32 = 2**31 - 1
_REPLICAS = re.compile(r"\*|(\d{1,9}:\d{1,9}(, ?\d{1,9}:\d{1,9}){0,99})?", re.ASCII)


class KeptConfig(NamedTuple):
    kind: Kind
    default: SettingValue


def _signed(least: int, most: int) -> Kind:
    def parse(raw: object) -> int:
        if not (
            re.fullmatch(r"-?\d{1,19}", text := str(raw).strip()) and least <= int(text) <= most
        ):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _replicas(raw: object) -> str:
    if not _REPLICAS.fullmatch(text := str(raw).strip()):
        raise ValueError("* or up to 100 of PARTITION:BROKER")
    return text


def _off(raw: object) -> bool:
    if switch(raw):
        raise ValueError("false, since Tailrace never does that")
    return False


KEPT = {
    "compression.gzip.level": KeptConfig(_signed(-1, 9), -1),
    "compression.lz4.level": KeptConfig(Count(1, 17), 9),
    "compression.zstd.level": KeptConfig(_signed(-131_072, 22), 3),
    "errors.deadletterqueue.group.enable": KeptConfig(switch, False),
    "file.delete.delay.ms": KeptConfig(Count(0), 60_000),
    "follower.replication.throttled.replicas": KeptConfig(_replicas, ""),
    "index.interval.bytes": KeptConfig(Count(0, _INT32), 4096),
    "leader.replication.throttled.replicas": KeptConfig(_replicas, ""),
    # No topic takes a larger record than this, so a limit above it never applies.
    "max.decompressed.message.bytes": KeptConfig(Count(MAX_RECORD_BYTES, _INT32), _INT32 - 8),
    "preallocate": KeptConfig(switch, False),
    "remote.copy.lag.bytes": KeptConfig(_signed(-1, 2**63 - 1), -1),
    "remote.copy.lag.ms": KeptConfig(_signed(-1, 2**63 - 1), 0),
    "remote.log.copy.disable": KeptConfig(_off, False),
    "remote.log.delete.on.disable": KeptConfig(switch, False),
    "segment.index.bytes": KeptConfig(Count(4, _INT32), 10 * 2**20),
    "segment.jitter.ms": KeptConfig(Count(0), 0),
    "unclean.leader.election.enable": KeptConfig(_off, False),
}
KINDS = {PREFIX + name: each.kind for name, each in KEPT.items()}
