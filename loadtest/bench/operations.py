"""What metrics and encryption cost."""

import contextlib
import http.client
import statistics
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zmq.auth import create_certificates

from loadtest import servers
from loadtest.bench.harness import Row, Sample, Suite, touch_memory
from loadtest.bench.speed import SIZE, broker
from tailrace._client.keys import Target, read_pair
from tailrace._limits import GIB
from tuning import trials

_PAIRS = 4
_SCRAPE_SECONDS = 1.0


def scrape(port: int) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        server.request("GET", "/metrics")
        if b"tailrace_ready" not in server.getresponse().read():
            raise trials.MiscountError("a scrape gave no metrics")


@contextlib.contextmanager
def _scraped(port: int) -> Iterator[None]:
    def keep_scraping() -> None:
        scrape(port)
        while not done.wait(_SCRAPE_SECONDS):
            scrape(port)

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(keep_scraping)
        try:
            yield
        finally:
            done.set()
        scraping.result()


def _metrics(scale: float) -> Iterator[Sample]:
    count, port = int(4e6 * scale), servers.free_port()
    with broker(metrics_listen=f"127.0.0.1:{port}") as watched, broker() as plain:
        for _ in range(_PAIRS):
            for name, url in (("scraped", watched.url), ("no endpoint", plain.url)):
                with trials.scratch_topic(url) as topic:
                    touch_memory(GIB * scale)
                    with _scraped(port) if name == "scraped" else contextlib.nullcontext():
                        rate = trials.send_many(url, topic, count, SIZE)
                yield name, rate / 1e6


@contextlib.contextmanager
def _secured() -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder:
        broker_public, broker_secret = create_certificates(folder, "broker")
        public, secret = create_certificates(folder, "client")
        Path(broker_secret).chmod(0o600)
        rights = "".join(f'{right} = ["*"]\n' for right in ("produce", "consume", "admin"))
        allow_list = Path(folder, "allow-list.toml")
        allow_list.write_text(f'[a]\npublic_key = "{read_pair(public).public.decode()}"\n{rights}')
        with broker(secret_key_file=broker_secret, allow_list_file=str(allow_list)) as running:
            yield Target(running.url, {"key_file": secret, "broker_key_file": broker_public})


def _curve(scale: float) -> Iterator[Sample]:
    count, acks = int(3e6 * scale), max(10, int(2000 * scale))
    with _secured() as secured, broker() as plain:
        for name, target in (("CURVE", secured), ("without keys", Target(plain.url, {}))):
            with trials.scratch_topic(target) as topic:
                touch_memory(GIB * scale)
                yield f"produce {name}", trials.send_many(target, topic, count, SIZE) / 1e6
                yield f"consume {name}", trials.consume(target, topic, count) / 1e6
                yield (
                    f"ack {name}",
                    statistics.median(trials.ack_seconds(target, topic, acks, SIZE)) * 1e6,
                )


SUITES = {
    "metrics": Suite(
        _metrics,
        [Row("`send_many`, scraped every second", "M/s", "scraped", "no endpoint", at_least=0.98)],
    ),
    "curve": Suite(
        _curve,
        [
            Row("`send_many` with CURVE", "M/s", "produce CURVE", "produce without keys"),
            Row("Consume with CURVE", "M/s", "consume CURVE", "consume without keys"),
            Row("One ack with CURVE, synced, p50", "µs", "ack CURVE", "ack without keys"),
        ],
    ),
}
