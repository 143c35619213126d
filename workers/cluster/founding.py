"""Takes a single node's topics into the cluster that it has founded.

Each segment becomes a copy by hard links, so nothing is moved. The old folders go only when etcd
has all of it, and until then each start begins again.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator

import msgspec

from tailrace import _wire as wire
from tailrace._errors import StartupError, TailraceError
from workers import catalog, durable
from workers.api.data_directory import DataDirectory
from workers.api.settings import BrokerSettings
from workers.api.topics import INTERNAL
from workers.cluster.copies import STATE_FILE
from workers.cluster.documents import Charter, Keys, Log, LogRecord, Placed, Put
from workers.cluster.ports import MAX_OPERATIONS, Ports, Transaction
from workers.cluster.state import State
from workers.partitions.base import Partition
from workers.partitions.on_disk import DiskPartition
from workers.partitions.owned import OwnedPartitions
from workers.tier.ledger import Ledger
from workers.wal import manifest
from workers.wal.manifest import Manifest, SegmentInfo, now_ms

_ANCHOR_ID = 1 << 48
"""Above a single node's ids, and below a sequencer's."""
_encode = msgspec.json.encode


async def finish(settings: BrokerSettings, ports: Ports) -> None:
    directory, keys = DataDirectory(settings.data_directory), ports.keys
    stored = (await ports.store.transact(Transaction(reads=[keys.charter]))).found.get(keys.charter)
    if stored is None:
        raise StartupError("etcd has lost this cluster's keys")
    charter = msgspec.json.decode(stored.value, type=Charter)
    expects = [(keys.charter, stored.revision)]
    if charter.founder == ports.fleet.own:
        try:
            puts = await _take_in(settings, directory, keys, ports.fleet.own)
        except (TailraceError, OSError) as cause:
            raise StartupError(
                f"cannot take this node's topics into the cluster: {cause}. Without cluster_etcd "
                "it still starts as it was, so that you can mend or delete that topic"
            ) from None
        earlier = [keys.topics, keys.logs, keys.all_segments, keys.all_ranges]
        await ports.store.transact(Transaction(expects, deletes=earlier))
        topics = msgspec.structs.replace(catalog.load(directory), in_cluster=True)
        durable.save(directory.catalog, topics)  # From here on it cannot start alone.
        puts.append((keys.charter, _encode(msgspec.structs.replace(charter, founder=None))))
        step = MAX_OPERATIONS // 4  # A log's record may have a thousand epochs.
        for at in range(0, len(puts), step):
            await ports.store.transact(Transaction(expects, puts=puts[at : at + step]))
    for folder in (directory.topics, directory.drafts, *(directory.root / n for n in INTERNAL)):
        shutil.rmtree(folder, ignore_errors=True)
    for receipt in directory.in_use.iterdir():
        receipt.unlink()


async def _take_in(
    settings: BrokerSettings, directory: DataDirectory, keys: Keys, own: str
) -> list[Put]:
    topics = catalog.load(directory)
    single = msgspec.structs.replace(settings, workers=1)
    owned = OwnedPartitions(single, 0, topics)
    puts = [*map(keys.put_topic, topics.topics.values()), keys.put_catalog(topics)]
    for topic in topics.with_internal().values():
        shutil.rmtree(directory.copies / str(topic.id), ignore_errors=True)
        for number in range(topic.partitions):
            partition = owned.get(wire.Part(topic.name, number, topic.id))
            if isinstance(partition, DiskPartition):
                await partition.roll()
            if partition.written_offset:
                puts += _entries(directory, keys, own, partition)
    with contextlib.suppress(FileNotFoundError):
        ledger = Ledger(directory)
        ids = {topic.id for topic in topics.with_internal().values()}
        for shelf in ledger.load_all():
            for entry in (each for each in shelf.entries if each.topic_id in ids):
                log = Log(entry.topic_id, entry.partition)
                puts += [keys.put_range(log, each, shelf.objects) for each in entry.ranges]
        puts.append((keys.bucket, _encode(ledger.succession())))
    if not owned.close():
        raise StartupError("this node's logs cannot be synced, so they were not taken in")
    return puts


def _entries(directory: DataDirectory, keys: Keys, own: str, partition: Partition) -> Iterator[Put]:
    log, old = Log(partition.topic.id, partition.number), partition.manifest
    record = LogRecord(
        log.topic_id,
        old.start_offset,
        old.epochs,
        compacted_offset=old.compacted_offset,
        tombstones=old.tombstones,
        evicted_offset=old.evicted_offset,
        epoch=old.epochs[-1][0] if old.epochs else 0,
    )
    yield keys.log(log), _encode(record)
    if not isinstance(partition, DiskPartition):
        return
    end = partition.written_offset
    anchor = SegmentInfo(_ANCHOR_ID, end, end, written_ms=now_ms(), sealed=True)
    files = {each.info.id: each.files for each in partition.segments}
    for info in [*(each.info for each in partition.segments if each.info.size), anchor]:
        folder = directory.copy(*log, info.id)
        durable.make_folder(folder)
        for file in files.get(info.id, ()):
            with contextlib.suppress(FileNotFoundError):  # Then it is missing from the copy too.
                os.link(file.path, folder / os.path.basename(file.path))
        if info is anchor:
            durable.replace_file(folder / STATE_FILE, State(partition.producers, end).pack())
        listing = Manifest(log.topic_id, info.base_offset, segments=[info])
        durable.save(folder / manifest.FILE_NAME, listing)
        placed = Placed(*msgspec.structs.astuple(info))
        placed.ceiling, placed.epoch, placed.copies = info.end_offset, record.epoch, {own: True}
        yield keys.put_segment(log, placed)
