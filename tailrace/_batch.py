"""What `poll_batches` hands to applications."""

from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    import numpy as np
    import pyarrow
    from numpy.typing import NDArray


class RecordBatch(Struct, frozen=True, eq=False):
    """Some records of one partition, by column, with no Python object for each.

    Value `i` is the `value_lengths[i]` bytes of `data` from `value_starts[i]`. A length of -1
    stands for None. Keys are found likewise.
    """

    topic: str
    partition: int
    data: "NDArray[np.uint8]"
    offsets: "NDArray[np.int64]"
    timestamps_ms: "NDArray[np.int64]"
    key_starts: "NDArray[np.int64]"
    key_lengths: "NDArray[np.int64]"
    value_starts: "NDArray[np.int64]"
    value_lengths: "NDArray[np.int64]"
    _header_ends: "NDArray[np.int64]"
    """For each record, how many headers it and those before it have."""
    _headers: "NDArray[np.int64]"
    """Four rows: the starts and the lengths of the names, and of the values."""

    def __len__(self) -> int:
        return len(self.offsets)

    def __repr__(self) -> str:
        return f"<RecordBatch: {len(self)} records of {self.topic!r}, partition {self.partition}>"

    def to_arrow(self) -> "pyarrow.RecordBatch":
        """A copy, with the columns of `tailrace export`. It needs pyarrow."""
        from tailrace._records.arrow import to_arrow

        return to_arrow(self)
