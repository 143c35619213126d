"""Every error that Tailrace raises. Those with a `code` also cross the wire."""

from typing import ClassVar

from tailrace._values import Gap


class TailraceError(Exception):
    """The base of every Tailrace error."""

    code: str = ""
    """The stable name of this error on the wire. Empty if it never leaves its process."""

    retriable: ClassVar[bool] = False
    """Whether the same request can succeed later. The clients retry these by themselves."""

    maybe_written: bool = False
    """For a failed send: whether the record may be in the log all the same."""


class InvalidArgumentError(TailraceError, ValueError):
    """A call was given an argument that it cannot take, or came at a time when it cannot."""

    code = "invalid_argument"


class ClosedError(TailraceError):
    """The client was closed, or belongs to the process that this one was forked from."""


class BufferFullError(TailraceError):
    """The producer's buffer stayed full for half of `delivery_timeout`."""


class WaitTimeoutError(TailraceError, TimeoutError):
    """A wait ran out of time. What it waited for is still under way."""

    maybe_written = True


class DeliveryTimeoutError(TailraceError, TimeoutError):
    """A record was not acknowledged within `delivery_timeout`. See `maybe_written`."""


class DataLossError(TailraceError):
    """A reader reached offsets whose records are gone. Its next poll goes on after them."""

    def __init__(self, gap: Gap) -> None:
        super().__init__(gap)
        self.gap = gap


class StartupError(TailraceError):
    """The broker could not start."""

    code = "startup"


class InternalError(TailraceError):
    """The broker met a bug of its own. Its log has the traceback."""

    code = "internal"
    maybe_written = True


class ProtocolError(TailraceError):
    """A message does not follow the wire protocol."""

    code = "bad_request"


class UnsupportedVersionError(ProtocolError):
    """A message has a protocol version that the receiver does not speak."""

    code = "unsupported_version"


class NotAuthorizedError(TailraceError):
    """The client's key lacks the right to do that."""

    code = "not_authorized"


class AuthenticationError(NotAuthorizedError):
    """The broker does not admit the client's key, or is not the broker that the client expects."""

    code = "authentication"


class InvalidSettingError(TailraceError, ValueError):
    """A broker or topic setting is unknown, or has a value that it cannot take."""

    code = "invalid_setting"


class InvalidTopicError(TailraceError, ValueError):
    """A topic's name or partition count is not allowed."""

    code = "invalid_topic"


class TopicExistsError(TailraceError):
    """A topic of that name is already there."""

    code = "topic_exists"


class UnknownTopicError(TailraceError):
    """No topic has that name, or the one that had it was deleted."""

    code = "unknown_topic"


class UnknownPartitionError(TailraceError):
    """The topic has no partition of that number."""

    code = "unknown_partition"


class InvalidRecordError(TailraceError, TypeError, ValueError):
    """A record or a batch of them is malformed."""

    code = "invalid_record"


class CorruptBatchError(InvalidRecordError):
    """A batch does not match its CRC."""

    code = "corrupt_batch"


class RecordTooLargeError(TailraceError):
    """A record or a batch is over the topic's `max_message_bytes`."""

    code = "record_too_large"


class OffsetOutOfRangeError(TailraceError):
    """A reader asked for an offset past the end of the log."""

    code = "offset_out_of_range"


class LogRewoundError(TailraceError):
    """Records that this reader has seen did not survive, and their offsets are used again.

    The next poll goes on from `offset`, where the log forked.
    """

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(topic, partition, offset)
        self.topic = topic
        self.partition = partition
        self.offset = offset

    def __str__(self) -> str:
        return (
            f"partition {self.partition} of topic {self.topic!r} was rewound to offset "
            f"{self.offset}: records already read from there on are no longer in the log"
        )


class DiskFullError(TailraceError):
    """The broker's disk is full, or has less than `min_free_bytes` left."""

    code = "disk_full"


class StorageError(TailraceError):
    """The broker could not read, write or sync one of its files."""

    code = "storage"


class BrokerUnavailableError(TailraceError):
    """The broker, or the worker that owns the partition, does not answer."""

    code = "unavailable"
    retriable = True


class OutcomeUnknownError(BrokerUnavailableError):
    """A request was sent and its answer was lost, so it may or may not have taken effect."""

    code = "outcome_unknown"
    maybe_written = True


class NotEnoughReplicasError(BrokerUnavailableError):
    """Fewer nodes can be reached than `min_replicas`, or a repeated batch has fewer copies."""

    code = "not_enough_replicas"


class OverloadedError(TailraceError):
    """The client has more bytes in flight than its credit allows."""

    code = "overloaded"
    retriable = True


class NotOwnerError(TailraceError):
    """The partition is owned elsewhere. Fresh metadata says where."""

    code = "not_owner"
    retriable = True


class OutOfSequenceError(TailraceError):
    """A batch arrived without the one that its producer sent before it."""

    code = "out_of_sequence"
    retriable = True


class LimitExceededError(TailraceError):
    """The broker has as many groups, members, offsets or producers as it allows."""

    code = "limit_exceeded"


class RebalancedError(TailraceError):
    """The consumer has lost the partition, or its place in the group. Its next poll goes on."""

    code = "rebalanced"


class UnknownGroupError(TailraceError):
    """No group of that name has members or committed offsets."""

    code = "unknown_group"


class GroupActiveError(TailraceError):
    """The group has members, so nobody else may change its offsets."""

    code = "group_active"


class FencedError(TailraceError):
    """A newer client has taken this one's `transactional_id` or `member_id`."""

    code = "fenced"


class TransactionAbortedError(FencedError):
    """Only this transaction is fenced, by its time-out or an operator. The next one may begin."""

    code = "transaction_aborted"


class UnknownTransactionError(TailraceError):
    """That `transactional_id` has no open transaction."""

    code = "unknown_transaction"


class NotEnlistedError(TailraceError):
    """The partition has not been told that it is part of the transaction."""

    code = "not_enlisted"
    retriable = True


BY_CODE: dict[str, type[TailraceError]] = {
    error.code: error
    for error in list(globals().values())
    if isinstance(error, type) and issubclass(error, TailraceError) and error.code
}
