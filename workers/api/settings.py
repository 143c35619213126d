"""The broker's settings, as every process of it gets them. docs/settings.md explains each."""

from typing import Annotated

from msgspec import Struct

from tailrace._limits import GIB, KIB, MIB
from tailrace._wire import DEFAULT_URL
from workers.api.setting_kinds import (
    HOUR_MS,
    Choice,
    Count,
    Milliseconds,
    Size,
    bucket_url,
    host_and_port,
    http_url,
    http_urls,
    plain_name,
    switch,
    text,
)
from workers.api.topics import Topic, TopicSettings

ZERO_COPY = "zero-copy-wal"
MAX_WORKERS = 128


class BrokerSettings(Struct, frozen=True, kw_only=True):
    data_directory: Annotated[str, text] = "./data"
    log_directory: Annotated[str | None, text] = None
    log_format: Annotated[str | None, Choice(("text", "json"))] = None
    log_file_bytes: Annotated[int, Size(KIB)] = 16 * MIB
    log_files: Annotated[int, Count(2, 100)] = 5
    listen: Annotated[str, text] = DEFAULT_URL
    secret_key_file: Annotated[str | None, text] = None
    allow_list_file: Annotated[str | None, text] = None
    insecure: Annotated[bool, switch] = False
    metrics_listen: Annotated[str | None, host_and_port] = None
    metrics_insecure: Annotated[bool, switch] = False
    kafka_listen: Annotated[str | None, host_and_port] = None
    kafka_advertise: Annotated[str | None, host_and_port] = None
    kafka_tls_cert_file: Annotated[str | None, text] = None
    kafka_tls_key_file: Annotated[str | None, text] = None
    hang_timeout_ms: Annotated[int, Milliseconds(3000)] = 60_000
    workers: Annotated[int, Count(1, MAX_WORKERS)]
    pin_workers: Annotated[bool, switch] = True
    storage_mode: Annotated[str, Choice((ZERO_COPY, "file"))] = ZERO_COPY
    auto_create_topics: Annotated[bool, switch] = True
    min_free_bytes: Annotated[int, Size(0)] = 16 * MIB
    log_retention_check_interval_ms: Annotated[int, Milliseconds(1)] = 30_000
    ephemeral_memory_bytes: Annotated[int, Size(0)] = 2 * GIB
    log_cleaner_memory_bytes: Annotated[int, Size(KIB, 2 * GIB)] = 64 * MIB
    scrub_bytes_per_second: Annotated[int, Size(0)] = 4 * MIB
    scrub_interval_ms: Annotated[int, Milliseconds(1)] = 24 * HOUR_MS
    producer_id_expiration_ms: Annotated[int, Milliseconds(1)] = 24 * HOUR_MS
    tier_url: Annotated[str | None, bucket_url] = None
    tier_endpoint: Annotated[str | None, http_url] = None
    tier_object_bytes: Annotated[int, Size(KIB, 4 * GIB)] = 64 * MIB
    tier_max_delay_ms: Annotated[int, Milliseconds(1)] = 60_000
    cluster_etcd: Annotated[str | None, http_urls] = None
    cluster_etcd_ca_file: Annotated[str | None, text] = None
    cluster_etcd_cert_file: Annotated[str | None, text] = None
    cluster_etcd_key_file: Annotated[str | None, text] = None
    cluster_name: Annotated[str, plain_name] = "tailrace"
    node_id: Annotated[int | None, Count(0, 2**31 - 1)] = None
    rack: Annotated[str | None, plain_name] = None
    advertise: Annotated[str | None, text] = None
    cluster_repair_delay_ms: Annotated[int, Milliseconds(0)] = 300_000
    cluster_repair_bytes_per_second: Annotated[int, Size(KIB)] = 64 * MIB
    topic_defaults: TopicSettings = TopicSettings()

    def settings_of(self, topic: Topic) -> TopicSettings:
        """Those in force. A cluster always syncs before an ack, and a single node has one copy."""
        fixed = {"flush_messages": 1} if self.cluster_etcd else {"replicas": 1, "min_replicas": 1}
        return self.topic_defaults.overridden({**topic.settings, **fixed})
