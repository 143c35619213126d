"""What a single node has, in a cluster; and joining, draining and securing one."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime

import pytest
from zmq.auth import create_certificates, load_certificate

import tailrace
import tailrace.aio
from loadtest import servers
from loadtest.cluster import EtcdProcess
from tests.cluster.support import copies, create, numbered, others
from tests.support import ROOT, Raw, cli, produce, python, records, values, wait_until

pytestmark = pytest.mark.slow


def test_an_application_changes_nothing_but_its_url(make_cluster):
    cluster = make_cluster(0, workers=2, log_retention_check_interval_ms=100)
    port = servers.free_port()
    cluster.add([1, 2])
    cluster.nodes[3] = cluster.node(3)
    cluster.nodes[3].start(metrics_listen=f"127.0.0.1:{port}", workers=1)
    cluster.await_settled()
    urls = [node.url for node in cluster.nodes.values()]
    with tailrace.Admin(urls[0]) as admin:
        admin.create_topic("t", partitions=6, flush_messages=100)
        assert sorted(cluster.sequencer("t", n).id for n in range(6)) == [1, 1, 2, 2, 3, 3]
        described = admin.describe_topic("t").settings
        assert described.items() >= {"replicas": 3, "min_replicas": 2, "flush_messages": 1}.items()
        produce(urls[1], "t", numbered(0, 600), keys=numbered(0, 600), timestamps_ms=range(600))
        late = records(["tcp://127.0.0.1:1", urls[2]], "t", start=datetime.fromtimestamp(0.5, UTC))
        assert sorted(record.timestamp_ms for record in late) == list(range(500, 600))

        async def copy_once():
            async with (
                tailrace.aio.Consumer(urls[2], "t", group="g") as consumer,
                tailrace.aio.Producer(urls[1], transactional_id="x") as producer,
            ):
                for doomed in (True, False):
                    with contextlib.suppress(ZeroDivisionError):
                        async with producer.transaction(consumer):
                            async for record in consumer.read_to_end():
                                await producer.send("out", record.value)
                            await producer.flush()
                            assert len(admin.list_transactions()) == 1
                            _ = 1 / (not doomed)

        asyncio.run(copy_once())
        assert sorted(values(urls[0], "out")) == sorted(numbered(0, 600))
        assert (admin.list_groups(), values(urls[0], "t", group="g")) == (["g"], [])

        produce(urls[0], "t", numbered(0, 60), keys=numbered(0, 60))
        for name in map(str, range(40)):  # So that each node coordinates some.
            admin.reset_group(name, "earliest", topics=["t"])
        assert len(admin.list_groups()) == 41

        def metrics():
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()

        wait_until(lambda: 'topic="t"} 660.0' in metrics())
        assert 'tailrace_cluster_answering_nodes{worker="0"} 3.0' in metrics()

        admin.delete_records("t", 0, 5)
        gaps = []
        records(urls[1], "t", start=0, on_gap=gaps.append)
        assert gaps == [tailrace.Gap("t", 0, 0, 4, "trimmed")]
        admin.alter_topic("t", retention_ms=1)
        wait_until(lambda: not copies(cluster, "t"))
        folders = [
            node.data / f"copies/{admin.describe_topic('out').id}" for node in others(cluster)
        ]
        admin.delete_topic("out")
        wait_until(lambda: not any(folder.exists() for folder in folders))

        admin.create_topic("ring", cleanup_policy="ephemeral")
        produce(urls[0], "ring", [b"in memory"])
        assert (values(urls[1], "ring"), copies(cluster, "ring")) == ([b"in memory"], {})
    cluster.sequencer("ring").stop()
    assert produce(cluster.url, "ring", [b"elsewhere"]).offset >= 10**9
    gaps = []
    assert values(cluster.url, "ring", start=0, on_gap=gaps.append) == [b"elsewhere"]
    assert [gap.reason for gap in gaps] == ["evicted"]


def test_a_single_node_founds_a_cluster_whole_and_can_then_be_drained_away(make_cluster, tmp_path):
    tier = {"tier_url": (tmp_path / "bucket").as_uri(), "tier_max_delay_ms": 100}
    tier["log_retention_check_interval_ms"] = 100
    cluster = make_cluster(0, **tier)
    first = cluster.nodes[1] = cluster.node(1)
    first.start(cluster_etcd=None, workers=2)
    with (
        tailrace.Admin(first.url) as admin,
        tailrace.Producer(first.url, transactional_id="x") as producer,
    ):
        admin.create_topic("t", segment_bytes=1000)
        admin.create_topic("cold", tiered=True, local_retention_bytes=0)
        with contextlib.suppress(ZeroDivisionError), producer.transaction():
            producer.send("t", b"aborted").result()
            raise ZeroDivisionError
        for n in range(0, 300, 100):
            with producer.transaction():
                for topic in ("t", "cold"):
                    producer.send_many(topic, numbered(n, n + 100))
        admin.reset_group("g", {("t", 0): 204})
        wait_until(lambda: not admin.describe_topic("cold").partitions[0].size_bytes)
    assert first.stop() == 0
    shutil.copytree(first.data, tmp_path / "single")

    manifest = first.data / "topics/t/0/manifest"
    manifest.rename(tmp_path / "manifest")
    with pytest.raises(tailrace.StartupError, match="still starts as it was"):
        first.start(cluster_etcd=cluster.etcd.url)
    (tmp_path / "manifest").rename(manifest)
    first.start(cluster_etcd=None)
    assert first.stop() == 0
    first.start(cluster_etcd=cluster.etcd.url, workers=1)
    for topic in ("t", "cold"):
        assert values(first.url, topic) == numbered(0, 300)
        produce(first.url, topic, numbered(300, 310))
    assert not (first.data / "topics").exists()
    with pytest.raises(tailrace.StartupError, match="only a cluster's first node"):
        cluster.node(9).start(data_directory=tmp_path / "single")
    cluster.add([2, 3])
    assert b"only 2 nodes" in cli("cluster", "drain", 1, url=cluster.url).stderr
    cluster.add([4])
    assert b"Node 1 is drained" in cli("cluster", "drain", 1, url=cluster.url).stderr
    wait_until(lambda: not list(first.data.glob("copies/*/*/*")))
    assert first.stop() == 0
    with pytest.raises(tailrace.StartupError, match="belongs to a cluster"):
        first.start(cluster_etcd=None)
    assert cli("cluster", "remove", 1, url=cluster.url).returncode == 0
    status = json.loads(cli("cluster", "status", "--json", url=cluster.url).stdout)
    assert ([node["id"] for node in status["nodes"]], status["problems"]) == ([2, 3, 4], [])
    for topic in ("t", "cold"):
        assert values(cluster.url, topic) == numbered(0, 310)
    assert values(cluster.url, "t", group="g") == numbered(200, 310)

    flags = ["--set", f"tier_url={tier['tier_url']}", "--data-dir", tmp_path / "new"]
    produce(cluster.url, "cold", numbered(310, 320))
    wait_until(lambda: b" 323" in cli("tier", "status", *flags).stdout)
    wait_until(lambda: not copies(cluster, "cold"))
    for node in cluster.nodes.values():
        node.kill()
    assert cli("tier", "restore", *flags).returncode == 0
    with tailrace.EmbeddedBroker(tmp_path / "new", **tier) as restored:
        assert values(restored.url, "cold") == numbered(0, 320)


def test_what_does_not_belong_is_refused_and_changes_nothing(make_cluster, tmp_path):
    cluster = make_cluster(2)
    one, two = cluster.nodes.values()
    with cluster.admin() as admin:
        with pytest.raises(tailrace.InvalidSettingError, match=r"3 replicas.* the cluster has 2"):
            admin.create_topic("t")
        with pytest.raises(tailrace.InvalidSettingError, match="cannot be above replicas"):
            admin.create_topic("t", replicas=1, min_replicas=2)
        admin.create_topic("t", replicas=2)
        with pytest.raises(tailrace.InvalidSettingError, match="the cluster has 2"):
            admin.alter_topic("t", replicas=3)
    with pytest.raises(tailrace.InvalidSettingError, match="the cluster has 2"):
        produce(cluster.url, "made-by-use", [b"v"])
    produce(cluster.url, "t", [b"v"])
    with pytest.raises(tailrace.StartupError, match=f"node_id 1 is in use .* {one.url}"):
        cluster.node(9).start(node_id=1)
    assert not (tmp_path / "node-9/copies").exists()
    two.stop()
    shutil.copytree(two.data, tmp_path / "backup")
    for changes, says in [
        ({"cluster_name": "other"}, "belongs to another cluster"),
        ({"node_id": 5}, "belongs to node_id 2"),
    ]:
        with pytest.raises(tailrace.StartupError, match=says):
            cluster.node(9).start(**{"node_id": 2, "data_directory": two.data} | changes)
    two.start()
    two.stop()
    with pytest.raises(tailrace.StartupError, match="old or partial copy"):
        cluster.node(9).start(node_id=2, data_directory=tmp_path / "backup")
    two.start()
    assert [node.id for node in cluster.await_settled().nodes] == [1, 2]
    assert values(cluster.url, "t") == [b"v"]
    with cluster.admin() as admin:
        admin.reset_group("g", "latest", topics=["t"])
        admin.alter_topic("t", replicas=1, min_replicas=1)
    cli("cluster", "drain", 2, "--no-wait", url=cluster.url, check=True)
    wait_until(lambda: cluster.status().nodes[1].state in ("draining", "drained"))
    cli("cluster", "drain", 2, "--undo", url=cluster.url, check=True)
    wait_until(lambda: cluster.status().nodes[1].state == "up")
    assert b"is drained" in cli("cluster", "drain", 2, url=cluster.url).stderr
    two.kill()
    assert (values(one.url, "t"), values(one.url, "t", group="g")) == ([b"v"], [])
    assert b"has no node 7" in cli("cluster", "drain", 7, url=cluster.url).stderr


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"cluster_etcd": "http://127.0.0.1:1"}, "needs node_id"),
        ({"cluster_etcd": "127.0.0.1:1", "node_id": 1}, "cluster_etcd cannot be"),
        (
            {"cluster_etcd": ["http://127.0.0.1:1"], "node_id": 1, "listen": "tcp://*:1"},
            "advertise",
        ),
        ({"default_replicas": 3}, "needs cluster_etcd"),
    ],
)
def test_a_wrong_setting_stops_the_start(settings, says):
    with pytest.raises(tailrace.InvalidSettingError, match=says):
        tailrace.EmbeddedBroker(**settings)


def test_a_single_node_has_no_replicas_and_loads_no_etcd_client(serve):
    url = serve("--workers=1").url
    with (
        tailrace.Admin(url) as admin,
        pytest.raises(tailrace.InvalidSettingError, match="in no cluster"),
    ):
        admin.create_topic("t", replicas=2)
    assert b"in no cluster" in cli("cluster", "status", url=url).stderr
    with Raw(url) as raw:
        assert raw.call("probe")["code"] == "bad_request"
    modules = "broker.supervisor", "broker.router.loop", "broker.cli", "workers.worker"
    imports = ", ".join(f"tailrace.{name}" for name in modules)
    assert python(f"import sys, {imports}; print('etcd3gw' in sys.modules)") == "False\n"


def test_nodes_know_each_other_by_their_key_and_etcd_by_its_certificate(
    make_cluster, tmp_path, need
):
    for name in ("etcd", "stranger"):
        subprocess.run(
            [
                *(need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"),
                *("-subj", "/O=x", "-addext", "subjectAltName=IP:127.0.0.1"),
                *("-keyout", tmp_path / f"{name}.pem", "-out", tmp_path / f"{name}.crt"),
            ],
            check=True,
            capture_output=True,
        )
    certificate, key = tmp_path / "etcd.crt", tmp_path / "etcd.pem"
    tls = [f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"]
    for name in ("broker", "app", "impostor"):
        create_certificates(tmp_path, name)
    public, secret = load_certificate(tmp_path / "app.key_secret")
    rights = 'produce = ["t"]\nconsume = ["t"]\nadmin = ["t"]\ngroups = ["g"]\nmonitor = true'
    (tmp_path / "allow.toml").write_text(f"[app]\npublic_key = '{public.decode()}'\n{rights}")
    etcd = EtcdProcess(tmp_path, tls=[*tls, "--client-cert-auth"])
    try:
        cluster = make_cluster(
            0,
            etcd=etcd,
            default_replicas=2,
            secret_key_file=tmp_path / "broker.key_secret",
            allow_list_file=tmp_path / "allow.toml",
            cluster_etcd=f"https://127.0.0.1:1,{etcd.url}",
            cluster_etcd_ca_file=certificate,
            cluster_etcd_cert_file=certificate,
            cluster_etcd_key_file=key,
        )
        keys = {"key_file": tmp_path / "app.key_secret", "broker_key_file": tmp_path / "broker.key"}
        cluster.keys = keys
        (untrusting := cluster.node(8)).launch(
            cluster_etcd=etcd.url, cluster_etcd_ca_file=tmp_path / "stranger.crt"
        )
        cluster.add([1, 2])
        (impostor := cluster.node(3)).start(secret_key_file=tmp_path / "impostor.key_secret")
        create(cluster, "t", partitions=2)
        with tailrace.Producer(cluster.nodes[1].url, **keys) as producer:
            producer.send_many("t", numbered(0, 10), keys=numbered(0, 10))
            with pytest.raises(tailrace.NotAuthorizedError):
                producer.send("other", b"v").result()
            with pytest.raises(tailrace.NotAuthorizedError):
                producer.flush()
        assert len(values(cluster.nodes[2].url, "t", group="g", **keys)) == 10
        with pytest.raises(tailrace.NotAuthorizedError):
            values(cluster.url, "t", group="other", **keys)
        assert [node.state for node in cluster.status().nodes] == ["up", "up", "down"]
        assert not list(impostor.data.glob("copies/*/*"))
        curve = {"curve_publickey": public, "curve_secretkey": secret}
        server = load_certificate(tmp_path / "broker.key")[0]
        to = {"topic": "t", "partition": 0, "directory": "d", "epoch": 2**31}
        with Raw(cluster.nodes[1].url, **curve, curve_serverkey=server) as raw:
            for kind, fields in [("probe", {}), ("list_logs", {}), ("seal_copy", {"to": to})]:
                assert raw.call(kind, **fields)["code"] == "not_authorized"
            assert raw.call("change_node", node=1, action="drain")["code"] == "not_authorized"
        with pytest.raises(tailrace.StartupError, match="CERTIFICATE_VERIFY_FAILED"):
            untrusting.await_ready()
    finally:
        etcd.close()


def test_the_demo_kills_a_node_and_loses_nothing(need):
    need("etcd")
    command = [sys.executable, "-m", "loadtest.cluster_demo", "--seconds", "0.5"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=170)
    assert done.returncode == 0, done.stderr
    assert "once, and in order" in done.stdout
