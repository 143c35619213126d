"""The nearest of Kafka's errors to each of ours. That depends on the call, as in Kafka."""

import logging

from kio.schema.errors import ErrorCode as Code

from tailrace._errors import BY_CODE, TailraceError

Table = dict[str, Code]
"""By our code. Under "" stands the answer to any other error that can be retried."""

_log = logging.getLogger(__name__)
_COMMON: Table = {
    "unknown_topic": Code.unknown_topic_or_partition,
    "unknown_partition": Code.unknown_topic_or_partition,
    "invalid_topic": Code.invalid_topic_exception,
    "invalid_argument": Code.invalid_request,
    "invalid_setting": Code.invalid_config,
    "offset_out_of_range": Code.offset_out_of_range,
    "limit_exceeded": Code.policy_violation,
    "not_authorized": Code.topic_authorization_failed,
    "authentication": Code.topic_authorization_failed,
    "disk_full": Code.kafka_storage_error,
    "storage": Code.kafka_storage_error,
}
PARTITION: Table = _COMMON | {"": Code.not_leader_or_follower}
PRODUCE: Table = PARTITION | {
    "outcome_unknown": Code.request_timed_out,
    "overloaded": Code.request_timed_out,
    "not_enough_replicas": Code.not_enough_replicas,
    "corrupt_batch": Code.corrupt_message,
    "invalid_record": Code.invalid_record,
    "record_too_large": Code.message_too_large,
    "out_of_sequence": Code.out_of_order_sequence_number,
    "fenced": Code.invalid_producer_epoch,
    "transaction_aborted": Code.invalid_producer_epoch,
    "transaction_state": Code.invalid_txn_state,
    "not_enlisted": Code.not_enough_replicas,
    "unknown_transaction": Code.invalid_producer_id_mapping,
}
TOPIC: Table = _COMMON | {"": Code.request_timed_out, "topic_exists": Code.topic_already_exists}
METADATA: Table = TOPIC | {"": Code.leader_not_available}
_COORDINATOR: Table = _COMMON | {
    "": Code.coordinator_not_available,
    "not_owner": Code.not_coordinator,
    "disk_full": Code.coordinator_not_available,
    "storage": Code.coordinator_not_available,
}
GROUP: Table = _COORDINATOR | {
    "not_authorized": Code.group_authorization_failed,
    "authentication": Code.group_authorization_failed,
    "invalid_argument": Code.invalid_group_id,
    "limit_exceeded": Code.group_max_size_reached,
    "unknown_member": Code.unknown_member_id,
    "group_active": Code.unknown_member_id,
    "rebalanced": Code.illegal_generation,
    "rebalancing": Code.rebalance_in_progress,
    "fenced": Code.fenced_instance_id,
    "inconsistent_protocol": Code.inconsistent_group_protocol,
    "session_timeout": Code.invalid_session_timeout,
    "unknown_group": Code.group_id_not_found,
}
COMMIT: Table = GROUP | {"limit_exceeded": Code.invalid_commit_offset_size}
TRANSACTION: Table = _COORDINATOR | {
    "unavailable": Code.concurrent_transactions,
    "not_authorized": Code.transactional_id_authorization_failed,
    "authentication": Code.transactional_id_authorization_failed,
    "fenced": Code.invalid_producer_epoch,
    "transaction_aborted": Code.invalid_producer_epoch,
    "transaction_state": Code.invalid_txn_state,
    "unknown_transaction": Code.invalid_producer_id_mapping,
}


def code_for(error: TailraceError | None, table: Table) -> Code:
    if error is None:
        return Code.none
    if error.code in table:
        return table[error.code]
    if BY_CODE.get(error.code, TailraceError).retriable:
        return table[""]
    _log.error("a Kafka client is told of an unknown server error: %s", error)
    return Code.unknown_server_error


def message_of(error: TailraceError | None) -> str | None:
    return str(error)[:1000] if error else None
