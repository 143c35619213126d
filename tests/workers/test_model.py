"""A partition against a list, under every operation in any order."""

import shutil
import tempfile
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tailrace import Gap
from tailrace.workers.clock import Clock
from tests.workers.log import Log

RETENTION_SECONDS = 100
rows = st.lists(
    st.tuples(
        st.none() | st.sampled_from([b"", b"a" * 30, b"b" * 700]),
        st.sampled_from([b"", b"k1", b"k2", b"k3", b"a longer key"]),
        st.integers(-1, 50),
    ),
    min_size=1,
    max_size=6,
)
on_disk = precondition(lambda self: not self.ephemeral)


class Machine(RuleBasedStateMachine):
    def __init__(self, mode, policy):
        super().__init__()
        self.now = 1e9
        self.patch = mock.patch("tailrace.workers.clock.current", Clock(self.now_ms, self.now_ms))
        self.patch.start()
        self.root, self.policy, self.ephemeral = tempfile.mkdtemp(), policy, policy == "ephemeral"
        self.log = Log(
            self.root, mode, partitions=3, cleanup_policy=policy, segment_bytes=6000,
            retention_ms=RETENTION_SECONDS * 1000, delete_retention_ms=0,
            ephemeral_buffer_bytes=20_000, min_cleanable_dirty_ratio=0,
        )  # fmt: skip
        self.model = {}
        """By offset: value, key, timestamp, and when it was written."""
        self.start = self.end = 0
        self.may_linger = False

    def now_ms(self):
        return int(self.now * 1000)

    def teardown(self):
        self.log.crash()
        self.patch.stop()
        shutil.rmtree(self.root)

    def move_start(self):
        """Follow the log's start. Return the records that this drops."""
        start = self.log.partition().start_offset
        assert self.start <= start <= self.end
        self.start = start
        return [self.model.pop(offset) for offset in list(self.model) if offset < start]

    def compacted(self, below):
        latest = {row[1]: offset for offset, row in self.model.items() if offset < below}
        kept = {offset for offset in latest.values() if self.model[offset][0] is not None}
        self.model = {o: row for o, row in self.model.items() if o in kept or o >= below}

    @rule(
        batches=st.lists(rows, min_size=1, max_size=4),
        codec=st.sampled_from([None, "zstd"]),
        crowded=st.booleans(),
    )
    def append(self, batches, codec, crowded):
        for batch in batches:
            assert self.log.write(batch, codec=codec) == self.end
            self.model |= {self.end + n: (*row, self.now) for n, row in enumerate(batch)}
            self.end += len(batch)
        for number in (1, 2) if crowded else ():  # So that the round goes through the journal.
            self.log.write([[b"v", b"k"]], number)
        self.log.commit()
        if self.ephemeral and self.move_start():
            assert 5000 < self.log.partition().size_bytes <= 30_000

    @rule(
        place=st.floats(0, 1), max_bytes=st.sampled_from([1, 3000]), timestamp=st.integers(-2, 51)
    )
    def fetch(self, place, max_bytes, timestamp):
        offset = self.start + int(place * (self.end - self.start))
        assert self.log.read(offset, max_bytes) == [
            (o, row[0]) for o, row in self.model.items() if o >= offset
        ]
        assert self.log.offset_at(timestamp) == next(
            (o for o, row in self.model.items() if row[2] >= timestamp), None
        )

    @on_disk
    @rule()
    def roll(self):
        self.log.run(self.log.partition().roll())

    @on_disk
    @rule(seconds=st.sampled_from([1, 60, 250]))
    def retain(self, seconds):
        self.now += seconds
        self.log.check()
        dropped = self.move_start()
        assert all(
            "delete" in self.policy and self.now - row[3] >= RETENTION_SECONDS for row in dropped
        )
        if "delete" in self.policy:
            assert (
                all(self.now - row[3] <= 2 * RETENTION_SECONDS for row in self.model.values())
                or self.may_linger
            )
        self.compacted(self.log.partition().manifest.compacted_offset)

    @precondition(lambda self: "compact" in self.policy)
    @rule()
    def compact(self):
        self.log.compact()
        self.compacted(self.end)

    @rule(place=st.floats(0, 1))
    def delete_records(self, place):
        offset = self.start + int(place * (self.end - self.start))
        self.log.trim(offset)
        self.move_start()
        assert self.start == offset

    @rule(
        policy=st.sampled_from(["delete", "compact", "compact,delete"]),
        size=st.sampled_from([1, 6000, 30_000]),
        flush=st.sampled_from([1, 5]),
    )
    def alter(self, policy, size, flush):
        self.may_linger |= self.policy == "compact"  # That merges segments of any age.
        self.policy = self.policy if self.ephemeral else policy
        self.log.alter(
            cleanup_policy=self.policy,
            segment_bytes=size,
            flush_messages=flush,
            ephemeral_buffer_bytes=max(size, 20_000),
        )
        assert not self.move_start() or self.ephemeral

    @rule(clean=st.booleans())
    def reopen(self, clean):
        self.log.stop() if clean else self.log.crash()
        self.log.open()
        if self.ephemeral:
            end = self.log.partition().high_watermark
            assert end == self.end if clean else end >= self.end
            self.start, self.end, self.model = end, end, {}
        elif not clean:  # What follows the watermark counts as written now.
            self.may_linger = True

    @invariant()
    def a_reader_from_0_is_told_of_all_that_is_gone_and_gets_the_rest(self):
        found = self.log.read()
        gaps = [each for each in found if isinstance(each, Gap)]
        assert found == [*gaps, *((offset, row[0]) for offset, row in self.model.items())]
        assert sum(gap.last_offset - gap.first_offset + 1 for gap in gaps) == self.start
        assert {gap.reason for gap in gaps} <= (
            {"trimmed", "evicted"} if self.ephemeral else {"trimmed"}
        )
        assert self.log.partition().high_watermark == self.end


@pytest.mark.parametrize(
    ("mode", "policy"),
    [
        pytest.param("zero-copy-wal", "compact", marks=pytest.mark.slow),
        ("zero-copy-wal", "delete"),
        ("file", "compact,delete"),
        pytest.param("file", "ephemeral", marks=pytest.mark.slow),
    ],
)
def test_a_partition_behaves_as_its_model(mode, policy):
    run_state_machine_as_test(
        lambda: Machine(mode, policy), settings=settings(max_examples=60, stateful_step_count=40)
    )
