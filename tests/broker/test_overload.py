import asyncio
import resource
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tailrace
import tailrace.aio
from loadtest import crowd
from loadtest.bench.footprint import own_megabytes
from tailrace.tuning.trials import MiscountError
from tests.support import Raw, info, produce, stopped, values, wait_until


@pytest.mark.slow
def test_a_thousand_real_clients_are_served(tailrace_broker):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    url, router = tailrace_broker.url, psutil.Process(info(tailrace_broker.url).router_pid)

    async def client(number, all_connected):
        async with tailrace.aio.Producer(url) as producer:
            ack = await (await producer.send("t", b"%d" % number))
            if await all_connected.wait() == 0:
                assert router.num_fds() > 1000
            return ack.offset

    async def main():
        barrier = asyncio.Barrier(1000)
        return await asyncio.gather(*(client(n, barrier) for n in range(1000)))

    offsets, stored = asyncio.run(main()), values(url, "t")
    assert [int(stored[offset]) for offset in offsets] == list(range(len(stored)))


@pytest.mark.slow
def test_a_flood_is_refused_in_bounded_memory_and_a_light_client_keeps_its_place(tailrace_broker):
    url = tailrace_broker.url
    with tailrace.Admin(url) as admin:
        admin.create_topic("t")
    found = info(url)
    with (
        crowd.gathered(url, "t", 1000) as clients,
        Raw(url) as light,
        ThreadPoolExecutor(1) as pool,
    ):
        # A stopped worker is behind by any measure, however fast this machine is.
        with stopped(found.workers[zlib.crc32(b"t") % len(found.workers)].pid):
            flooding = pool.submit(clients.flood, 2, 20_000)
            wait_until(lambda: clients.refused > 5000)
            sent = light.send("get_offsets", parts=[{"topic": "t", "partition": 0}])
            assert light.call("ping")["oldest_pending"] == sent
            assert own_megabytes(psutil.Process(found.router_pid)) < 250
        assert light.receive()[1]["parts"][0]["error"] is None
        flooding.result()
        assert len(clients.acked) + clients.refused + clients.held_back == 40_000
        clients.audit()
        produce(url, "t", [b"never acknowledged to the crowd"])
        with pytest.raises(MiscountError, match=f"offset {len(clients.acked)}"):
            clients.audit()
