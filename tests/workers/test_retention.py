import pytest

from tailrace import Gap, OffsetOutOfRangeError

HOUR = 3600


def trimmed(last):
    return Gap("t", 0, 0, last, "trimmed")


def test_age_counts_from_the_last_write_and_a_quiet_topic_expires_too(open_log, clock):
    log = open_log(retention_ms=HOUR * 1000, segment_bytes=1)
    for _ in range(3):
        log.append([b"v"])
        clock.seconds += 0.4 * HOUR
    log.stop()
    log.open()
    log.check()
    assert log.read() == [trimmed(0), (1, b"v"), (2, b"v")]
    clock.seconds += 0.7 * HOUR
    log.check()
    assert (log.read(), log.files()) == ([trimmed(2)], [])
    log.crash()
    log.open()
    assert log.append([b"v"]) == 3


@pytest.mark.parametrize("timestamp_ms", [4_102_444_800_000, 0, -1])
def test_a_records_own_timestamp_plays_no_part(open_log, clock, timestamp_ms):
    log = open_log(retention_ms=HOUR * 1000)
    log.append([[b"v", None, timestamp_ms]])
    log.check()
    assert log.read() == [(0, b"v")]
    clock.seconds += HOUR
    log.check()
    assert log.read() == [trimmed(0)]


def test_a_trickle_does_not_keep_old_records_alive(open_log, clock):
    log = open_log(retention_ms=HOUR * 1000)
    for _ in range(30):
        log.append([b"v"])
        clock.seconds += HOUR / 10
        log.check()
    assert 10 <= log.partition().start_offset <= 21


def test_at_least_retention_bytes_stay_and_at_most_one_segment_more(open_log):
    log = open_log(retention_bytes=20_000, segment_bytes=5000)
    for _ in range(100):
        log.append([bytes(1000)])
    log.check()
    assert 20_000 <= log.partition().size_bytes < 25_000


def test_minus_one_and_plain_compaction_keep_everything(open_log, clock):
    log = open_log(retention_ms=-1)
    log.append([[b"v", b"k"]])
    clock.seconds += 10**9
    log.check()
    log.alter(retention_ms=1, cleanup_policy="compact")
    log.check()
    assert log.read() == [(0, b"v")]
    log.alter(cleanup_policy="compact,delete")
    log.check()
    assert log.read() == [trimmed(0)]


def test_delete_records_cuts_inside_a_batch_and_for_good(open_log):
    log = open_log(flush_messages=100)
    log.append([[b"%d" % n, None, n] for n in range(4)])
    with pytest.raises(OffsetOutOfRangeError):
        log.trim(5)
    log.trim(3)
    log.trim(1)
    log.crash()
    log.open()
    assert (log.read(), log.offset_at(0)) == ([trimmed(2), (3, b"3")], 3)
