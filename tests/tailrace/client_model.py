"""Drives real clients through seeded mishaps, and checks their promises against the log.

    python -m tests.tailrace.client_model URL MODEL FIRST_SEED SEEDS

It has a process of its own, since it stops that process and sends it signals.
"""

import asyncio
import collections
import contextlib
import inspect
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import tailrace
from tailrace import aio
from tailrace._transport.driver import ReentryError
from tests.support import Raw, records

CLIENT_FOLDER = str(Path(tailrace.__file__).parent)
SESSION_SECONDS = 1.0
counts = collections.Counter()


class MishapError(Exception):
    """What the application's own code raises."""


class Interrupt(KeyboardInterrupt):
    """What its signal handler raises."""


def interrupt():
    raise Interrupt


def signalled(dice, handler, odds=0.5):
    """Perhaps raise a signal inside the client."""
    point = int(2 ** dice.uniform(0, 9))
    return signalled_at(point, handler) if dice.random() < odds else contextlib.nullcontext()


@contextlib.contextmanager
def signalled_at(point, handler, handling=None):
    """Raise a signal inside the client, at the nth of the points where Python handles them.

    With `handling`, only those points count at which an error of that class is being handled.
    """
    left = itertools.count(point, -1)

    def profile(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(CLIENT_FOLDER)
        # Python handles none as it throws into a generator. One raised there skips `finally`.
        resumes = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
        is_throw = resumes and sys.exception()
        is_ours &= not handling or isinstance(sys.exception(), handling)
        if event in ("call", "c_return") and is_ours and not is_throw and next(left) == 0:
            counts["signals"] += 1
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def pause():
    """Stop this process for longer than a member's session."""
    counts["pauses"] += 1
    script = f"kill -STOP {os.getpid()}; sleep {1.3 * SESSION_SECONDS}; kill -CONT {os.getpid()}"
    subprocess.run(["sh", "-c", script], check=True)


def evict(url, group, consumer):
    counts["evictions"] += 1
    member = consumer._core._membership.member
    with Raw(url) as raw:
        raw.call("leave", group=group, member={"id": member.id, "instance": member.instance})


class Ledger:
    """What each sender was told. Values are numbers, in the order in which their sends began."""

    def __init__(self, dice):
        self.dice, self.numbers = dice, itertools.count()
        self.receipts = []
        self.bad = set()

    def draw(self):
        """Some records have no key, and some are too large."""
        number, kind = next(self.numbers), self.dice.choices(range(3), (50, 1, 1))[0]
        if kind:
            self.bad.add(number)
        value = (b"%d" % number).ljust(3000 if kind == 2 else self.dice.choice((8, 900)))
        return value, None if kind == 1 else b"%d" % (number % 3)

    def check(self, url, topic):
        stored = records(url, topic)
        places = {int(record.value): (record.partition, record.offset) for record in stored}
        assert len(places) == len(stored), "a record is stored twice"
        assert not self.bad & places.keys()
        for receipt, numbers, result in self.receipts:
            assert receipt.done(), "a receipt is left open"
            try:
                ack, error = result(), None
            except tailrace.TailraceError as raised:
                error = raised
            if error:
                counts["failed"] += 1
                assert error.maybe_written or not places.keys() & numbers, error
                if isinstance(error, tailrace.InvalidRecordError | tailrace.RecordTooLargeError):
                    assert self.bad.intersection(numbers), "a record has failed for its neighbour"
                    assert set(numbers) - self.bad <= places.keys()
            else:
                counts["stored"] += 1
                assert places[numbers[0]] == (ack.partition, ack.offset)
                assert places.keys() >= set(numbers)
        for key in {record.key for record in stored}:
            numbers = [int(record.value) for record in stored if record.key == key]
            assert numbers == sorted(numbers), "records of one key are out of order"


def strict_topic(url, topic):
    with tailrace.Admin(url) as admin:
        options = {"cleanup_policy": "compact", "max_message_bytes": 2000, "flush_messages": 10**6}
        admin.create_topic(topic, partitions=2, **options)


def producer_model(url, topic, dice):
    """Handlers raise, send, flush and close inside the producer's calls, and the process pauses."""
    strict_topic(url, topic)
    ledger, earlier_pauses = Ledger(dice), counts["pauses"]

    def quietly(call):
        with contextlib.suppress(tailrace.TailraceError):
            call()

    def send_in_handler():
        number = next(ledger.numbers)
        try:
            receipt = producer.send(topic, b"%d" % number, key=b"handler")
        except ReentryError:
            counts["refused in a handler"] += 1
            ledger.bad.add(number)
        else:
            counts["sent in a handler"] += 1
            ledger.receipts.append((receipt, [number], receipt.result))

    handlers = [lambda: quietly(producer.close), lambda: quietly(producer.flush)]
    handlers += [send_in_handler] * 2 + [interrupt] * 4
    for turn in range(12):
        # In the first turn, a pause outlasts the time that the records have for their delivery.
        timeout = {} if turn else {"delivery_timeout": SESSION_SECONDS}
        producer = tailrace.Producer(url, buffer_bytes=dice.choice((8000, 10**6)), **timeout)
        for step in range(25):
            rows = [ledger.draw() for _ in range(dice.choice((1, 1, 1, 30)))]
            handler = dice.choice(handlers) if turn else interrupt
            try:
                with signalled(dice, handler):
                    if len(rows) == 1:
                        receipt = producer.send(topic, rows[0][0], key=rows[0][1])
                    else:
                        values, keys = zip(*rows, strict=True)
                        receipt = producer.send_many(topic, values, keys=keys)
                ledger.receipts.append((receipt, [int(v) for v, _ in rows], receipt.result))
                if not turn and step >= 3 and counts["pauses"] == earlier_pauses:
                    pause()
                with signalled(dice, handler):
                    dice.choice([receipt.result, producer.flush, receipt.done, receipt.done])()
            except tailrace.ClosedError:
                counts["closed by a handler"] += 1
                break
            except (Interrupt, tailrace.InvalidRecordError, tailrace.RecordTooLargeError):
                pass
            except (tailrace.DeliveryTimeoutError, tailrace.BufferFullError):
                assert not turn
        with contextlib.suppress(Interrupt), signalled(dice, interrupt):
            quietly(producer.close)
        quietly(producer.close)
    ledger.check(url, topic)


async def cancelled_at_random(dice, call):
    """Return its result, or raise MishapError if it was cancelled."""
    task = asyncio.ensure_future(call)
    if dice.random() < 0.3:
        for _ in range(int(2 ** dice.uniform(0, 5))):
            await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        counts["cancellations"] += 1
        raise MishapError
    return task.result()


async def aio_producer_model(url, topic, dice):
    """Many tasks send at once into a small buffer, and some are cancelled."""
    strict_topic(url, topic)
    ledger, outcomes = Ledger(dice), {}

    async def send(count):
        rows = [ledger.draw() for _ in range(count)]
        if count == 1:
            receipt = await producer.send(topic, rows[0][0], key=rows[0][1])
        else:
            values, keys = zip(*rows, strict=True)
            receipt = await producer.send_many(topic, values, keys=keys)
        ledger.receipts.append(
            (receipt, [int(v) for v, _ in rows], lambda: outcomes[receipt].result())
        )
        if dice.random() < 0.2:
            await producer.flush()
            assert not isinstance(receipt._outcome(), Exception), "flush has hidden a failure"

    producer = aio.Producer(url, buffer_bytes=dice.choice((8000, 10**5)))
    for _ in range(5):
        calls = [cancelled_at_random(dice, send(dice.choice((1, 1, 1, 20)))) for _ in range(80)]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(outcome, MishapError | tailrace.TailraceError | None), outcome
    with contextlib.suppress(MishapError, tailrace.TailraceError):
        await cancelled_at_random(dice, producer.close())
    with contextlib.suppress(tailrace.TailraceError):
        await producer.close()
    outcomes |= {each: asyncio.ensure_future(each.result()) for each, _, _ in ledger.receipts}
    await asyncio.wait(outcomes.values())
    ledger.check(url, topic)


class Reading:
    """A topic, the callbacks of its only reader, and what that reader has been given.

    The first records of each partition are trimmed, and `on_assign` skips the next few.
    """

    EACH, TRIMMED, SKIPPED = 400, 5, 10

    def __init__(self, url, topic, dice):
        self.url, self.topic, self.dice = url, topic, dice
        self.consumer, self.seen, self.gaps = None, collections.Counter(), set()
        with tailrace.Admin(url) as admin, tailrace.Producer(url) as producer:
            admin.create_topic(topic, partitions=3)
            for partition, first in itertools.product(range(3), range(0, self.EACH, 50)):
                values = [b"%d %d" % (partition, n) for n in range(first, first + 50)]
                producer.send_many(topic, values, partition=partition).result()
            admin.reset_group(topic, 0, topics=[topic])
            admin.delete_records(topic, 0, self.TRIMMED)
        firsts = self.TRIMMED, self.SKIPPED, self.SKIPPED
        self.expected = {b"%d %d" % (p, n) for p in range(3) for n in range(firsts[p], self.EACH)}
        self.options = {"group": topic, "session_timeout": SESSION_SECONDS, "fetch_bytes": 1000}

    def stumble(self):
        if self.dice.random() < 0.4:
            counts["raising callbacks"] += 1
            raise MishapError

    def to_skip(self, keys):
        return [key for key in keys if key[1] and self.consumer.position(*key) < self.SKIPPED]

    def on_assign(self, keys):
        for key in self.to_skip(keys):
            self.stumble()
            self.consumer.seek(*key, self.SKIPPED)

    def on_gap(self, gap):
        self.stumble()
        self.gaps.add((gap.partition, gap.first_offset, gap.last_offset))

    def take(self, record):
        assert record.value in self.expected, "a record has come before on_assign had finished"
        assert self.gaps or record.partition, "a record has come before on_gap had finished"
        self.seen[record.value] += 1

    def upset(self, odds):
        """The process's first chance is a pause, and its second an eviction."""
        if self.dice.random() < odds or not counts["evictions"]:
            pauses = not counts["pauses"] or self.dice.random() < 0.1
            pause() if pauses else evict(self.url, self.topic, self.consumer)

    def check(self):
        assert self.seen.keys() == self.expected, "a loop has ended without seeing everything"
        assert self.gaps == {(0, 0, self.TRIMMED - 1)}


SURVIVED = (Interrupt, MishapError, tailrace.RebalancedError)


def consumer_model(url, topic, dice):
    """A loop goes on through every mishap. A consumer that a handler closes is replaced."""
    reading = Reading(url, topic, dice)
    callbacks = {"on_assign": reading.on_assign, "on_gap": reading.on_gap}
    callbacks["on_revoke"] = lambda _: reading.stumble()
    while True:
        consumer = reading.consumer = tailrace.Consumer(url, topic, **reading.options, **callbacks)
        loop = consumer.read_to_end()
        while True:
            handler = consumer.close if dice.random() < 0.1 else interrupt
            try:
                with signalled(dice, handler):
                    if dice.random() < 0.2:
                        list(map(reading.take, consumer.poll(0, 30)))
                    for _ in range(dice.randrange(1, 60)):
                        reading.take(next(loop))
                reading.upset(0.08)
                if dice.random() < 0.5:
                    with signalled(dice, handler):
                        consumer.commit()
            except StopIteration:
                consumer.close()
                return reading.check()
            except tailrace.ClosedError:
                counts["closed by a handler"] += 1
                break
            except SURVIVED:
                pass


async def aio_consumer_model(url, topic, dice):
    """The same with cancellations, which also cut into the callbacks."""
    reading = Reading(url, topic, dice)

    async def on_assign(keys):
        for key in reading.to_skip(keys):
            await asyncio.sleep(0)
            reading.stumble()
            await consumer.seek(*key, reading.SKIPPED)

    async def on_gap(gap):
        await asyncio.sleep(0)
        reading.on_gap(gap)

    async def read_some():
        if dice.random() < 0.2:
            list(map(reading.take, await consumer.poll(0, 30)))
        for _ in range(dice.randrange(1, 60)):
            if (record := await anext(loop, None)) is None:
                return False
            reading.take(record)
        return True

    callbacks = {"on_assign": on_assign, "on_gap": on_gap}
    consumer = reading.consumer = aio.Consumer(url, topic, **reading.options, **callbacks)
    loop = consumer.read_to_end()
    while True:
        with contextlib.suppress(*SURVIVED):
            if not await cancelled_at_random(dice, read_some()):
                break
            reading.upset(0.08)
            await cancelled_at_random(dice, consumer.commit())
    await consumer.close()
    reading.check()


def check_copied_once(url, topic, reading):
    copied = collections.Counter(record.value for record in records(url, f"{topic}-out"))
    assert copied == collections.Counter(reading.expected), "the output is not the input, once"


def pipeline_model(url, topic, dice):
    """A loop is read in transactions, which abort at random."""
    reading = Reading(url, topic, dice)
    callbacks = {"on_assign": reading.on_assign, "on_gap": reading.on_gap}
    with (
        tailrace.Consumer(url, topic, **reading.options, **callbacks) as consumer,
        tailrace.Producer(url, transactional_id=topic) as producer,
    ):
        reading.consumer, loop, ended = consumer, consumer.read_to_end(), False
        while not ended:
            with contextlib.suppress(*SURVIVED), signalled(dice, interrupt):
                with producer.transaction(consumer):
                    taken = list(itertools.islice(loop, 80))
                    for record in taken:
                        producer.send(f"{topic}-out", record.value)
                    reading.upset(0.1)
                    if dice.random() < 0.2:
                        counts["aborts"] += 1
                        raise MishapError
                ended = len(taken) < 80
            if not ended and dice.random() < 0.5:
                loop = consumer.read_to_end()
            elif not ended:  # One that has ended stays so, although an abort has gone back.
                loop = itertools.chain(loop, consumer.read_to_end())
    check_copied_once(url, topic, reading)


async def aio_pipeline_model(url, topic, dice):
    reading = Reading(url, topic, dice)

    async def on_assign(keys):
        for key in reading.to_skip(keys):
            await consumer.seek(*key, reading.SKIPPED)

    async def step():
        async with producer.transaction(consumer):
            taken = 0
            async for record in consumer.read_to_end():
                await producer.send(f"{topic}-out", record.value)
                if (taken := taken + 1) == 80:
                    break
            reading.upset(0.1)
            if dice.random() < 0.2:
                counts["aborts"] += 1
                raise MishapError
        return taken < 80

    callbacks = {"on_assign": on_assign, "on_gap": reading.on_gap}
    async with (
        aio.Consumer(url, topic, **reading.options, **callbacks) as consumer,
        aio.Producer(url, transactional_id=topic) as producer,
    ):
        reading.consumer = consumer
        while True:
            with contextlib.suppress(*SURVIVED):
                if await cancelled_at_random(dice, step()):
                    break
    check_copied_once(url, topic, reading)


MODELS = {
    name.removesuffix("_model"): model
    for name, model in list(globals().items())
    if name.endswith("_model")
}


def main(url, name, first_seed, seeds):
    logging.getLogger("tailrace").addHandler(logging.NullHandler())
    for seed in range(int(first_seed), int(first_seed) + int(seeds)):
        print("seed", seed, file=sys.stderr)
        outcome = MODELS[name](url, f"{name}-{os.getpid()}-{seed}", random.Random(seed))
        if asyncio.iscoroutine(outcome):
            asyncio.run(outcome)
    print(*sorted(name for name, count in counts.items() if count), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
