"""The console, in Chromium."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from urllib.parse import quote

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

import tailrace
from loadtest.console_demo import start_traffic
from loadtest.servers import free_port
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
    expect(page.get_by_text("repeats 3")).to_be_visible()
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
    expect(page.get_by_text("Worker 0 is")).to_have_count(0)
    served.kill()
    expect(page.get_by_role("alert")).to_contain_text("The broker is away")
    for path in views:  # No page can be loaded now, so this goes there as a link does.
        page.evaluate(_FOLLOW_LINK, path)
        expect(page.get_by_role("alert")).to_contain_text("The broker is away")
        expect(page.get_by_text("Nothing to show")).to_have_count(0)


def test_the_overview_shows_the_tiering_backlog_and_a_lost_range(page, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path, stack, tier_url=(tmp_path / "bucket").as_uri())
        broker = site.start(workers=1, http_listen=address)
        site.admin.create_topic("t", **EVICTED)
        produce(broker.url, "t", list("abc"))
        site.await_evicted("t")
        (stored,) = tmp_path.glob("bucket/objects/*")
        stored.unlink()
        page.goto(f"http://{address}/topics/t")
        expect(page.get_by_text("Offsets 0 to 2 of partition 0 are lost.")).to_be_visible()
        page.get_by_role("link", name="Overview").click()
        for shown in ("This needs attention", "lost", "Workers", "Clients ("):
            expect(page.get_by_role("main")).to_contain_text(shown)
        expect(page.get_by_role("main")).to_contain_text(re.compile(r"Tiering backlog\s*0 B"))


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
