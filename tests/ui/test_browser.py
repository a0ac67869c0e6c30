"""Chromium against a dev-cluster."""

import re
import shutil
import signal
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from browser import page as page
from daemons import Cluster, Daemon, free_port
from pystorm import Bolt, Retry, TopologyBuilder
from support import PYSTORM, pystorm, wait_for
from ui_site import MARKUP, Absorb, Orders, Site, fifty, marked, orders, unreadable


@pytest.fixture
def dev(tmp_path, page):
    """The page is signed in to its UI."""
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        port = free_port()
        cluster.daemon = cluster.dev_cluster(**{"ui.port": port})
        wait_for(lambda: "The UI is listening" in cluster.daemon.output())
        page.goto(pystorm("token", "--link", f"-cui.port={port}").stdout.strip())
        yield cluster


def submit(dev, name, topology):
    project = dev.folder / "project"
    project.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "ui_site.py", project)
    with dev.client() as client:
        return client.submit(name, topology, project=project)


def click(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def confirm(page, link, button):
    click(page, link)
    with page.expect_navigation():
        page.get_by_role("button", name=button, exact=True).click()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_every_page_keeps_text_as_text_and_fits_a_phone(dev, page):
    expect(page.locator("#verdict")).to_contain_text("no topologies")
    page.set_viewport_size({"width": 360, "height": 700})
    submit(dev, MARKUP, marked())
    expect(page.locator("#topologies")).to_contain_text("Raising errors")

    todo, seen, showing = [page.url], set(), set()
    for address in todo:
        parts = urlsplit(address)
        assert parts.netloc == urlsplit(todo[0]).netloc
        kind = parts.path, "onerror" in parts.query, "worker.log" in parts.query
        if kind in seen or parts.path.endswith("download"):
            continue
        seen.add(kind)
        assert page.goto(address).status == 200, address
        text = page.locator("main").text_content()
        assert not page.locator("main img").count() and "hunter2" not in text, address
        assert fits(page), address
        if MARKUP[:18] in text.replace(page.locator("h1").text_content(), "", 1):
            showing.add(parts.path.rpartition("/")[2])
        todo += page.locator("a").evaluate_all(
            "all => all.map(a => new URL(a.getAttribute('href'), location).href.split('#')[0])"
        )
    assert showing >= {"", "component", "tuples", "dead-letters", "configuration", "file", "worker"}


def test_updates_leave_the_reader_alone(dev, page):
    submit(dev, "marked", marked())
    page.set_viewport_size({"width": 420, "height": 500})
    click(page, "marked")
    summary = page.locator("#errors summary").first
    summary.focus()
    page.keyboard.press("Enter")
    page.evaluate("scrollTo(0, 300); document.querySelector('#components .scroll').scrollLeft = 90")
    where = summary.bounding_box()["y"]

    for _ in range(2):
        expect(page.locator("#components")).not_to_have_text(
            page.locator("#components").text_content()
        )

    expect(summary).to_be_focused()
    expect(page.locator("#errors pre").first).to_be_visible()
    assert abs(summary.bounding_box()["y"] - where) < 2
    assert page.locator("#components .scroll").evaluate("box => box.scrollLeft") == 90

    click(page, "Workers")
    click(page, "Follow")
    search = page.get_by_label("Text to find")
    search.fill("line 2 ")
    expect(page.locator("pre")).not_to_have_text(page.locator("pre").text_content())
    expect(search).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text("line 2 ")
    with page.expect_download() as download:
        click(page, "Download")
    assert f"line 2 {MARKUP}" in download.value.path().read_text()

    click(page, "Topologies")
    click(page, "marked")
    click(page, "Dead letters")
    expect(page.locator("h2")).to_have_text("2 dead letters")
    confirm(page, "Replay…", "Replay dead letters")
    wait_for(lambda: page.reload() and page.locator("h2").text_content() == "No dead letters")


def test_dead_letters_are_purged_only_once_that_is_confirmed(dev, page):
    submit(dev, "marked", marked())
    click(page, "marked")
    click(page, "2 dead letters")
    letters = page.url
    click(page, "Purge…")
    click(page, "Cancel")
    wait_for(lambda: page.goto(letters) and page.locator("h2").text_content() == "2 dead letters")

    confirm(page, "Purge…", "Purge dead letters")

    expect(page.locator("h2")).to_have_text("No dead letters")


def test_a_source_that_leaves_dead_letters_is_not_called_healthy(dev, page):
    submit(dev, "shop", unreadable())
    expect(page.locator("#topologies")).to_contain_text("Leaving dead letters")


def test_actions(dev, page):
    submit(dev, "shop", orders(stateful=True))
    click(page, "shop")
    expect(page.locator("#verdict")).to_contain_text("Healthy")
    click(page, "Kill…")
    click(page, "Cancel")

    confirm(page, "Deactivate…", "Deactivate")
    expect(page.locator("#verdict")).to_contain_text("Paused")
    confirm(page, "Activate…", "Activate")
    confirm(page, "Log level…", "Set log level")
    expect(page.locator("#workers")).to_contain_text("ROOT is set to DEBUG")
    click(page, "Checkpoints")
    confirm(page, "Take a savepoint…", "Take a savepoint")
    with dev.client() as client:
        expect(page.locator("table")).to_contain_text(client.savepoints("shop")[0]["id"])
    click(page, "Rebalance…")
    page.get_by_label("Executors of enrich").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator("#graph")).to_contain_text(re.compile("bolt .3"))
    confirm(page, "Kill…", "Kill")
    expect(page.locator("#verdict")).to_contain_text("no topologies")


def test_outages_are_said_and_figures_marked_as_old(dev, page, tmp_path):
    port = free_port()
    options = [f"-cui.port={port}", *dev.options()]
    dev.daemons.append(ui := Daemon([*PYSTORM, "ui", *options], tmp_path / "ui").start())
    submit(dev, "shop", orders())
    wait_for(lambda: "The UI is listening" in ui.output())
    page.goto(pystorm("token", "--link", *options).stdout.strip())
    click(page, "shop")
    expect(page.locator("#verdict")).to_contain_text("Healthy")
    with dev.client() as client:
        worker = psutil.Process(client.describe("shop")["workers"][0]["pid"])

    worker.suspend()
    expect(page.locator("#components .badge", has_text="old").first).to_be_visible()
    expect(page.locator("#verdict")).not_to_contain_text("Healthy")
    worker.resume()
    expect(page.locator("#verdict")).to_contain_text("Healthy")

    dev.daemon.send(signal.SIGSTOP)
    expect(page.locator("#old")).to_contain_text("These figures are old")
    expect(page.locator("main")).not_to_contain_text("Healthy")
    dev.daemon.send(signal.SIGCONT)
    expect(page.locator("#old")).to_have_count(0)

    ui.stop()
    expect(page.get_by_role("status")).to_contain_text("The UI does not answer")


def test_fifty_components_stay_readable_and_read_only_offers_no_action(cluster, page):
    cluster.submit("wide", fifty())
    with closing(Site(cluster)) as site:
        page.goto(site.url)
        expect(page.locator("h1")).to_have_text("Sign in")
        # As from a chat or a mail.
        page.goto(f"data:text/html,<a href='{site.link('read-only')}'>in</a>")
        click(page, "in")
        click(page, "wide")

        expect(page.locator(".graph a")).to_have_count(50)
        assert page.locator(".graph .name").first.bounding_box()["height"] >= 11 and fits(page)
        assert not page.get_by_role("link", name="Kill…").count()
        page.locator(".graph a").last.focus()
        page.keyboard.press("Enter")
        expect(page.locator("#figures h2")).to_contain_text("Bolt step-")


def test_spaces_and_wide_names_are_shown_as_they_are_and_stay_in_their_boxes(cluster, page):
    class Measured(Absorb):
        def initialize(self, conf, context):
            self.metrics.gauge("seconds_spent_waiting_for_the_warehouse").set(1)

    builder = TopologyBuilder()
    builder.set_spout("orders", Orders())
    builder.set_bolt("LARGE_ORDERS_BY_COUNTRY", Measured()).shuffle_grouping("orders")
    cluster.submit("shop", builder.create_topology({"note": "a   b"}))
    page.set_viewport_size({"width": 360, "height": 700})
    with closing(Site(cluster)) as site:
        page.goto(site.link())
        page.locator("#pause").press("Control+Enter")  # It must not sign out.
        click(page, "shop")
        node = page.locator(".graph a").last
        name, box = (node.locator(each).bounding_box() for each in (".name", ".box"))
        assert name["x"] + name["width"] <= box["x"] + box["width"]

        node.click()
        expect(page.locator("#metrics")).to_be_visible()
        assert fits(page)

        page.goto(f"{site.url}/topology/shop/configuration")
        assert '"a   b"' in page.locator("#settings").inner_text()


HEBREW, OVERRIDDEN = "שלום", "a\N{RIGHT-TO-LEFT OVERRIDE}bc"


def reads_left_to_right(line):
    """Whether the pieces of text in the element are drawn in the order of the source."""
    edges = line.evaluate("""line => {
        const texts = document.createTreeWalker(line, NodeFilter.SHOW_TEXT), edges = [];
        while (texts.nextNode()) {
            const range = new Range();
            range.selectNode(texts.currentNode);
            const {left, right} = range.getBoundingClientRect();
            if (texts.currentNode.data.trim()) edges.push([left, right]);
        }
        return edges;
    }""")
    assert len(edges) > 1
    return all(right <= left + 1 for (_, right), (left, _) in pairwise(edges))


@pytest.mark.parametrize("text", [HEBREW, OVERRIDDEN], ids=["hebrew", "overridden"])
def test_right_to_left_names_and_values_do_not_move_the_text_around_them(cluster, page, text):
    class Source(Orders):
        outputs = [f"{text}1", f"{text}2"]

        def emit(self, values, tup_id):
            super().emit([text, text], tup_id)

    class Refuses(Bolt):
        retry, seen = Retry(1), 0

        def process(self, tup):
            self.seen += 1
            if self.seen == 1:
                raise ValueError(text)

    builder = TopologyBuilder()
    builder.set_spout("source", Source())
    builder.set_bolt(text, Refuses()).shuffle_grouping("source")
    cluster.submit("shop", builder.create_topology())
    wait_for(lambda: cluster.describe("shop")["dead_letters"]["count"])
    lines = {
        "": "#errors summary",
        "/dead-letters": "summary",
        f"/component?id={quote(text)}": "#figures h2",
        "/tuples?component=source": "td.text",
    }
    with closing(Site(cluster)) as site:
        page.goto(site.link())
        page.wait_for_url(f"{site.url}/")
        moved = []
        for path, selector in lines.items():
            page.goto(f"{site.url}/topology/shop{path}")
            if not reads_left_to_right(page.locator(selector).first):
                moved.append(path)
    assert moved == []
