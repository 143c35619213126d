"""Keeps a worker that has outlived a fork of the log from settling the records that came after."""

from msgspec.structs import replace

from tailrace._protocol import wire
from tailrace.workers.partitions import epochs
from tailrace.workers.wal.reader import NO_LIMIT


def without_forked(
    part: wire.SettlePart, log_epochs: epochs.Epochs
) -> tuple[wire.SettlePart, list[int]]:
    """Take out the jobs whose records the log has lost since their take, and list them."""

    def fork_after(epoch: int) -> int:
        return epochs.end_of(log_epochs, epoch, NO_LIMIT) if epoch else NO_LIMIT

    fork, others = fork_after(part.epoch), part.other_epochs
    if fork == NO_LIMIT and not others:
        return part, []
    listed = (*part.acks, *part.released, *part.renewed, *(each.offset for each in part.failures))
    forked = {n for n in listed if n >= (fork_after(others[n]) if n in others else fork)}
    kept = replace(
        part,
        acks=[n for n in part.acks if n not in forked],
        released=[n for n in part.released if n not in forked],
        renewed=[n for n in part.renewed if n not in forked],
        failures=[each for each in part.failures if each.offset not in forked],
    )
    return kept, sorted(forked)
