"""The console, in Chromium."""

import collections
import contextlib
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import quote

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

import tailrace
from loadtest.console_demo import start_traffic
from loadtest.servers import free_port, http_call
from tailrace.workers.api.reports import BUCKET_SECONDS
from tests.kafka.support import cluster_with_gateways
from tests.support import ROOT, info, produce, stopped, values, wait_until
from tests.tier.site import EVICTED, Site
from tests.web.support import HTTP, Api

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"></td><b>/'
_QUIET = "--disable-quic", "--disable-background-networking", "--disable-component-update"
_FOLLOW_LINK = """path => {
    document.getElementById("away").hidden = true;
    history.pushState(null, "", path);
    dispatchEvent(new PopStateEvent("popstate"));
}"""
_NOTE_ACKS = """() => {
    window.acks = [];
    const main = document.querySelector("main");
    const shown = () => [...main.querySelectorAll(".chart b")].map((each) => each.textContent);
    new MutationObserver(() => acks.push(...shown().filter((text) => /^ack \\d/.test(text))))
        .observe(main, { childList: true, subtree: true });
}"""
_UNITS = {"": 1, "ms": 0.001, "s": 1, "min": 60}
_UNITS |= {unit: 1024**power for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))}


@pytest.fixture
def page(need):
    """A test fails on any script error, broken policy, or request to another origin."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=need("chromium"), args=_QUIET, timeout=120_000
        )
        page, problems = browser.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Failed to load" in said.text or problems.append(said.text))
        page.on("request", lambda each: "//127.0.0.1:" in each.url or problems.append(each.url))
        yield page
        browser.close()
    assert problems == []


def click(page, name):
    dialog = page.get_by_role("dialog")
    (dialog if dialog.count() else page).get_by_role("button", name=name, exact=True).click()


def amount(text):
    """Return the last figure in the text, in bytes or seconds if it has a unit."""
    number, unit = re.search(r"([\d,.]+) ?(\w*)$", text).groups()
    return float(number.replace(",", "")) * _UNITS[unit]


def stat(page, label):
    return page.locator(".stat", has=page.get_by_text(label, exact=True)).locator("b")


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("img", name=title))


def peak(page, title):
    return amount(chart(page, title).get_by_text("peak").inner_text())


def test_a_topic_is_made_filled_searched_followed_changed_and_deleted(page, web, admin, url, topic):
    rows = page.locator("details.record")
    page.goto(f"{web.console}/topics")
    page.get_by_role("button", name="Create a topic").press("Enter")
    page.keyboard.type(topic)  # The dialog is filled in by keyboard alone.
    page.keyboard.press("Enter")
    expect(page.get_by_text("There are no records here yet.")).to_be_visible()
    produce(
        url, topic, [b'{"id":9007199254740993}', msgspec.msgpack.encode({"a": [1]}), b"\xff\x00A"]
    )
    click(page, "Send a record")
    page.get_by_role("dialog").get_by_label("Key").fill(MARKUP)
    page.get_by_role("dialog").get_by_label("Value").fill(MARKUP)
    click(page, "Send")
    expect(rows).to_have_count(4)
    for number, shown in enumerate((MARKUP, "ff 00 41", '"a": [', '"id": 9007199254740993')):
        rows.nth(number).locator("summary").press("Enter")
        expect(rows.nth(number).locator("pre")).to_contain_text(shown)
    assert page.locator("main img").count() == 0
    rows.nth(1).get_by_role("button", name="Resend").click()
    click(page, "Resend")
    expect(rows).to_have_count(5)
    assert values(url, topic)[-1] == b"\xff\x00A"

    page.get_by_label("Value contains").fill("9007")
    click(page, "Search")
    page.reload()  # The search is in the URL.
    expect(rows).to_have_count(1)
    with page.expect_download() as download:
        click(page, "Download these")
    assert json.loads(download.value.path().read_text())["value"] == '{"id":9007199254740993}'
    click(page, "Live")
    expect(page.get_by_text("Waiting for new records")).to_be_visible()
    produce(url, topic, [b"other", b"live 9007"])
    expect(rows).to_have_text([re.compile("live 9007")])

    page.get_by_role("link", name="Settings").click()
    click(page, "Change retention_ms")
    page.get_by_role("textbox").fill("soon")
    click(page, "Save")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("retention_ms")
    page.get_by_role("textbox").fill("2h")
    click(page, "Save")
    expect(page.get_by_text("7200000")).to_be_visible()
    page.get_by_role("link", name="Partitions").click()
    click(page, "Add partitions")
    click(page, "Add")
    expect(page.get_by_role("link", name="Partition 1")).to_be_visible()
    click(page, "Delete")
    click(page, "Delete")
    expect(page.get_by_text("That is not the topic's name.")).to_be_visible()
    page.get_by_role("textbox").fill(topic)
    click(page, "Delete")
    expect(page).to_have_url(f"{web.console}/topics")
    assert topic not in admin.list_topics()
    page.go_back()
    expect(page.get_by_text("there is no topic")).to_be_visible()


def test_a_group_is_reset_after_a_preview_and_dead_letters_are_redriven(
    page, web, admin, url, topic
):
    group = topic + MARKUP
    produce(url, topic, list("abc"))
    admin.reset_group(group, "latest", topics=[topic])
    page.goto(f"{web.console}/groups?q={quote(group)}")
    page.get_by_role("link", name=group).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(group)
    expect(page.get_by_text("The group has no members now.")).to_be_visible()
    click(page, "Reset offsets")
    click(page, "Preview")
    expect(page.get_by_role("cell", name="repeats 3")).to_be_visible()
    expect(page.get_by_role("dialog")).to_contain_text("In all, it repeats 3 and skips 0.")
    assert admin.describe_group(group).partitions[0].lag == 0
    click(page, "Reset")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert admin.describe_group(group).partitions[0].lag == 3

    with tailrace.Queue(url, topic, group="g") as queue:
        for job in queue.take(max_jobs=3, timeout=60):
            job.reject(MARKUP)
    page.goto(f"{web.console}/queues/{topic}/g")
    letters = page.locator("details.record")
    expect(letters).to_contain_text([MARKUP] * 3)
    for offset, value in enumerate("abc"):
        expect(letters.filter(has_text=f"attempt 1 · {value}")).to_contain_text(f"0 / {offset}")
    letters.nth(1).click()
    click(page, "Redrive this one")
    click(page, "Redrive")
    expect(letters).to_have_count(2)
    click(page, "Purge")
    page.keyboard.press("Enter")  # It asks first, and Cancel has the focus.
    assert admin.describe_queue(topic, "g").ready == 1
    click(page, "Redrive all")
    click(page, "Redrive")
    expect(page.get_by_text("There are no dead letters.")).to_be_visible()
    assert admin.describe_queue(topic, "g").ready == 3

    admin.create_topic(wide := f"{topic}-wide", partitions=101)
    produce(url, wide, list("ab"), partition=100)
    admin.reset_group(wide, "earliest", topics=[wide])
    tailrace.Queue(url, wide, group="g").close()
    page.goto(f"{web.console}/groups/{wide}")
    expect(page.get_by_text("The total lag is as the workers reported it")).to_be_visible()
    expect(page.get_by_text("1 to 100 of 101")).to_be_visible()
    expect(stat(page, "Lag")).to_have_text("2")  # None of it is in this page.
    page.get_by_role("link", name="Later").click()
    expect(page.get_by_role("cell")).to_have_text([wide, "100", "0", "2", "2", "\N{EN DASH}"])
    page.goto(f"{web.console}/queues/{wide}/g")
    expect(page.get_by_text("The jobs are estimated")).to_be_visible()
    page.get_by_role("link", name="Count exactly").click()
    expect(stat(page, "Ready")).to_have_text("2")
    expect(page.get_by_text("The jobs are estimated")).to_have_count(0)
    admin.delete_topic(wide)


def test_a_chart_draws_its_values_and_nothing_through_an_outage(page, web):
    page.goto(web.console)
    drawn = page.evaluate(
        """async () => {
            const { chart } = await import("/static/chart.js");
            const samples = [0, 2000, 18000, 20000].map((at, n) => ({ at, y: [0, 10, 5, 5][n] }));
            const made = chart("", samples, { y: (s) => s.y }, String);
            return [...made.querySelectorAll("polyline")].map((l) => l.getAttribute("points"));
        }"""
    )
    assert drawn == ["0,99 10,5", "90,52 100,52"]


def test_a_group_and_a_queue_are_deleted_by_keyboard_and_only_after_a_question(
    page, web, admin, url, topic
):
    def tab_to(name):
        target = page.get_by_role("main").get_by_role("button", name=name, exact=True)
        expect(target).to_be_visible()
        for _ in range(30):
            if target.evaluate("node => node === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {name}")

    produce(url, topic, ["a"])
    admin.reset_group(topic, "latest", topics=[topic])
    tailrace.Queue(url, topic, group="g").close()
    for path, exists in {
        f"groups/{topic}": lambda: topic in admin.list_groups(),
        f"queues/{topic}/g": lambda: (topic, "g") in admin.list_queues(),
    }.items():
        page.goto(f"{web.console}/{path}")
        tab_to("Delete")
        for answer in (["Escape"], ["Enter"], ["Tab", "Enter"]):  # Cancel has the focus.
            assert exists()
            page.keyboard.press("Enter")
            expect(page.get_by_role("dialog")).to_contain_text("Delete")
            for key in answer:
                page.keyboard.press(key)
            expect(page.locator("dialog")).to_have_count(0)
        expect(page).to_have_url(f"{web.console}/{path.partition('/')[0]}")
        assert not exists()


def test_records_are_found_by_offset_time_and_key_and_a_gap_is_shown(page, web, admin, url, topic):
    rows = page.locator("details.record")
    times_ms = [1000 * number for number in range(60)]
    produce(url, topic, [f"v{n}." for n in range(60)], keys=list("ab" * 30), timestamps_ms=times_ms)
    for query, (count, first) in {
        "": (50, "v59."),
        "from=2": (3, "v2."),
        "order=oldest&from=1970-01-01T00:00:58Z": (2, "v58."),
        "key=a": (30, "v58."),
        "order=oldest": (50, "v0."),
    }.items():
        page.goto(f"{web.console}/topics/{topic}?{query}")
        expect(rows).to_have_count(count)
        expect(rows.first).to_contain_text(first)
    admin.delete_records(topic, 0, 55)
    click(page, "Show more")
    expect(page.get_by_text("Offsets 50 to 54 of partition 0 are trimmed.")).to_be_visible()
    expect(rows).to_have_count(55)


def test_each_view_is_empty_then_lively_fits_a_phone_and_says_what_is_wrong(page, serve):
    served = serve("--workers=1", *HTTP)
    page.set_viewport_size({"width": 360, "height": 700})
    for section in ("topics", "groups", "queues"):
        page.goto(f"{served.console}/{section}")
        expect(page.get_by_text(f"There are no {section} yet.")).to_be_visible()
    page.goto(served.console)
    expect(page.get_by_text("All is well")).to_be_visible()
    with contextlib.ExitStack() as stack:
        start_traffic(served.url, stack)
        for path, shown in (
            views := {
                "/topics": "page-views",
                "/topics/sensors": "celsius",
                "/topics/orders/partitions": "Partition 3",
                "/topics/orders/settings": "retention_ms",
                "/groups": "billing",
                "/groups/billing": "Lag over time",
                "/queues": "senders",
                "/queues/emails/senders": "Jobs a second",
                "/": "Records a second",
            }
        ).items():
            page.goto(served.console + path)
            expect(page.get_by_text(shown).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    light = page.evaluate(background := "getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    click(page, "Theme")
    assert page.evaluate(background) == light
    with stopped(info(served.url).workers[0].pid):
        expect(page.get_by_text("Worker 0 is stalled.")).to_be_visible()
        expect(stat(page, "Logs on disk")).to_have_text("\N{EN DASH}")  # It is not known now.
    expect(page.get_by_text("Worker 0 is")).to_have_count(0)
    served.kill()
    expect(page.get_by_role("alert")).to_contain_text("The broker is away")
    for path in views:  # No page can be loaded now, so this goes there as a link does.
        page.evaluate(_FOLLOW_LINK, path)
        expect(page.get_by_role("alert")).to_contain_text("The broker is away")
        expect(page.get_by_text("Nothing to show")).to_have_count(0)


def test_the_views_show_a_lost_range_and_the_figures_of_known_traffic(page, tmp_path):
    def acks_by_bound():
        families = text_string_to_metric_families(http_call(f"http://{metrics}/metrics").decode())
        counts = collections.Counter()
        for each in (sample for family in families for sample in family.samples):
            if each.name == "tailrace_path_ack_seconds_bucket":
                counts[float(each.labels["le"])] += each.value
        return counts

    def check_burst(title, size):
        """A rate is over a second or more, and each of the bursts is a single request."""
        found = wait_until(lambda: (top := peak(page, title)) > 3 and top)
        assert size / (time.time() - opened_at + 5) < found <= 1.05 * size
        return found

    address, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    api = Api(f"http://{address}")
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path, stack, tier_url=(tmp_path / "bucket").as_uri())
        broker = site.start(workers=1, http_listen=address, metrics_listen=metrics)
        site.admin.create_topic("t", **EVICTED)
        produce(broker.url, "t", list("abc"))
        site.await_evicted("t")
        (stored,) = tmp_path.glob("bucket/objects/*")
        stored.unlink()
        site.admin.create_topic("work", tiered=True)
        site.admin.reset_group("readers", "earliest", topics=["work"])
        tailrace.Queue(broker.url, "work", group="packers").close()
        opened_at = time.time()
        page.goto(f"http://{address}/topics/t")
        expect(page.get_by_text("Offsets 0 to 2 of partition 0 are lost.")).to_be_visible()
        page.get_by_role("link", name="Overview").click()
        for shown in ("This needs attention", "lost", "Workers", "Clients ("):
            expect(page.get_by_role("main")).to_contain_text(shown)
        expect(stat(page, "Tiering backlog")).to_have_text("0 B")
        expect(stat(page, "Consumer lag")).to_have_text("0")
        expect(chart(page, "Records a second").locator("b")).to_have_text("in 0")

        stored.parent.rename(tmp_path / "objects")
        stored.parent.touch()  # No upload succeeds from now on.
        stack.callback((tmp_path / "objects").rename, stored.parent)  # Or the stop would wait.
        stack.callback(stored.parent.unlink)
        page.evaluate(_NOTE_ACKS)
        acks, sent_at = acks_by_bound(), time.time()
        produce(broker.url, "work", [bytes(500)] * 900)
        acked_at = time.time()
        jobs = api("POST", "/v1/queues/work/packers/take", {"max_jobs": 200, "timeout": 60})["jobs"]
        api("POST", "/v1/queues/work/packers/ack", {"ids": [each["id"] for each in jobs]})
        ready, size = 900 - len(jobs), site.on_disk("work")
        expect(stat(page, "Consumer lag")).to_have_text("900")
        expect(stat(page, "Jobs ready")).to_have_text(str(ready))
        records_rate = check_burst("Records a second", 900)
        assert peak(page, "Bytes a second") / records_rate == pytest.approx(size / 900, rel=0.05)
        bound = min(wait_until(lambda: acks_by_bound() - acks))
        assert bound <= 2.5 * (acked_at - sent_at) or acked_at - sent_at > BUCKET_SECONDS[-1]
        if bound in BUCKET_SECONDS:
            rounded = pytest.approx(bound, abs=0.00006)
            wait_until(lambda: rounded in map(amount, page.evaluate("acks")))
        for label, expected in {
            "Tiering backlog": lambda: pytest.approx(size, rel=0.01),
            "Logs on disk": lambda: pytest.approx(size, rel=0.05),
            "Disk free": lambda: pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.06),
        }.items():
            wait_until(
                lambda at=label, right=expected: amount(stat(page, at).inner_text()) == right()
            )

        page.evaluate(_FOLLOW_LINK, "/groups/readers")  # The charts keep their samples.
        lag = chart(page, "Lag over time")
        expect(lag.locator("b")).to_have_text("records 900")
        expect(stat(page, "Lag")).to_have_text("900")
        assert peak(page, "Lag over time") == 900
        points = lag.evaluate(
            "node => [...node.querySelectorAll('polyline')].map(l => l.outerHTML)"
        )
        heights = re.findall(r",([\d.]+)", "".join(points))
        assert (heights[0], heights[-1]) == ("99", "5")  # From the bottom to the top.

        least = time.time() - acked_at
        page.evaluate(_FOLLOW_LINK, "/queues/work/packers")
        expect(chart(page, "Depth").locator("b")).to_have_text([f"ready {ready}", "delayed 0"])
        age = amount(stat(page, "Oldest ready").inner_text())
        assert 0.95 * least - 0.1 <= age <= 1.05 * (time.time() - sent_at) + 0.1
        check_burst("Jobs a second", len(jobs))
        page.evaluate(_FOLLOW_LINK, "/queues")
        cells = page.get_by_role("row").filter(has_text="packers").get_by_role("cell")
        expect(cells.nth(2)).to_have_text(str(ready))
        assert 0 < amount(cells.nth(3).inner_text()) <= 1.05 * (time.time() - sent_at) + 0.1

        slow = api("GET", "/v1/cluster/activity")  # As it is after an ack beyond the last bound.
        (worker,) = slow["nodes"][0]["activity"]["workers"]
        worker |= {"acks_per_second": 1, "ack_p99_seconds": math.inf}
        page.route("**/activity", lambda route: route.fulfill(body=msgspec.json.encode(slow)))
        page.evaluate(_FOLLOW_LINK, "/")
        expect(page.get_by_text(f"ack over {BUCKET_SECONDS[-1]:g} s")).to_be_visible()


def test_a_cluster_shows_its_nodes_a_groups_members_and_a_queues_figures(page, tmp_path, need):
    need("etcd")
    main = page.get_by_role("main")
    with contextlib.ExitStack() as stack:
        cluster, (address, *_) = cluster_with_gateways(tmp_path, stack, "http_listen")
        url = cluster.nodes[1].url
        produce(url, "t", list("abcde"))
        produce(url, "t", list("fg"), delay=3600)
        with tailrace.Consumer(url, "t", group="readers") as consumer:
            wait_until(consumer.poll)
            page.goto(f"http://{address}/groups/readers")
            expect(main).to_contain_text(re.compile(r"Members\s*1"))
            expect(page.get_by_role("cell", name="t", exact=True)).to_have_count(2)
        with tailrace.Queue(url, "t", group="g") as queue:
            held, rejected = (queue.take(timeout=60)[0] for _ in range(2))
            rejected.reject()
            page.goto(f"http://{address}/queues/t/g")
            figures = r"Ready\s*3.*In flight\s*1\s*Delayed\s*2\s*Dead letters\s*1"
            expect(main).to_contain_text(re.compile(figures))
            held.ack()
        page.get_by_role("link", name="Overview").click()
        expect(main).to_contain_text("3 nodes")
        cluster.nodes[3].kill()
        expect(main).to_contain_text("Node 3 is down.")


@pytest.mark.parametrize("by", [signal.SIGINT, signal.SIGTERM])
def test_the_demo_prints_the_address_of_a_console_with_traffic_and_stops_on_a_signal(by):
    command = sys.executable, "-m", "loadtest.console_demo", f"--port={free_port()}"
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as demo:
        try:
            api = Api(re.search(r"http://[\d.]+:\d+", demo.stdout.readline())[0])
            wait_until(lambda: api.values("orders"))
        finally:
            demo.send_signal(by)
    assert demo.returncode == 0
