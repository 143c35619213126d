"""Tailrace's clients: all that an application imports. `tailrace.aio` has them for asyncio.

This package owns the public names, the wire messages and the record format. It imports none of
the broker's packages, and loads numba only when a producer or a consumer is made.
"""

from tailrace._client.blocking import Admin, Consumer, Producer, Receipt
from tailrace._embedded import EmbeddedBroker
from tailrace._errors import (
    BrokerUnavailableError,
    BufferFullError,
    ClosedError,
    CorruptBatchError,
    DataLossError,
    DeliveryTimeoutError,
    DiskFullError,
    InvalidArgumentError,
    InvalidRecordError,
    InvalidSettingError,
    InvalidTopicError,
    LogRewoundError,
    OffsetOutOfRangeError,
    OutcomeUnknownError,
    ProtocolError,
    RecordTooLargeError,
    StartupError,
    StorageError,
    TailraceError,
    TopicExistsError,
    UnknownPartitionError,
    UnknownTopicError,
    WaitTimeoutError,
)
from tailrace._values import (
    Ack,
    BrokerInfo,
    Gap,
    PartitionDescription,
    Record,
    TopicDescription,
    WorkerInfo,
)

__version__ = "0.1.0"

__all__ = [
    "Ack",
    "Admin",
    "BrokerInfo",
    "BrokerUnavailableError",
    "BufferFullError",
    "ClosedError",
    "Consumer",
    "CorruptBatchError",
    "DataLossError",
    "DeliveryTimeoutError",
    "DiskFullError",
    "EmbeddedBroker",
    "Gap",
    "InvalidArgumentError",
    "InvalidRecordError",
    "InvalidSettingError",
    "InvalidTopicError",
    "LogRewoundError",
    "OffsetOutOfRangeError",
    "OutcomeUnknownError",
    "PartitionDescription",
    "Producer",
    "ProtocolError",
    "Receipt",
    "Record",
    "RecordTooLargeError",
    "StartupError",
    "StorageError",
    "TailraceError",
    "TopicDescription",
    "TopicExistsError",
    "UnknownPartitionError",
    "UnknownTopicError",
    "WaitTimeoutError",
    "WorkerInfo",
]
