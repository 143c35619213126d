"""Other sites, logins, rights, limits, and the server's place under the supervisor."""

import contextlib
import json
import os
import signal
import socket
import ssl
import urllib.request
from pathlib import Path

import psutil
import pytest

import tailrace
from loadtest.servers import free_port
from tailrace.broker.web import limits
from tests.kafka.support import cluster_with_gateways
from tests.kafka.test_security import ALL, make_certificate
from tests.support import ROOT, cli, produce, values, wait_until
from tests.web.support import HTTP, Api


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
        {"sec-fetch-site": "same-site", "sec-fetch-mode": "navigate"},
        {"host": "rebound.example:5580", "origin": "http://rebound.example:5580"},
        {"host": "localhost.rebound.example"},
        {"host": "[cut"},
    ],
    ids=str,
)
def test_a_page_of_another_site_can_neither_read_nor_write(api, url, topic, headers):
    produce(url, topic, [b"secret"])
    for method in ("GET", "POST", "OPTIONS"):
        assert api.refusal(method, f"/v1/topics/{topic}/records", None, headers) == (
            403,
            "foreign_site",
        )
    assert values(url, topic) == [b"secret"]


def test_the_console_may_be_linked_to_and_served_under_a_listed_name(api):
    for headers in (
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"},
        {"host": "Broker.example:80", "origin": "http://broker.example:80"},
        {"host": "[::1]:5580"},
        {"host": "localhost"},
    ):
        with api.open("GET", "/topics/any", None, headers) as response:
            assert response.status == 200
            assert "default-src 'none'" in response.headers["content-security-policy"]


def test_a_huge_request_costs_only_its_connection(api, topic):
    start = f"POST /v1/topics/{topic}/records HTTP/1.1\r\nhost: localhost\r\n".encode()
    endless = b"transfer-encoding: chunked\r\n\r\nffffffff\r\n" + bytes(limits.MAX_BODY_BYTES + 1)
    for rest, status in (
        (b"content-length: 99999999999\r\n\r\n", b"413"),
        (endless, b"413"),
        (b"long: " + b"a" * limits.MAX_HEAD_BYTES, b"400"),
    ):
        with socket.create_connection(api.address, 60) as client:
            client.sendall(start + rest)
            assert client.makefile("rb").read().split()[1] == status
    assert api("POST", f"/v1/topics/{topic}/records", b"x")["offset"] == 0


@pytest.mark.slow
def test_with_an_allow_list_a_rebound_name_can_neither_read_nor_write(serve, tmp_path):
    """A browser has no password for the other site's name, even while the console is logged in."""
    cli("keys", "new", "broker", cwd=tmp_path)
    entry = cli("keys", "password", "root", *ALL, "--monitor", cwd=tmp_path).stdout
    (tmp_path / "allow.toml").write_bytes(entry)
    files = {"secret_key": "broker.key_secret", "allow_list": "allow.toml"}
    served = serve(
        "--workers=1", *HTTP, *(f"--set={k}_file={tmp_path / v}" for k, v in files.items())
    )
    password = (tmp_path / "root.password").read_text().strip()
    root, page = Api(served.console, f"root:{password}"), Api(served.console)
    with root.open("POST", "/v1/topics/t/records", b"secret") as response:
        assert (response.status, response.headers["set-cookie"]) == (200, None)
    host = f"rebound.example:{page.address[1]}"
    rebound = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    paths = [each.format(topic="t", group="g") for each in root.description["paths"]]
    paths += [f"/static/{each.name}" for each in (ROOT / "broker/web/static").iterdir()]
    paths += ["/openapi.json", "/", "/topics/t", "/groups/g", "/queues/t/g", "/missing"]

    def check_refused(method, path, **more):
        with page.open(method, path, b"{}", rebound | more) as response:
            assert response.status == 401, (method, path)
            assert response.headers["www-authenticate"].startswith("Basic ")
            assert response.headers["access-control-allow-origin"] is None
            assert method == "HEAD" or json.load(response)["code"] == "authentication"

    for path in paths:
        for method in ("GET", "HEAD", "POST", "PATCH", "DELETE", "OPTIONS"):
            check_refused(method, path)
    check_refused("GET", "/v1/topics/t/records", accept="text/event-stream")
    check_refused("GET", "/", **{"sec-fetch-mode": "navigate"})
    guess = Api(served.console, "root:guess").headers
    check_refused("POST", "/v1/topics/t/records", **guess)
    assert root.values("t") == ["secret"]
    assert root("GET", "/v1/queues", None, rebound) == {"queues": []}  # Any name will do for it.
    # The browser does add the password to what another site sends to the console's own name.
    foreign = {"origin": rebound["origin"]}
    assert root.refusal("POST", "/v1/topics/t/records", b"x", foreign) == (403, "foreign_site")


@pytest.mark.parametrize("missing", ["starlette", "uvicorn"])
def test_the_console_without_its_extra_names_the_extra(serve, tmp_path, missing):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{missing!r}] = None")
    served = serve("--console", prefix=("env", f"PYTHONPATH={tmp_path}"), wait=False)
    assert served.process.wait(60) == 1
    assert 'pip install ".[http]"' in served.log
    assert "Traceback" not in served.log


def test_a_password_has_its_entrys_rights_until_it_is_revoked(serve, tmp_path):
    def login(name, password=None):
        password = password or (tmp_path / f"{name}.password").read_text().strip()
        return Api(served.console, f"{name}:{password}", tls)

    make_certificate(tmp_path)
    cli("keys", "new", "broker", cwd=tmp_path)
    rights = {"root": [*ALL, "--monitor"], "shop": ["--produce=orders", "--consume=news"]}
    rights["reader"] = ["--consume=news", "--groups=readers"]
    entries = [
        cli("keys", "password", name, *each, cwd=tmp_path).stdout for name, each in rights.items()
    ]
    (tmp_path / "allow.toml").write_bytes(b"".join(entries))
    files = {
        "secret_key": "broker.key_secret",
        "allow_list": "allow.toml",
        "http_tls_cert": "tls.crt",
        "http_tls_key": "tls.key",
    }
    served = serve(
        "--workers=1", *HTTP, *(f"--set={k}_file={tmp_path / v}" for k, v in files.items())
    )
    tls = ssl.create_default_context(cafile=tmp_path / "tls.crt")
    root, shop, nobody = login("root"), login("shop"), Api(served.console, None, tls)
    for topic in ("orders", "news", "private"):
        root("POST", f"/v1/topics/{topic}/records", topic.encode())
    assert root("GET", "/v1/cluster")["login"] == "root"
    for path, operations in root.description["paths"].items():
        for method in map(str.upper, operations):
            assert nobody.refusal(method, path.format(topic="news", group="g")) == (
                401,
                "authentication",
            )

    assert shop("POST", "/v1/topics/orders/records", b"x")["offset"] == 1
    assert [each["name"] for each in shop("GET", "/v1/topics")["topics"]] == ["news", "orders"]
    for request in (
        ("GET", "/v1/topics/orders/records"),
        ("GET", "/v1/topics/orders/records", None, {"accept": "text/event-stream"}),
        ("GET", "/v1/topics/private"),
        ("POST", "/v1/topics/news/records", b"x"),
        ("DELETE", "/v1/topics/orders"),
        ("POST", "/v1/queues/news/g/take"),
        ("GET", "/v1/cluster/activity"),
    ):
        assert shop.refusal(*request) == (403, "not_authorized"), request

    root("POST", "/v1/groups/readers/reset", {"to": "earliest", "topics": ["news"]})
    assert login("reader")("GET", "/v1/groups/readers/summary")["lag"] == 1  # It may not monitor.
    assert shop.refusal("GET", "/v1/groups/readers/summary") == (403, "not_authorized")

    with shop.tail("news") as events:
        assert next(events)[1]["value"] == "news"
        (tmp_path / "allow.toml").write_bytes(entries[0])
        served.process.send_signal(signal.SIGHUP)
        assert [kind for kind, _, _ in events] == ["error"]
    wait_until(lambda: shop.refusal("GET", "/v1/topics") == (401, "authentication"))
    assert root.values("news") == ["news"]
    guesser = login("root", "wrong")
    wait_until(lambda: guesser.refusal("GET", "/v1/topics") == (429, "too_many_logins"))
    assert root.values("news") == ["news"]
    assert served.stop() == 0
    assert "Traceback" not in served.log


def test_a_port_beyond_loopback_needs_tls_and_an_allow_list():
    with pytest.raises(tailrace.InvalidSettingError, match="http_tls_cert_file"):
        tailrace.EmbeddedBroker(http_listen="192.0.2.1:5580")


@pytest.mark.slow
def test_the_server_is_restarted_shown_in_the_metrics_and_stopped_with_its_tails(serve):
    def metrics():
        return urllib.request.urlopen(f"http://{address}/metrics").read().decode()

    address = f"127.0.0.1:{free_port()}"
    served = serve("--workers=1", *HTTP, f"--set=metrics_listen={address}")
    api = Api(served.console)
    api("POST", "/v1/topics/t/records", b"a")
    (job,) = api("POST", "/v1/queues/t/g/take", {"lease": 600})["jobs"]
    (process,) = (each for each in served.children() if "tailrace.broker.web" in each.cmdline())
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(process.pid))
    api("POST", "/v1/queues/t/g/ack", {"ids": [job["id"]]})
    assert api("GET", "/v1/queues/t/g")["in_flight"] == 0
    assert 'tailrace_process_state{process="web",state="running"} 1' in metrics()
    with api.tail("t") as events:
        next(events)
        assert served.stop() == 0
        assert list(events) == []
    assert "Traceback" not in served.log


@pytest.mark.slow
def test_the_console_listens_on_loopback_by_default(serve, need):
    if os.geteuid():
        pytest.skip("a network namespace, in which the default port is free, needs root")
    private = "unshare", "--net", "sh", "-c", '"$0" link set lo up && exec "$@"', need("ip")
    served = serve("--workers=1", "--console", prefix=private)
    assert served.console == "http://127.0.0.1:5580"
    listed = Path(f"/proc/{served.process.pid}/net/tcp").read_text()
    assert f" 0100007F:{5580:04X} " in listed


@pytest.mark.slow
def test_any_node_serves_every_partition_through_a_failover(tmp_path, need):
    need("etcd")
    with contextlib.ExitStack() as stack:
        cluster, addresses = cluster_with_gateways(tmp_path, stack, "http_listen")
        api, *others = (Api(f"http://{address}") for address in addresses)
        for topic in ("t", "each"):
            api("POST", "/v1/topics", {"name": topic, "partitions": 6})
        for number in range(6):
            for offset, node in enumerate((api, *others)):
                stored = node("POST", f"/v1/topics/each/records?partition={number}", b"%d" % number)
                assert (stored["partition"], stored["offset"]) == (number, offset)
            for node in (api, *others):
                assert node.values("each", f"partition={number}") == [str(number)] * 3
        with api.tail("t") as events:
            for value in ("before", "after"):
                for number in range(6):
                    path = f"/v1/topics/t/records?partition={number}"
                    wait_until(lambda p=path, v=value: api.attempt("POST", p, v.encode())[0] == 200)
                waited = set(range(6))
                while waited:
                    data = next(events)[1]
                    waited -= {data["partition"]} if data["value"] == value else set()
                cluster.nodes[2].kill()
        assert api.values("t").count("before") == 6
        taken = wait_until(
            lambda: api.attempt("POST", "/v1/queues/t/g/take", {"timeout": 5})[1].get("jobs")
        )
        api("POST", "/v1/queues/t/g/ack", {"ids": [taken[0]["id"]]})
        assert [each["state"] for each in api("GET", "/v1/cluster")["cluster"]["nodes"]] == [
            "up",
            "down",
            "up",
        ]
