"""One log on five simulated nodes, which run the real code from the partition down to the member.

Leases come and go at random, so there are often several sequencers. SEEDS sets how many runs there
are, from FIRST_SEED on.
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

from tailrace import _wire as wire
from tailrace._errors import (
    NotEnoughReplicasError,
    NotOwnerError,
    OffsetOutOfRangeError,
    TailraceError,
)
from tailrace._records import layout
from tests.cluster import world
from tests.support import producer_batch
from workers.api.copies import Vitals
from workers.api.roster import Node
from workers.api.settings import BrokerSettings
from workers.api.topics import Catalog, Topic
from workers.cluster.caretaker import Caretaker
from workers.cluster.documents import Charter, Keys, Log, Placed
from workers.cluster.etcd import News
from workers.cluster.fleet import Fleet
from workers.cluster.listing import PlacedSegment
from workers.cluster.member import Member, Seal
from workers.cluster.owned import ClusterPartitions
from workers.cluster.ports import Ports, Transaction
from workers.cluster.shelf import ClusterShelf
from workers.cluster.sweeper import Sweeper
from workers.cluster.view import View
from workers.compaction.rewrite import empty_batch
from workers.tier import restore, service
from workers.tier.cache import NotCachedError
from workers.wal.manifest import SegmentInfo, now_ms
from workers.wal.store import SegmentGoneError

KEYS, LOG, PART = Keys("c"), Log(7, 0), wire.Part("t", 0, 7)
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
        self.member, self.view = Member(node.directory, node.disk), View(KEYS, "id")
        self.fleet = Fleet(node.directory, loop.time, run.dice, 3.0)
        self.store = world.Store(run.etcd, run.weather, self)
        members = world.Members(run.nodes, run.weather, self)
        ports = Ports(
            self.store, KEYS, members, self.fleet, asyncio.Semaphore(4), run.tokens.__next__
        )
        self.owned = ClusterPartitions(settings, 0, self.view)
        caretaker = Caretaker(settings, ports, self.owned)
        sweeper = Sweeper(ports, self.view, self.owned, self.member, node.disk)
        self.owned.connect(ports, node.disk, lambda: None, caretaker.pace)
        self.owned.following, self.view.on_epoch = True, self.owned.on_epoch
        self.view.on_change = self._follow
        if settings.tier_url:
            self.bucket = world.Bucket(run.objects, run.weather, self)
            shelf = ClusterShelf(settings, 0, ports, self.view, self.owned, self.bucket)
            service.Tiering(self.owned, settings, 0, [], lambda _: shelf).start()
            self.spawn(shelf.run())
        self.news = [News(run.etcd.revision, list(run.etcd.read(KEYS.map).items()), True)]
        run.etcd.watchers.append(self.news.append)
        self.spawn(caretaker.run())
        self.spawn(sweeper.run())
        self.spawn(self._listen())

    def _follow(self):
        self.fleet.set_nodes(self.view.roster.nodes, self.view.gone)
        self.owned.follow()

    async def _listen(self):
        cuts = self.run.weather.cuts
        while True:
            if self.store.reachable() and not (self.deaf or self.run.weather.strikes(10)):
                self.store.in_touch = True
                while self.news:
                    revision, changes, whole = self.news.pop(0)
                    in_map = [each for each in changes if each[0].startswith(KEYS.map)]
                    self.view.take(News(revision, in_map, whole))
            for node in self.view.roster.nodes:
                other = self.run.nodes[node.id]
                away = other.process.dead or other.process.held is not None
                cut = {(node.id, self.node.id), (self.node.id, node.id)} & cuts
                vitals = Vitals(other.directory, 1000, news=other.disk.news)
                self.fleet.note(node.directory, None if away or cut else vitals)
            self.owned.tick()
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

    def partition(self):
        with contextlib.suppress(TailraceError):
            return None if self.dead or self.held is not None else self.owned.get(PART)


class Run:
    def __init__(self, seed, tiered):
        self.dice = dice = random.Random(seed)
        self.weather, self.etcd, self.objects = world.Weather(dice), world.Etcd(), {}
        self.tokens, self.counts, self.calm = itertools.count(1), Counter(), False
        self.settings = BrokerSettings(
            data_directory="/nonexistent",
            workers=1,
            cluster_etcd="simulated",
            cluster_repair_bytes_per_second=dice.choice([3000, 10**6]),
            tier_url="file:///nonexistent" if tiered else None,
            tier_object_bytes=5000,
            tier_max_delay_ms=1000,
        )
        self.seen, self.acked, self.lost = {}, {}, []
        """By offset, each batch that anyone was shown; by batch, its offset; the gaps."""
        self.doomed, self.compacted, self.trimmed = set(), set(), 0
        """Batches whose last copy was destroyed, and that a compaction has tried to take."""
        self.holders = {}
        self.ruthless = dice.random() < 0.3
        own = {"replicas": 3, "min_replicas": 2, "segment_bytes": dice.choice([1000, 10**6])}
        own |= {"tiered": tiered, "local_retention_bytes": 0, "retention_ms": -1}
        self.put(KEYS.charter, Charter("id", None))
        self.put(KEYS.catalog, Catalog(10))
        self.put(f"{KEYS.topics}7", Topic("t", 7, 1, own))
        self.nodes = {n: SimpleNamespace(id=n, directory=None) for n in range(NODES)}
        for node in self.nodes.values():
            self.new_disk(node)
            self.put(f"{KEYS.live}{node.id}", 0)

    def put(self, key, value):
        self.etcd.apply(Transaction(puts=[(key, encode(value))]))

    def new_disk(self, node):
        if node.directory:  # The others may hear of it late.
            later = asyncio.get_running_loop().call_later
            later(self.dice.uniform(0, 4), self.put, KEYS.gone + node.directory, 0)
        node.directory = f"{node.id}.{next(self.tokens)}"
        node.disk = world.Disk(self.weather, now_ms)
        self.put(f"{KEYS.nodes}{node.id}", Node(node.id, node.directory, str(node.id % 3)))

    def listed(self):
        stored = self.etcd.read(KEYS.segments(LOG)).values()
        return [msgspec.json.decode(each.value, type=Placed) for each in stored]

    def safe_blocks(self):
        """How many listed copies have each batch synced."""
        return Counter(
            block.data
            for info in self.listed()
            for node in self.nodes.values()
            if node.directory in info.copies and not info.draft
            for copy in filter(None, [node.disk.copies.get(info.id)])
            for block in copy.blocks[: copy.synced]
            if block.good and (block.end_offset <= info.end_offset or not info.sealed)
        )

    def check_complete_copies(self):
        disks = {node.directory: node.disk for node in self.nodes.values()}
        for info in self.listed():
            unlisted = self.holders.get(info.id, set()) - info.copies.keys()
            spare = info.all_lost or sum(info.copies.values()) >= 3
            assert spare or not unlisted & disks.keys(), "a copy that may be needed is unlisted"
            self.holders[info.id] = set(info.copies)
            for disk in (disks.get(d) for d, complete in info.copies.items() if complete):
                if disk and info.id not in disk.harmed:
                    copy = disk.copies.get(info.id)
                    assert copy, "a complete copy is missing"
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
                if await process.owned.released(partition):
                    return None
                assert len(self.weather.synced_on[offset]) >= 1 + (offset == end_offset)
                held_from = max(self.trimmed, partition.listing.record.evicted_offset)
                if offset >= held_from and offset not in self.doomed:  # A repeat, too.
                    assert len(self.weather.synced_on[offset]) >= 2, "an ack below min_replicas"
                return offset

            while (offset := await self.on_any_sequencer(send)) is None:
                pass
            self.note(offset, value)
            self.acked[value] = offset

    async def read_from(self, offset):
        """Return where to go on."""

        async def read(process, partition):
            loaded = asyncio.Event()
            while True:
                try:
                    return await partition.read(offset, 0, 2000)
                except NotCachedError as cold:
                    loaded.clear()
                    cold.load(loaded)
                    await loaded.wait()

        found = await self.on_any_sequencer(read)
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
            below = [offset for offset in self.acked.values() if offset < partition.released_offset]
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
                    partition._until_checkpoint_bytes = 0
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

    def restart(self, node):
        node.process.kill()
        node.disk.drafts.clear()
        node.disk.news += 1
        for copy in node.disk.copies.values():
            copy.sync()
            copy.condition = copy.condition.replace("intact", "recovered")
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
                self.etcd.apply(Transaction(deletes=[f"{KEYS.live}{node.id}"]))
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
            case "wipe":
                self.destroy(node, copies, wipe)
            case "damage" if copy and copy.blocks:
                self.destroy(node, [copy], dice.choice([cut_short, remove, flip]))

    def heal(self, chance):
        dice, weather = self.dice, self.weather
        weather.cuts -= {cut for cut in sorted(weather.cuts, key=str) if dice.random() < chance}
        weather.etcd_down &= dice.random() >= 2 * chance
        for node in self.nodes.values():
            away = node.process.dead or node.process.held is not None
            key = f"{KEYS.live}{node.id}"
            if dice.random() < chance:
                node.disk.slowness, node.process.deaf = 0.0, False
                self.restart(node) if node.process.dead else node.process.resume()
                if key not in self.etcd.keys:
                    self.put(key, 0)
            elif away and dice.random() < 0.5:
                self.etcd.apply(Transaction(deletes=[key]))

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

    async def main(self):
        loop, self.passed = asyncio.get_running_loop(), set()
        for node in self.nodes.values():
            node.process = Process(self, node)
        clients = [*map(self.write, range(3)), self.follow(), self.keep_house()]
        tasks = list(map(asyncio.create_task, clients))
        for task in tasks:
            task.add_done_callback(lambda done: done.cancelled() or done.result())
        self.weather.rate, pace = self.dice.choice([0, 0.003, 0.02]), self.dice.choice([0.5, 1.5])
        self.weather.etcd_seconds = self.dice.choice([0, 0.3])
        self.weather.on_seal = self.after_seal
        self.etcd.watchers.append(lambda _: self.check_complete_copies())
        while loop.time() < FAULTY_SECONDS:
            await asyncio.sleep(self.dice.uniform(0, pace))
            self.fault()
            self.heal(0.25)
            self.check_complete_copies()
        self.weather.rate, self.weather.etcd_seconds, self.calm = 0, 0, True
        self.heal(1)
        count = len(self.acked)
        await self.until(lambda: len(self.acked) > count + 10, "the log does not move")
        for task in tasks:
            task.cancel()
        await asyncio.sleep(10)
        for node in self.nodes.values():
            node.process.member.doubtful.add(LOG)  # As it does every hour.
        await self.until(self.is_repaired, "the copies are not as they should be")
        await self.check_all()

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
    *("etcd", "wipe", "damage", "damage"),
)


def value_of(batch):
    content = bytes(batch)
    return content[content.rindex(b"<") : content.rindex(b">") + 1]


def simulate(seed, monkeypatch, story=Run.main):
    loop, failures = world.Loop(), []

    def create_task(loop, work, context=None):
        task = asyncio.Task(work, loop=loop, context=context)
        if process := (context.get(world.RUNNING) if context else world.RUNNING.get()):
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
        return task

    def fail(_, context):
        failures.append(context.get("exception") or AssertionError(context["message"]))
        loop.stop()

    loop.set_task_factory(create_task)
    loop.set_exception_handler(fail)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", loop.time)
        patch.setattr(time, "time", lambda: 1_800_000_000 + loop.time())
        patch.setattr(os, "sched_yield", lambda: None)
        patch.setattr(Catalog, "with_internal", lambda catalog: catalog.topics)
        patch.setattr(service, "start_threads", lambda _: None)
        patch.setattr(service, "Bucket", lambda *_: world.RUNNING.get().bucket)
        run = Run(seed, tiered=seed % 3 == 2)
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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_fault_loses_a_record_silently_or_stalls_the_log_for_good(monkeypatch, caplog):
    caplog.set_level("CRITICAL")
    counts = Counter()
    for seed in range(FIRST, FIRST + SEEDS):
        print("seed", seed)
        counts += simulate(seed, monkeypatch)
    print(dict(counts))
    kinds = "acks", "trims", "compactions", "objects", "destructions", "losses"
    assert [kind for kind in kinds if not counts[kind]] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("earlier_lease_seconds", [None, 0.3, 5])
def test_a_node_that_gets_a_lease_drops_what_has_moved_while_it_had_none(
    monkeypatch, earlier_lease_seconds
):
    async def story(run):
        run.etcd.apply(Transaction(deletes=[f"{KEYS.live}{number}" for number in run.nodes]))
        for node in run.nodes.values():
            node.process = Process(run, node)
        disk, lease = run.nodes[0].disk, f"{KEYS.live}0"
        await asyncio.sleep(0.2)
        if earlier_lease_seconds:
            run.put(lease, 0)
            await asyncio.sleep(earlier_lease_seconds)
            run.etcd.apply(Transaction(deletes=[lease]))
        await asyncio.sleep(5)
        disk.create(LOG, 1, 0, b"", draft=False)  # Listed no more, and no sequencer knows of it.
        disk.save_seal(LOG, Seal(created=1))
        await asyncio.sleep(5)
        assert 1 in disk.ids(LOG)
        run.put(lease, 0)
        await asyncio.sleep(5)
        assert 1 not in disk.ids(LOG)

    simulate(0, monkeypatch, story)


def append(node, sequence):
    batch = memoryview(bytearray(producer_batch([b"<v>"], 1, 0, sequence)))
    partition = node.process.partition()
    offset = node.process.context.run(partition.append, batch, layout.read_header(batch), True)
    node.process.context.run(partition.end_round)
    return offset


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_repeat_of_what_a_takeover_found_on_one_copy_is_acked_only_once_it_has_two(monkeypatch):
    async def story(run):
        nodes = list(run.nodes.values())
        for node in nodes:
            node.process = Process(run, node)
        await asyncio.sleep(5)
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
            run.etcd.apply(Transaction(deletes=[f"{KEYS.live}{node.id}"]))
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
@pytest.mark.parametrize("policy", ["delete", "ephemeral"])
def test_a_replaced_sequencer_sends_on_a_reader_that_has_got_further_elsewhere(monkeypatch, policy):
    async def story(run):
        run.put(f"{KEYS.topics}7", Topic("t", 7, 1, {"cleanup_policy": policy}))
        nodes = list(run.nodes.values())
        for node in nodes:
            node.process = Process(run, node)
        await asyncio.sleep(5)
        old = next(node for node in nodes if node.process.partition())
        old.process.deaf = True
        run.etcd.apply(Transaction(deletes=[f"{KEYS.live}{old.id}"]))
        await asyncio.sleep(5)
        new = next(node for node in nodes if node is not old and node.process.partition())
        append(new, 0)
        await asyncio.sleep(1)
        end_offset = new.process.partition().released_offset
        with pytest.raises(NotOwnerError):
            await old.process.partition().read(end_offset, 0, 1)
        with pytest.raises(OffsetOutOfRangeError):
            await new.process.partition().read(end_offset + 1, 0, 1)

    simulate(0, monkeypatch, story)
