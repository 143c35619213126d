import os
import random

import pytest

from tailrace import Gap, StorageError
from tailrace._protocol.records import layout
from tailrace.workers.api.topics import Catalog
from tests.support import kafka_batch
from tests.workers.log import batch_spans, flip


def fill(log, batches=40, size=3000):
    """Two records a batch. Return them as `Log.read` does."""
    sent = [b"%d:" % n * (size // 6) for n in range(2 * batches)]
    for n in range(0, len(sent), 2):
        log.append([[value, None, n] for value in sent[n : n + 2]])
    return list(enumerate(sent))


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_tail_cut_at_any_byte_leaves_an_exact_prefix_and_a_gap_if_synced(open_log, is_synced):
    log = open_log() if is_synced else open_log(flush_messages=10**6, flush_ms=10**7)
    sent = fill(log, 3, 30)
    log.crash()
    (path,) = log.files()
    start, end = batch_spans(path)[-1]
    saved = {file: file.read_bytes() for file in log.folder.iterdir()}
    for size in range(start, end):
        for file in set(log.folder.iterdir()) - saved.keys():  # A gap is followed by a new segment.
            file.unlink()
        for file, content in saved.items():
            file.write_bytes(content)
        os.truncate(path, size)
        log.open()
        assert log.read() == sent[:4] + [Gap("t", 0, 4, 5, "lost")] * is_synced
        assert log.append([b"next"]) == (6 if is_synced else 4)
        log.crash()


def test_intact_batches_behind_a_tear_never_come_back(open_log):
    log = open_log(flush_messages=10**6, flush_ms=10**7)
    for value in (b"kept", b"torn", b"cut!"):
        log.append([[value, None, 1]])
    log.crash()
    flip(log.files()[0], batch_spans(log.files()[0])[1][1] - 3)
    log.open()
    log.append([[b"same", None, 1]])  # It ends just where the third batch began.
    log.crash()
    log.open()
    assert log.read() == [(0, b"kept"), (1, b"same")]


@pytest.mark.parametrize("field", [7, 9, 11, 16, 18, 24, 26, 60, 500])
@pytest.mark.parametrize("batch", [0, 17, 39])
@pytest.mark.parametrize("keep_index", [True, False])
def test_damage_to_synced_data_loses_that_batch_only_and_says_so(
    open_log, field, batch, keep_index
):
    log = open_log()
    sent = fill(log, size=1000)
    log.stop()
    flip(log.files()[0], batch_spans(log.files()[0])[batch][0] + field)
    if not keep_index:
        log.files(".index")[0].unlink()
    log.open()
    gap = Gap("t", 0, 2 * batch, 2 * batch + 1, "lost")
    assert log.read() == [*sent[: 2 * batch], gap, *sent[2 * batch + 2 :]]
    assert log.append([b"next"]) == 80


def test_a_batch_inside_a_damaged_one_is_not_taken_for_the_next(open_log):
    inner = bytearray(kafka_batch([(1, None, b"forged", [])]))
    layout.stamp(inner, 1, 1)
    log = open_log()
    log.append([bytes(inner), b"second"])
    log.append([b"third"])
    log.stop()
    flip(log.files()[0], layout.LENGTH_AT + 2)
    log.open()
    assert log.read() == [Gap("t", 0, 0, 1, "lost"), (2, b"third")]


@pytest.mark.parametrize("left_bytes", [None, 0, 5000])
def test_offsets_that_were_synced_are_not_reused_when_the_file_is_cut(open_log, left_bytes):
    log = open_log()
    sent = fill(log, 4)
    log.stop()
    path = log.files()[0]
    kept = 2 * sum(end <= (left_bytes or 0) for _, end in batch_spans(path))
    path.unlink() if left_bytes is None else os.truncate(path, left_bytes)
    for end in (8, 9):
        log.open()
        assert log.read()[: kept + 1] == [*sent[:kept], Gap("t", 0, kept, 7, "lost")]
        assert log.append([b"next"]) == end
        log.crash()


def scramble(path):
    path.write_bytes(random.Random(7).randbytes(path.stat().st_size))


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        scramble,
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: os.truncate(path, path.stat().st_size // 3),
        lambda path: flip(path, path.stat().st_size // 2 + 7, 1),
        lambda path: path.write_bytes(path.read_bytes()[16:] * 2),
    ],
    ids=["deleted", "scrambled", "zeroed", "cut", "flipped", "shifted"],
)
@pytest.mark.parametrize("suffix", [".index", ".timeindex"])
def test_a_bad_index_is_rebuilt_and_lookups_equal_a_scan(open_log, suffix, harm):
    log = open_log(segment_bytes=100_000)
    sent = fill(log, 60)
    log.stop()
    sizes = [path.stat().st_size for path in log.files(suffix)]
    for path in log.files(suffix):
        harm(path)
    log.open()
    for offset in reversed(range(len(sent))):
        assert log.offset_at(offset // 2 * 2) == offset // 2 * 2
        assert log.read(offset)[0] == sent[offset]
    log.stop()
    assert all(
        path.stat().st_size >= size for path, size in zip(log.files(suffix), sizes, strict=True)
    )


def test_a_flipped_bit_anywhere_in_the_manifest_or_the_watermark_loses_nothing(open_log):
    log = open_log(segment_bytes=1000)
    sent = fill(log, 3, 600)
    log.stop()
    for path in (log.folder / "manifest", log.folder / "watermark"):
        content = path.read_bytes()
        for position in [*range(0, len(content), 7), len(content) // 2 - 1]:
            flip(path, position)
            log.open()
            assert log.read() == sent
            log.stop()
            path.write_bytes(content)


@pytest.mark.parametrize("harm", [os.unlink, scramble])
def test_without_its_manifest_a_partition_refuses_and_deletes_nothing(open_log, harm):
    log = open_log(partitions=2)
    fill(log, 2)
    log.stop()
    before = log.files()[0].read_bytes()
    harm(log.folder / "manifest")
    log.open()
    with pytest.raises(StorageError, match="manifest"):
        log.append([b"v"])
    assert log.append([b"v"], number=1) == 0
    assert log.files()[0].read_bytes() == before


def test_segments_newer_than_a_restored_manifest_are_not_overwritten(open_log):
    log = open_log(segment_bytes=1)
    log.append([b"a"])
    older = (log.folder / "manifest").read_bytes()
    log.append([b"b"])
    log.stop()
    (log.folder / "manifest").write_bytes(older)
    log.open()
    with pytest.raises(StorageError, match="newer than its manifest"):
        log.append([b"c"])
    assert len(log.files()) == 2


def test_a_damaged_or_missing_watermark_does_not_hide_loss(open_log):
    log = open_log()
    log.append([[b"a", None, 1]])
    log.append([[b"b", None, 2]])
    log.stop()
    flip(log.files()[0], 65)
    flip(log.folder / "watermark", 9)
    log.open()
    assert log.read() == [Gap("t", 0, 0, 0, "lost"), (1, b"b")]
    assert log.offset_at(0) == 0
    log.stop()
    for path in (log.files()[0], log.folder / "watermark"):
        path.unlink()
    log.open()
    with pytest.raises(StorageError, match="is missing"):
        log.read()


def test_deleting_a_topic_removes_a_partition_that_cannot_be_opened(open_log):
    log = open_log()
    log.append([b"a"])
    log.stop()
    scramble(log.folder / "manifest")
    log.open()
    log.call(log.owned.apply, Catalog(2))
    assert not log.folder.exists()
