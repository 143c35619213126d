"""`make console`: a broker with the console, and a small shop's traffic to look at."""

import contextlib
import math
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import click
import msgspec

import tailrace
from loadtest import servers

_TICK_SECONDS = 0.1
_FRUITS = "pear", "fig", "plum", "quince", "apricot"
_PAGES = "/", "/search", "/basket", "/checkout", "/account"


def _shop(url: str, stop: threading.Event) -> None:
    dice, order_id = random.Random(1), 1000
    with tailrace.Producer(url) as producer:
        while not stop.wait(_TICK_SECONDS):
            tide = 1.2 + math.sin(time.monotonic() / 4) * 0.6 + dice.random() * 0.4
            views = [
                f"GET {dice.choice(_PAGES)} 200 {dice.randint(2, 90)}ms"
                for _ in range(int(120 * tide))
            ]
            producer.send_many("page-views", views)
            reading = {"celsius": round(dice.gauss(4, 0.4), 2), "door_open": dice.random() < 0.1}
            producer.send(
                "sensors", msgspec.msgpack.encode(reading), key=f"fridge-{dice.randint(1, 4)}"
            )
            for _ in range(int(3 * tide)):
                order_id, customer = order_id + 1, f"customer-{dice.randint(1, 400)}"
                items = [{"fruit": f, "count": dice.randint(1, 9)} for f in dice.sample(_FRUITS, 2)]
                order = {"id": order_id, "total": round(dice.uniform(3, 80), 2), "items": items}
                producer.send("orders", order, key=customer, headers={"source": "web"})
                mail = {"to": f"{customer}@example.com", "order": order_id}
                producer.send("emails", mail, key=customer, delay=30 if order_id % 9 == 0 else None)
            if dice.random() < 0.05:
                producer.send("thumbnails", b"\x89PNG\r\n\x1a\n" + dice.randbytes(200))


def _reader(topic: str, group: str, most: int) -> Callable[[str, threading.Event], None]:
    def read(url: str, stop: threading.Event) -> None:
        with tailrace.Consumer(url, topic, group=group) as consumer:
            while not stop.wait(5 * _TICK_SECONDS):
                consumer.poll(0, most)
                consumer.commit()

    return read


def _mailer(url: str, stop: threading.Event) -> None:
    with tailrace.Queue[Any](
        url, "emails", group="senders", value_type=dict, max_attempts=3, backoff=2
    ) as queue:
        while not stop.is_set():
            jobs = queue.take(max_jobs=20, timeout=_TICK_SECONDS)
            stop.wait(3 * _TICK_SECONDS)
            for job in jobs:
                if job.value["order"] % 173 == 0:
                    job.reject("550 no such mailbox", wait=False)
                elif job.value["order"] % 131 == 0:
                    job.retry(error="TimeoutError: the mail server does not answer", wait=False)
                else:
                    job.ack(wait=False)


def start_traffic(url: str, stack: contextlib.ExitStack) -> None:
    """The traffic runs until `stack` is closed."""
    with tailrace.Admin(url) as admin:
        for topic, partitions in {
            "orders": 4,
            "page-views": 6,
            "emails": 2,
            "thumbnails": 1,
        }.items():
            admin.create_topic(
                topic, partitions=partitions, retention_bytes="64MiB", segment_bytes="8MiB"
            )
        admin.create_topic("sensors", cleanup_policy="compact")
    stop, billing = threading.Event(), _reader("orders", "billing", 500)
    for work in (_shop, _mailer, billing, billing, _reader("page-views", "analytics", 900)):
        (thread := threading.Thread(target=work, args=(url, stop))).start()
        stack.callback(thread.join)
    stack.callback(stop.set)


@click.command()
@click.option("--port", default=5580, show_default=True)
def main(port: int) -> None:
    url, address = f"tcp://127.0.0.1:{servers.free_port()}", f"127.0.0.1:{port}"
    for number in (signal.SIGTERM, signal.SIGHUP):  # Or the broker would outlive this process.
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [
            servers.TAILRACE,
            "serve",
            f"--data-dir={folder}",
            f"--listen={url}",
            "--workers=2",
            f"--set=http_listen={address}",
        ]
        # A session of its own, so that Ctrl-C stops the traffic before the broker.
        broker = stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True, text=True)
        )
        stack.callback(broker.terminate)
        assert broker.stderr
        for line in broker.stderr:
            if "ready on" in line:
                start_traffic(url, stack)
                click.echo(
                    f"The console is at http://{address}. Ctrl-C stops it, and removes its data."
                )
            else:
                sys.stderr.write(line)
        raise SystemExit(broker.wait())


if __name__ == "__main__":
    main()
