"""Five simulated nodes, which run the real code from the partition down to the member.

One log is written, read, trimmed and compacted. Every other seed adds a `pipeline` with its group
and its transactions, and most have `disasters`. Leases come and go at random, so there are often
several sequencers. SEEDS sets how many runs there are, from FIRST_SEED on.
"""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import os
import random
import time
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    NotEnoughReplicasError,
    NotOwnerError,
    OffsetOutOfRangeError,
    TailraceError,
)
from tailrace._protocol.records import layout
from tailrace.workers.api.copies import NodeStatus
from tailrace.workers.api.link import Admit, Relayed, WriteMarkers
from tailrace.workers.api.request_table import partition_of
from tailrace.workers.api.roster import BOTH_ROLES, Node, SequencerAssignment
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.topics import GROUPS, Catalog, Topic, TopicSettings
from tailrace.workers.clock import Clock, now_ms
from tailrace.workers.cluster import states
from tailrace.workers.cluster.documents import ClusterMetadata, EtcdKeys, LogId, SegmentRecord
from tailrace.workers.cluster.fence import Fence
from tailrace.workers.cluster.limiter import FairLimiter
from tailrace.workers.cluster.node_pool import NodePool
from tailrace.workers.cluster.opener import ClusterOpener
from tailrace.workers.cluster.peers import SequencerCalls
from tailrace.workers.cluster.ports import Answer, EtcdError, EtcdTransaction, Ports, WatchUpdate
from tailrace.workers.cluster.progress import ProgressCheck
from tailrace.workers.cluster.remote_metadata import EtcdMetadataStore
from tailrace.workers.cluster.repair_scheduler import RepairScheduler
from tailrace.workers.cluster.segment_metadata import PlacedSegment
from tailrace.workers.cluster.sequencer import Sequencer
from tailrace.workers.cluster.states import LeadershipState, SequencerState
from tailrace.workers.cluster.storage_node import Seal, StorageNode
from tailrace.workers.cluster.sweeper import Sweeper
from tailrace.workers.cluster.view import View
from tailrace.workers.compaction.rewrite import empty_batch
from tailrace.workers.coordination.peers import Peers
from tailrace.workers.coordinators import Coordinators
from tailrace.workers.tier import restore, service
from tailrace.workers.wal.manifest import SegmentInfo
from tailrace.workers.wal.store import SegmentGoneError, SegmentStore
from tests.cluster import pipeline, world
from tests.cluster.disasters import Disasters
from tests.support import producer_batch

KEYS, LOG, PART = EtcdKeys("c"), world.LOG, wire.Part("t", 0, 7)
NODES, FAULTY_SECONDS, HEALING_SECONDS = 5, 40, 120
encode = msgspec.json.encode


class Process:
    """A node's worker, from one start to its death."""

    def __init__(self, run, node):
        self.run, self.node, self.dead, self.held, self.tasks = run, node, False, None, {}
        self.context, self.deaf = contextvars.Context(), False
        self.context.run(world.RUNNING.set, self)
        self.context.run(self._start)

    def _start(self):
        run, node, loop = self.run, self.node, asyncio.get_running_loop()
        settings = msgspec.structs.replace(run.settings, node_id=node.id)
        self.view, disk = View(KEYS), node.disk
        self.pool = NodePool(node.directory, loop.time, run.dice, 3.0)
        self.store = world.Store(run.etcd, run.weather, self)
        members = world.Members(run.nodes, run.weather, self)
        check = ProgressCheck(KEYS, "id", node.directory)
        self.fence = fence = Fence(
            self.store, self.view, check, 0, disk.progress, disk.save_progress
        )
        self.storage_node = StorageNode(node.directory, disk, fence)
        limiter = FairLimiter(4)
        token = run.tokens.__next__
        self.ports = ports = Ports(settings, fence, KEYS, members, self.pool, limiter, token, fence)
        self.opener = ClusterOpener(SegmentStore(settings, 0), ports, self.view, disk)
        self.owned = self.opener.owned
        repair_scheduler = RepairScheduler(ports, self.opener)
        sweeper = Sweeper(ports, self.opener, self.storage_node)
        self.opener.placement.active, self.view.on_change = True, self._follow
        if settings.tier_url:
            self.bucket = world.Bucket(run.objects, run.weather, self)
            remote_metadata = EtcdMetadataStore(ports, self.view, self.owned, self.bucket)
            self.remote_metadata = remote_metadata
            service.Tiering(self.owned, settings, 0, [], lambda _: remote_metadata).start()
            self.spawn(remote_metadata.run())
        self.news, self._etcd_life = [], None
        run.etcd.watchers.append(self.news.append)
        self.spawn(repair_scheduler.run())
        self.spawn(sweeper.run())
        self.spawn(fence.run())
        self.spawn(self._listen())
        if run.pipeline:
            peers = Peers(SequencerCalls(self.opener.placement, members).call)
            self.coordinators = Coordinators(self.owned, peers)
            self.spawn(self._coordinate())

    async def _coordinate(self):
        await self.coordinators.load()
        await self.coordinators.run()

    async def answer(self, request):
        if isinstance(request, Admit | WriteMarkers):
            return Answer(await self.coordinators.participant.answer(request))
        inner = request.request if isinstance(request, Relayed) else request
        return Answer(await self.coordinators.answer_here(inner, partition_of(request)))

    def _follow(self):
        self.pool.set_nodes(self.view.roster.nodes, self.view.gone)
        self.opener.follow()

    async def _listen(self):
        cuts, etcd = self.run.weather.cuts, self.run.etcd
        while True:
            if self.store.reachable() and not (self.deaf or self.run.weather.strikes(10)):
                self.store.in_touch = True
                if self._etcd_life != etcd.life:
                    self._etcd_life = etcd.life
                    self.news[:] = [
                        WatchUpdate(etcd.revision, list(etcd.read(KEYS.map).items()), True)
                    ]
                while self.news:
                    revision, changes, whole = self.news.pop(0)
                    in_map = [each for each in changes if each[0].startswith(KEYS.map)]
                    if in_map or whole:
                        self.fence.on_update(WatchUpdate(revision, in_map, whole))
            for node in self.view.roster.nodes:
                other = self.run.nodes[node.id]
                away = other.process.dead or other.process.held is not None
                cut = {(node.id, self.node.id), (self.node.id, node.id)} & cuts
                status = NodeStatus(other.directory, 1000, news=other.disk.news)
                self.pool.note(node.directory, None if away or cut else status)
            self.opener.tick()
            await asyncio.sleep(0.1)

    def spawn(self, work):
        task = asyncio.get_running_loop().create_task(work, context=self.context.copy())
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def resume(self):
        held, self.held = self.held or [], None
        for callback, arguments, context in held:
            asyncio.get_running_loop().call_soon(callback, *arguments, context=context)

    def kill(self):
        if not self.dead:
            self.dead = True
            self.run.etcd.watchers.remove(self.news.append)
            self.resume()
            for task in list(self.tasks):
                task.cancel()

    def partition(self, part=PART):
        with contextlib.suppress(TailraceError):
            return None if self.dead or self.held is not None else self.owned.get(part)


class Run:
    def __init__(self, seed, tiered, transactional):
        self.dice = dice = random.Random(seed)
        self.weather, self.etcd, self.objects = world.Weather(dice), world.Etcd(), {}
        self.tokens, self.counts, self.calm = itertools.count(1), Counter(), False
        self.settings = BrokerSettings(
            data_directory="/nonexistent",
            workers=1,
            cluster_etcd="simulated",
            topic_defaults=TopicSettings(replicas=3, min_replicas=2),
            cluster_repair_bytes_per_second=dice.choice([3000, 10**6]),
            tier_url="file:///nonexistent" if tiered else None,
            tier_object_bytes=5000,
            tier_max_delay_ms=1000,
        )
        self.seen, self.acked, self.lost = {}, {}, []
        """By offset, each batch that anyone was shown; by batch, its offset; the gaps."""
        self.doomed, self.compacted, self.trimmed = set(), set(), 0
        """Batches whose last copy was destroyed, and that a compaction has tried to take."""
        self.holders, self.map_is_sound = {}, True
        self.disasters = Disasters(self, KEYS)
        self.pipeline = pipeline.Pipeline(self) if transactional else None
        self.ruthless = seed % 4 == 0
        own = {"replicas": 3, "min_replicas": 2, "segment_bytes": dice.choice([1000, 10**6])}
        own |= {"tiered": tiered, "local_retention_bytes": 0, "retention_ms": -1}
        self.put(KEYS.cluster, ClusterMetadata("id", None))
        topics = [Topic("t", 7, 1, own), *[pipeline.topic(tiered)] * transactional]
        self.catalog = Catalog(10, {topic.name: topic for topic in topics}, in_cluster=True)
        puts = [KEYS.put_catalog(self.catalog), *map(KEYS.put_topic, topics)]
        self.etcd.apply(EtcdTransaction(puts=puts))
        self.nodes = {n: SimpleNamespace(id=n, directory=None) for n in range(NODES)}
        for node in self.nodes.values():
            self.new_disk(node)
            self.put(f"{KEYS.live}{node.id}", 0)

    def put(self, key, value):
        self.etcd.apply(EtcdTransaction(puts=[(key, encode(value))]))

    def new_disk(self, node):
        if node.directory:  # The others may hear of it late.
            later = asyncio.get_running_loop().call_later
            later(self.dice.uniform(0, 4), self.put, KEYS.gone + node.directory, 0)
        node.directory = f"{node.id}.{next(self.tokens)}"
        node.disk = world.Disk(self.weather, now_ms)
        self.put(f"{KEYS.nodes}{node.id}", Node(node.id, node.directory, str(node.id % 3)))

    def change_node(self, number, **changes):
        if self.map_is_sound and (stored := self.etcd.keys.get(key := f"{KEYS.nodes}{number}")):
            old = msgspec.json.decode(stored.value, type=Node)
            self.put(key, msgspec.structs.replace(old, **changes))

    def listed(self, log=LOG):
        stored = self.etcd.read(KEYS.segments(log)).values()
        return [msgspec.json.decode(each.value, type=SegmentRecord) for each in stored]

    def safe_blocks(self, log=LOG):
        """How many listed copies have each batch synced."""
        return Counter(
            block.data
            for info in self.listed(log)
            for node in self.nodes.values()
            if node.directory in info.copies and not info.draft
            for copy in filter(None, [node.disk.find(log, info.id)])
            for block in copy.blocks[: copy.synced]
            if block.good and (block.end_offset <= info.end_offset or not info.sealed)
        )

    def check_complete_copies(self):
        disks = {node.directory: node.disk for node in self.nodes.values()}
        for info in self.listed() if self.map_is_sound else ():
            unlisted = self.holders.get(info.id, set()) - info.copies.keys()
            spare = info.all_lost or sum(info.copies.values()) >= 3
            assert spare or not unlisted & disks.keys(), "a copy that may be needed is unlisted"
            self.holders[info.id] = set(info.copies)
            for disk in (disks.get(d) for d, complete in info.copies.items() if complete):
                if disk and info.id not in disk.harmed:
                    copy = disk.copies.get(info.id)
                    assert copy, f"a complete copy is missing: {info}"
                    end = copy.blocks[copy.synced - 1].end_offset if copy.synced else copy.base
                    assert end >= info.end_offset, "a complete copy is short"

    # What clients do and see

    async def on_any_sequencer(self, step):
        """It may be one that has been replaced. Return None if it fails or takes too long."""
        await asyncio.sleep(self.dice.uniform(0.02, 0.2))
        serving = [node.process for node in self.nodes.values() if node.process.partition()]
        if not serving:
            return None
        process = self.dice.choice(serving)

        async def attempt():
            try:
                return await step(process, process.partition()) if process.partition() else None
            except OffsetOutOfRangeError:
                raise
            except (TailraceError, SegmentGoneError):
                return None

        task = process.spawn(attempt())
        await asyncio.wait([task], timeout=5)
        return task.result() if task.done() and not task.cancelled() else None

    def note(self, offset, value):
        assert self.seen.setdefault(offset, value) == value, f"offset {offset} has two values"

    async def write(self, producer_id):
        for sequence in itertools.count():
            value = b"<%d.%d>" % (producer_id, sequence)

            async def send(process, partition, value=value, sequence=sequence):
                batch = memoryview(bytearray(producer_batch([value], producer_id, 0, sequence)))
                end_offset = partition.written_offset
                offset = partition.append(batch, layout.read_header(batch), True)
                if await process.owned.until_visible(partition):
                    return None
                assert len(self.weather.synced_on[offset]) >= 1 + (offset == end_offset)
                held_from = max(self.trimmed, partition.metadata.record.evicted_offset)
                if offset >= held_from and offset not in self.doomed:  # A repeat, too.
                    assert len(self.weather.synced_on[offset]) >= 2, "an ack below min_replicas"
                return offset

            while (offset := await self.on_any_sequencer(send)) is None:
                pass
            self.note(offset, value)
            self.acked[value] = offset

    async def read_from(self, offset):
        """Return where to go on."""
        found = await self.on_any_sequencer(lambda _, partition: pipeline.read(partition, offset))
        if found is None:
            return offset
        assert found.part.next_offset > offset
        if found.part.gap == "trimmed":
            assert found.part.next_offset <= self.trimmed
        elif found.part.gap:
            self.lost.append(range(offset, found.part.next_offset))
        for header, batch in layout.split(found.batches):
            if header.records:
                self.note(header.base_offset, value_of(batch))
                self.passed.add(header.base_offset)
        return found.part.next_offset

    async def follow(self):
        offset = 0
        while True:
            offset = await self.read_from(offset if self.dice.random() < 0.99 else 0)

    async def keep_house(self):
        async def trim(_, partition):
            below = [offset for offset in self.acked.values() if offset < partition.high_watermark]
            if len(below) > 40:
                self.trimmed = max(self.trimmed, offset := below[len(below) // 4])
                await partition.delete_records(offset)
                self.counts["trims"] += 1

        async def roll(_, partition):
            await partition.roll()

        while not self.calm:
            await asyncio.sleep(self.dice.uniform(0, 2))
            await self.on_any_sequencer(self.dice.choice([trim, roll, self.compact, self.compact]))
            await self.on_any_sequencer(lambda _, partition: partition.evict())
            for node in self.nodes.values():
                if partition := node.process.partition():
                    partition._checkpoints.left_bytes = 0
                    node.process.context.run(partition.checkpoint)

    async def compact(self, process, partition):
        """Join a few segments, and drop the records of producer 0."""
        group, kept = partition.compactable()[self.dice.randrange(3) :][:3], []
        if partition.compacting or not group:
            return
        partition.compacting = True
        try:
            for segment in group:
                async for run in partition.runs(segment, 2000):
                    if run.data is None:
                        return
                    for header, batch in layout.split(run.data):
                        end = header.base_offset + header.last_offset_delta + 1
                        if header.producer_id == 0:
                            self.compacted.add(header.base_offset)
                            batch = empty_batch(header.base_offset, end)
                        kept.append((header.base_offset, bytes(batch)))

            async def pieces():
                for piece in kept:
                    yield piece

            like = SegmentInfo(0, kept[0][0], group[-1].info.end_offset, sealed=True)
            like.size, like.written_ms = sum(len(data) for _, data in kept), now_ms()
            await partition._repair.replace(group, like, pieces)
            self.counts["compactions"] += any(isinstance(s, PlacedSegment) for s in group)
            if partition.remote:
                partition.remote.on_change(like.size)
        finally:
            partition.compacting = False

    # Faults

    def destroy(self, node, copies, harm):
        """Unless it is ruthless, only what has another copy."""
        safe = self.safe_blocks()
        blocks = [block for copy in copies for block in copy.blocks if block.good]
        last = {block.offset for block in blocks if safe[block.data] <= 1}
        in_use = any(copy.id == info.id for copy in copies for info in self.listed())
        if self.ruthless or not (last and in_use):
            self.doomed |= last
            node.disk.harmed |= {copy.id for copy in copies}
            harm()
            self.counts["destructions"] += 1

    def has_last_copy_for_pipeline(self, node):
        return any(
            safe[block.data] == 1
            for log, copies in node.disk.by_log.items()
            if log != LOG and (safe := self.safe_blocks(log))
            for copy in copies.values()
            for block in copy.blocks
        )

    def restart(self, node):
        node.process.kill()
        node.disk.reopen()
        node.process = Process(self, node)

    def after_seal(self, node):
        def cut_power():
            node.process.kill()
            node.disk.lose_power()
            self.restart(node)

        if not self.calm and self.dice.random() < 0.15:
            asyncio.get_running_loop().call_soon(cut_power, context=contextvars.Context())

    def fault(self):
        dice, weather = self.dice, self.weather
        node = dice.choice(list(self.nodes.values()))
        if dice.random() < 0.4:
            node = next((n for n in self.nodes.values() if n.process.partition()), node)
        copies, process = list(node.disk.copies.values()), node.process
        newest = max(copies, key=lambda copy: copy.id, default=None)
        copy = dice.choice([newest, newest, *copies[-3:]])

        def wipe():
            process.kill()
            self.new_disk(node)
            self.restart(node)

        def cut_short():
            del copy.blocks[dice.randrange(len(copy.blocks)) :]
            copy.condition = "damaged"
            self.restart(node)

        def remove():
            del node.disk.copies[copy.id]
            self.restart(node)

        def flip():
            dice.choice(copy.blocks).good = False
            asyncio.get_running_loop().call_later(dice.uniform(0, 2), copy.note_damage)

        match dice.choice(FAULTS):
            case "lease":
                self.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{node.id}"]))
                process.deaf |= dice.random() < 0.5
            case "cut":
                other = dice.choice([*self.nodes, "etcd", "etcd"])
                weather.cuts |= {(node.id, other), *[(other, node.id)] * dice.randrange(2)}
            case "pause" if not process.dead and process.held is None:
                process.held = []
            case "power":
                process.kill()
                node.disk.lose_power()
            case "blackout":
                for each in self.nodes.values():
                    each.process.kill()
                    each.disk.lose_power()
                    self.restart(each)
            case "kill":
                process.kill()
            case "slow":
                node.disk.slowness = dice.choice([0.2, 1.0])
            case "etcd":
                weather.etcd_down = True
            case "full":
                weather.etcd_full = True
                self.counts["full etcds"] += 1
            case "newcomer":  # So that older segments move to it.
                self.change_node(node.id, storing_since_ms=now_ms())
            case "role":
                self.change_node(0, roles=dice.choice(["sequencer", "storage", BOTH_ROLES]))
            case "assignment" if self.map_is_sound:
                self.put(KEYS.assignment, SequencerAssignment(list(self.nodes), [node.id]))
                self.put(f"{KEYS.homes}t", [dice.choice(list(self.nodes))])
            case "wipe" if not self.has_last_copy_for_pipeline(node):
                self.destroy(node, copies, wipe)
            case "damage" if copy and copy.blocks:
                self.destroy(node, [copy], dice.choice([cut_short, remove, flip]))
            case "ruin" if self.ruthless and copy and copy.blocks:
                for holder in (n for n in self.nodes.values() if copy.id in n.disk.copies):
                    self.destroy(holder, [holder.disk.copies[copy.id]], lambda: None)
                    del holder.disk.copies[copy.id]
                    self.restart(holder)

    def heal(self, chance):
        dice, weather = self.dice, self.weather
        weather.cuts -= {cut for cut in sorted(weather.cuts, key=str) if dice.random() < chance}
        weather.etcd_down &= dice.random() >= 2 * chance
        weather.etcd_full &= dice.random() >= 2 * chance
        for node in self.nodes.values():
            away = node.process.dead or node.process.held is not None
            key = f"{KEYS.live}{node.id}"
            if dice.random() < chance:
                node.disk.slowness, node.process.deaf = 0.0, False
                self.restart(node) if node.process.dead else node.process.resume()
                if key not in self.etcd.keys:
                    self.put(key, 0)
            elif away and dice.random() < 0.5:
                self.etcd.apply(EtcdTransaction(deletes=[key]))

    async def until(self, condition, what):
        deadline = asyncio.get_running_loop().time() + HEALING_SECONDS
        while not condition():
            assert asyncio.get_running_loop().time() < deadline, what
            await asyncio.sleep(0.5)

    def is_repaired(self):
        by_name, listed = {n.directory: n for n in self.nodes.values()}, self.listed()
        for info in listed:
            holders = [by_name[d].disk.copies.get(info.id) for d in info.copies if d in by_name]
            whole = [copy for copy in holders if copy and copy.condition != "damaged"]
            if info.draft or not (
                len(whole) == len(info.copies) == 3 or info.all_lost or info.empty
            ):
                return False
        return all(
            node.disk.ids(LOG) <= {info.id for info in listed if node.directory in info.copies}
            for node in self.nodes.values()
        )

    async def start(self):
        """Start every node, and return them once the log has a sequencer."""
        for node in self.nodes.values():
            node.process = Process(self, node)
        await asyncio.sleep(5)
        return list(self.nodes.values())

    async def main(self):
        self.passed = set()
        for node in self.nodes.values():
            node.process = Process(self, node)
        clients = [*map(self.write, range(3)), self.follow(), self.keep_house()]
        clients += [self.pipeline.transform()] if self.pipeline else []
        tasks = list(map(asyncio.create_task, clients))
        for task in tasks:
            task.add_done_callback(lambda done: done.cancelled() or done.result())
        self.weather.rate, pace = self.dice.choice([0, 0.003, 0.02]), self.dice.choice([0.5, 1.5])
        self.weather.etcd_seconds = self.dice.choice([0, 0.3])
        self.weather.on_seal = self.after_seal
        self.etcd.watchers.append(lambda _: self.check_complete_copies())
        faulty_seconds, disasters = 0, self.dice.choice([0, 1, 1, 2])
        while faulty_seconds < FAULTY_SECONDS:
            await asyncio.sleep(pause := self.dice.uniform(0, pace))
            faulty_seconds += pause
            if self.dice.random() < 0.2:
                self.disasters.take_snapshot()
            # If a segment's copies and the map are all destroyed, nothing knows of its offsets.
            if disasters and not self.doomed and self.dice.random() < pause / 12:
                disasters -= 1
                if self.dice.random() < 0.8:
                    await self.disasters.strike()
                else:
                    await self.disasters.recover_needlessly(self.nodes[self.dice.randrange(NODES)])
            self.fault()
            self.heal(0.25)
            self.check_complete_copies()
        self.weather.rate, self.weather.etcd_seconds, self.calm = 0, 0, True
        self.heal(1)
        count = len(self.acked)
        await self.until(lambda: len(self.acked) > count + 10, "the log does not move")
        if self.pipeline:
            commits = self.counts["commits"]
            await self.until(lambda: self.counts["commits"] > commits, "the pipeline does not move")
        for task in tasks:
            task.cancel()
        await asyncio.sleep(10)
        for node in self.nodes.values():
            node.process.storage_node.to_sweep.add(LOG)  # As it does every hour.
        await self.until(self.is_repaired, "the copies are not as they should be")
        await self.check_all()
        if self.pipeline:
            await self.pipeline.check()

    async def check_all(self):
        self.passed.clear()
        earlier, self.lost, offset = self.lost, [], 0
        for _ in range(5000):
            if (offset := await self.read_from(offset)) > max(self.seen):
                break
        assert offset > max(self.seen), "the log cannot be read to its end"
        for at in self.seen.keys() - self.passed - self.compacted:
            assert at < self.trimmed or any(at in gap for gap in self.lost), f"{at} has vanished"
        for gap in (*earlier, *self.lost):
            wrongly = [at for at in self.seen if at in gap and at not in self.doomed]
            assert not set(wrongly) - self.compacted, f"{wrongly} had a copy, and were lost"
        if not self.lost and not earlier and not self.doomed:
            assert len(set(self.seen.values())) == len(self.seen), "a batch is stored twice"
        self.counts.update(acks=len(self.acked), losses=len(self.lost))
        if self.settings.tier_url:
            contents = await restore.look(self.nodes[0].process.bucket)
            named = {each.object for entry in contents.entries for each in entry.ranges} - {""}
            stored = {key.partition("/")[2] for key in self.objects if key.startswith("objects/")}
            assert named <= stored
            self.counts["objects"] = len(named)


FAULTS = (
    *("lease", "lease", "cut", "cut", "pause", "power", "power", "blackout", "kill", "slow"),
    *("etcd", "full", "wipe", "damage", "damage", "ruin", "newcomer", "role", "assignment"),
)


def value_of(batch):
    content = bytes(batch)
    return content[content.rindex(b"<") : content.rindex(b">") + 1]


def simulate(seed, monkeypatch, story=Run.main):
    loop, failures, transactional = world.Loop(), [], seed % 2 == 1

    def create_task(loop, work, context=None):
        task = asyncio.Task(work, loop=loop, context=context)
        if process := (context.get(world.RUNNING) if context else world.RUNNING.get()):
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
        return task

    def with_internal(catalog):
        return catalog.topics | (pipeline.COORDINATORS if transactional else {})

    def fail(_, context):
        failures.append(context.get("exception") or AssertionError(context["message"]))
        loop.stop()

    def uptime_ms():
        return int(loop.time() * 1000)

    loop.set_task_factory(create_task)
    loop.set_exception_handler(fail)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", loop.time)
        clock = Clock(lambda: 1_800_000_000_000 + uptime_ms(), uptime_ms)
        patch.setattr("tailrace.workers.clock.current", clock)
        patch.setattr(os, "sched_yield", lambda: None)
        patch.setattr(Catalog, "with_internal", with_internal)
        patch.setattr("tailrace.workers.coordinators.GROUPS", pipeline.COORDINATORS[GROUPS.name])
        patch.setattr("tailrace.workers.cluster.leadership.INTERNAL", pipeline.COORDINATORS)
        patch.setattr(random, "SystemRandom", lambda: run.dice)
        patch.setattr(service, "start_threads", lambda _: None)
        patch.setattr(service, "Bucket", lambda *_: world.RUNNING.get().bucket)
        run = Run(seed, tiered=seed % 3 == 2, transactional=transactional)
        try:
            loop.run_until_complete(story(run))
        except RuntimeError:
            if not failures:
                raise
        finally:
            loop.set_exception_handler(lambda *_: None)
            for node in run.nodes.values():
                node.process.held = node.process.dead = None
            for _ in range(5):
                for task in asyncio.all_tasks(loop):
                    task.cancel()
                loop.call_soon(loop.stop)
                loop.run_forever()
            loop.close()
            gc.collect(0)
    if failures:
        raise failures[0]
    return run.counts


FIRST, SEEDS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 15))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_fault_loses_a_record_silently_or_stalls_the_log_for_good(monkeypatch, caplog):
    caplog.set_level("CRITICAL")
    counts = Counter()
    for seed in range(FIRST, FIRST + SEEDS):
        print("seed", seed)
        counts += simulate(seed, monkeypatch)
    print(dict(counts))
    kinds = "acks", "trims", "compactions", "objects", "destructions", "losses", "commits"
    kinds += "aborts", "restores", "etcds lost", "full etcds"
    assert [kind for kind in kinds if not counts[kind]] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_emptied_copy_of_a_lost_first_segment_does_not_wait_for_a_bucket(monkeypatch):
    assert simulate(108, monkeypatch)["losses"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_copy_that_was_closed_short_before_a_recovery_does_not_count_as_complete(monkeypatch):
    assert simulate(186, monkeypatch)["etcds lost"] == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("earlier_lease_seconds", [None, 0.3, 5])
def test_a_node_that_gets_a_lease_drops_what_has_moved_while_it_had_none(
    monkeypatch, earlier_lease_seconds
):
    async def story(run):
        run.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{number}" for number in run.nodes]))
        for node in run.nodes.values():
            node.process = Process(run, node)
        disk, lease = run.nodes[0].disk, f"{KEYS.live}0"
        await asyncio.sleep(0.2)
        if earlier_lease_seconds:
            run.put(lease, 0)
            await asyncio.sleep(earlier_lease_seconds)
            run.etcd.apply(EtcdTransaction(deletes=[lease]))
        await asyncio.sleep(5)
        await disk.create(LOG, 1, 0, b"", draft=False)  # Unlisted, and no sequencer knows of it.
        await disk.save_seal(LOG, Seal(created=1))
        await asyncio.sleep(5)
        assert 1 in disk.ids(LOG)
        run.put(lease, 0)
        await asyncio.sleep(5)
        assert 1 not in disk.ids(LOG)

    simulate(0, monkeypatch, story)


def append(node, sequence, part=PART):
    batch = memoryview(bytearray(producer_batch([b"<v>"], 1, 0, sequence)))
    partition = node.process.partition(part)
    offset = node.process.context.run(partition.append, batch, layout.read_header(batch), True)
    node.process.context.run(partition.end_round)
    return offset


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_repeat_of_what_a_takeover_found_on_one_copy_is_acked_only_once_it_has_two(monkeypatch):
    async def story(run):
        nodes = await run.start()
        sequencer = next(node for node in nodes if node.process.partition())
        append(sequencer, 0)
        await asyncio.sleep(5)
        (info,) = run.listed()
        last = next(n for n in nodes if n.directory in info.copies and n is not sequencer)
        away = [node for node in nodes if node is not last]
        run.weather.etcd_down = True  # So that the sequencer cannot steer.
        run.weather.cuts |= {(sequencer.id, node.id) for node in away}
        append(sequencer, 1)
        await asyncio.sleep(1)
        for node in away:
            node.process.kill()
            run.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{node.id}"]))
        run.weather.etcd_down = False
        await run.until(last.process.partition, "nobody takes over")
        assert len(run.weather.synced_on[1]) == 1
        with pytest.raises(NotEnoughReplicasError, match="min_replicas is 2") as refused:
            append(last, 1)
        assert refused.value.maybe_written
        run.restart(away[0])
        await asyncio.sleep(10)
        assert append(last, 1) == 1
        assert len(run.weather.synced_on[1]) == 2

    simulate(0, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("starts_alone", [False, True])
@pytest.mark.parametrize("has_segment", [False, True])
def test_a_disk_that_is_put_back_from_a_snapshot_does_not_shorten_the_log(
    monkeypatch, has_segment, starts_alone
):
    async def story(run):
        nodes = await run.start()
        sequencer = next(node for node in nodes if node.process.partition())
        for sequence in range(3):
            append(sequencer, sequence)
            await asyncio.sleep(1)
        (info,) = run.listed()
        restored = next(node for node in nodes if node.directory in info.copies)
        for node in nodes:
            node.process.kill()
            run.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{node.id}"]))
        if has_segment:
            del restored.disk.copies[info.id].blocks[1:]
        else:
            restored.disk.copies.clear()
            await restored.disk.save_seal(LOG, Seal())
        for node in sorted(nodes, key=lambda each: each is not restored):
            run.restart(node)
            run.put(f"{KEYS.live}{node.id}", 0)
            await asyncio.sleep(10 * starts_alone)
        await run.until(lambda: any(n.process.partition() for n in nodes), "nobody takes over")
        await run.until(run.is_repaired, "the snapshot's copy is not repaired")
        (closed,) = (each for each in run.listed() if not each.empty)
        assert (closed.end_offset, closed.lost, sum(closed.copies.values())) == (3, [], 3)

    simulate(0, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_leader_and_its_sequencer_pass_through_their_states_in_order(monkeypatch):
    entered = []

    def moved(old, new):
        if new is not old:
            entered.append(new)
        return states.moved(old, new)

    def since_last_look(kind):
        found, entered[:] = [each.name for each in entered if isinstance(each, kind)], []
        return found

    async def story(run):
        nodes = await run.start()
        assert since_last_look(LeadershipState) == ["CLAIMING", "RECOVERING", "SERVING"]
        leader = next(node for node in nodes if node.process.partition())
        leadership = leader.process.opener.leaderships[LOG]
        sequencer = leadership.sequencer
        assert sequencer.state is SequencerState.IDLE
        roll = ["QUEUED", "ROLLING", "CREATING", "STREAMING"]

        append(leader, 0)
        await asyncio.sleep(5)
        assert since_last_look(SequencerState) == roll

        member = next(n for n in nodes if n is not leader and n.directory in sequencer.copyset)
        member.disk.copies.clear()
        append(leader, 1)
        await run.until(lambda: leader.process.partition().high_watermark == 2, "no ack comes")
        assert since_last_look(SequencerState) == ["IDLE", *roll]

        await asyncio.sleep(5)
        entered.clear()
        run.weather.etcd_down = True  # The open segment goes on.
        assert isinstance(await sequencer.renew(), EtcdError)
        assert since_last_look(SequencerState) == ["QUEUED", "ROLLING", "BACKING_OFF", "STREAMING"]

        run.weather.etcd_down = False
        run.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{leader.id}"]))
        await asyncio.sleep(5)
        assert leadership.state is LeadershipState.RESIGNED
        assert sequencer.state is SequencerState.CLOSED

    for module in ("leadership", "sequencer"):
        monkeypatch.setattr(f"tailrace.workers.cluster.{module}.moved", moved)
    simulate(0, monkeypatch, story)
    with pytest.raises(AssertionError, match="no transition"):
        states.moved(SequencerState.IDLE, SequencerState.STREAMING)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_log_that_moves_away_just_as_its_takeover_ends_is_not_served_here(monkeypatch):
    take_over, left, tiered = Sequencer.take_over, [], []

    def lose_lease(process):
        process.view.take(
            WatchUpdate(process.view.revision, [(f"{KEYS.live}{process.node.id}", None)], False)
        )

    async def take_over_and_lose_lease(sequencer):
        await take_over(sequencer)
        left.append(process := world.RUNNING.get())
        process.owned.on_open = lambda _: tiered.append(process)
        asyncio.get_running_loop().call_soon(lose_lease, process)
        await asyncio.sleep(0)  # The news and the takeover's end are in one pass of the loop.

    async def story(run):
        for node in run.nodes.values():
            node.process = Process(run, node)
        await asyncio.sleep(5)
        with pytest.raises(NotOwnerError):
            left[0].owned.get(PART)
        assert left[0] not in tiered  # Nothing would ever tell the tier to let go of it.

    monkeypatch.setattr(Sequencer, "take_over", take_over_and_lose_lease)
    simulate(0, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("policy", ["delete", "ephemeral"])
def test_a_replaced_sequencer_sends_on_a_reader_that_has_got_further_elsewhere(monkeypatch, policy):
    async def story(run):
        run.put(f"{KEYS.topics}7", Topic("t", 7, 1, {"cleanup_policy": policy}))
        nodes = await run.start()
        old = next(node for node in nodes if node.process.partition())
        old.process.deaf = True
        run.etcd.apply(EtcdTransaction(deletes=[f"{KEYS.live}{old.id}"]))
        await asyncio.sleep(5)
        new = next(node for node in nodes if node is not old and node.process.partition())
        append(new, 0)
        await asyncio.sleep(1)
        end_offset = new.process.partition().high_watermark
        with pytest.raises(NotOwnerError):
            await old.process.partition().read(end_offset, 0, 1)
        with pytest.raises(OffsetOutOfRangeError):
            await new.process.partition().read(end_offset + 1, 0, 1)

    simulate(0, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_after_a_recovery_a_short_copy_does_not_end_what_another_has_more_of(monkeypatch):
    async def story(run):
        nodes = await run.start()
        for sequence in range(2):
            append(next(node for node in nodes if node.process.partition()), sequence)
            await asyncio.sleep(5)
        short, *longer = (node for node in nodes if node.disk.copies)
        next(iter(short.disk.copies.values())).blocks.pop()  # As if a takeover had kept the last.
        for node in nodes:
            node.process.kill()
        run.etcd.replace({}, 1)
        for node in nodes:
            await run.disasters.recover(node)
        for node in [*(each for each in nodes if each not in longer), *longer]:
            run.restart(node)
            run.put(f"{KEYS.live}{node.id}", 0)
            await asyncio.sleep(5)
        assert [info.end_offset for info in run.listed()][:1] == [2]

    simulate(0, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_evicted_copies_that_a_recovery_lists_again_still_hide_what_was_aborted(monkeypatch):
    async def story(run):
        nodes, out = list(run.nodes.values()), LogId(8, 0)
        for node in nodes:
            node.process = Process(run, node)
            drop = node.disk.drop  # As on a node that is slow to sweep.
            node.disk.drop = lambda log, segment, drop=drop, **_: drop(
                log, segment, quarantine=True
            )
        transforming = asyncio.create_task(run.pipeline.transform())
        await run.until(lambda: run.counts["aborts"] > 12, "the pipeline does not move")
        transforming.cancel()
        await asyncio.sleep(10)
        assert min(info.base_offset for info in run.listed(out)) > 20
        process = next(node.process for node in nodes if node.process.partition(pipeline.PART))
        await process.spawn((partition := process.partition(pipeline.PART)).evict())
        await partition.sequencer.renew()  # This segment's state has forgotten every abort.
        run.catalog.topics["out"].settings["local_retention_bytes"] = -1  # So that they are read.
        await run.disasters.strike()
        await asyncio.sleep(10)
        await run.pipeline.check()

    simulate(5, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_batch_that_is_acked_after_the_upload_that_was_due_for_it_is_tiered(monkeypatch):
    async def story(run):
        for node in run.nodes.values():
            node.process, node.disk.slowness = Process(run, node), 2.0
        await asyncio.sleep(5)
        append(next(node for node in run.nodes.values() if node.process.partition()), 0)
        await run.until(lambda: run.etcd.read(KEYS.ranges(LOG)), "it is never uploaded")

    simulate(2, monkeypatch, story)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_slow_writer_of_a_manifest_does_not_take_back_the_record_of_a_later_one(monkeypatch):
    async def story(run):
        for node in run.nodes.values():
            node.process = Process(run, node)
        await asyncio.sleep(5)
        slow, quick = (node.process for node in list(run.nodes.values())[:2])
        store, garbage, recorded = slow.remote_metadata, slow.remote_metadata._garbage, []

        async def overtaken(*arguments):
            run.put("/elsewhere", 0)  # The next manifest gets a later revision.
            await quick.context.run(asyncio.create_task, quick.remote_metadata.flush())
            recorded.append(run.etcd.keys[KEYS.manifested].value)
            return await garbage(*arguments)

        store._garbage = overtaken
        await slow.context.run(asyncio.create_task, store.flush())
        assert int(run.etcd.keys[KEYS.manifested].value) >= int(recorded[0])

    simulate(2, monkeypatch, story)
