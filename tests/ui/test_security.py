import re
import socket
import ssl
import subprocess
from contextlib import closing

import pytest
from aiohttp import web

from daemons import Cluster, Daemon, free_port
from pystorm.cluster.keys import Keys, store_secret
from pystorm.cluster.tickets import Tickets
from pystorm.ui.serving import HTTPServer
from support import PYSTORM, ROOT, pystorm, wait_for
from ui_site import Site, ask, orders


@pytest.fixture
def site(cluster):
    with closing(Site(cluster)) as running:
        yield running


def cookie_from(link):
    return ask(link).headers["Set-Cookie"].partition(";")[0]


def test_every_route_but_the_health_check_needs_the_token(site):
    routes = {
        (each.method, re.sub(r"\{.*?\}", "x", each.resource.canonical))
        for each in site.app.router.routes()
    } | {("GET", "/static/live.js"), ("GET", "/nowhere"), ("POST", "/health")}
    assert len(routes) > 40

    for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": "Bearer "}):
        open_to_all = {
            path for method, path in routes if ask(site.url + path, method, **headers).status != 401
        }
        assert open_to_all == {"/health"}


def test_a_link_works_once_and_earns_a_strict_cookie(site):
    link = site.link()
    assert ask(link, "HEAD").getheader("Set-Cookie") is None

    cookie = ask(link).headers["Set-Cookie"]

    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie and site.keys.token() not in cookie
    assert ask(site.url + "/static/live.js", Cookie=cookie.partition(";")[0]).status == 200
    again = ask(link)
    assert again.status == 401 and "pystorm token --link" in again.text


def test_links_that_are_altered_or_older_than_the_ui_are_refused(site):
    session = cookie_from(site.link()).partition("=")[2]
    for link in (
        site.link("read-only").replace("read-only", "full"),
        site.link(age_secs=60),
        f"{site.url}/login?key={session}",
        f"{site.url}/login?key=%ff.%00",
        f"{site.url}/login",
    ):
        answer = ask(link)
        assert (answer.status, answer.getheader("Set-Cookie")) == (401, None)


def test_tickets_expire():
    store_secret()
    tickets = Tickets(Keys(), "link", 600)
    given = tickets.issue("full", 1000)

    assert tickets.check(given, 1599) and not tickets.check(given, 1601)


def test_signing_out_ends_the_session(site):
    cookie = cookie_from(site.link("read-only"))

    assert ask(site.url + "/logout", "POST", Cookie=cookie, Origin=site.url).status == 200
    assert ask(site.url + "/static/live.js", Cookie=cookie).status == 401


def test_actions_refuse_other_origins_and_read_only_access(site, cluster):
    id = cluster.submit("shop", orders())
    cookie, onlooker = cookie_from(site.link()), cookie_from(site.link("read-only"))

    for path in (f"/topology/{id}/deactivate", f"/api/v1/topology/{id}/deactivate"):
        refused = [
            site.ask(path, "POST", "read-only"),
            site.ask(path, "POST", Origin="http://127.0.0.1:1"),
            *(
                ask(site.url + path, "POST", **headers)
                for headers in (
                    {"Cookie": onlooker, "Origin": site.url},
                    {"Cookie": cookie},
                    {"Cookie": cookie, "Origin": "null"},
                    {"Cookie": cookie, "Origin": "http://127.0.0.1:1"},
                    {"Cookie": cookie, "Origin": site.url, "Sec-Fetch-Site": "same-site"},
                )
            ),
        ]
        assert {each.status for each in refused} == {403}
    path = f"/topology/{id}/deactivate"
    assert site.ask(path).status == 200
    assert cluster.describe("shop")["status"] == "ACTIVE"

    assert ask(site.url + path, "POST", Cookie=cookie, Origin=site.url).status == 303
    assert cluster.describe("shop")["status"] == "INACTIVE"


def test_every_answer_carries_the_policy(site):
    for answer in (site.ask("/"), site.ask("/nowhere"), site.ask("/metrics"), ask(site.url + "/")):
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
    assert site.ask("/static/../security.py").status in (403, 404)


@pytest.fixture
def tls(tmp_path):
    certificate, key = tmp_path / "ui.crt", tmp_path / "ui.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ui -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return certificate, key, ssl.create_default_context(cafile=certificate)


def test_the_log_viewer_serves_tls_to_either_token_and_to_nobody_else(tmp_path, tls):
    (certificate, key, trust), port = tls, free_port()
    options = [f"-cui.https.certificate.path={certificate}", f"-cui.https.key.path={key}"]
    store_secret()
    command = [*PYSTORM, "logviewer", f"-clogviewer.port={port}", *options]
    viewer, url = Daemon(command, tmp_path / "log").start(), f"https://127.0.0.1:{port}"
    try:
        wait_for(lambda: f"listening on {url}" in viewer.output())
        log = f"{url}/api/v1/daemonlog?file=logviewer.log"

        for role in ("full", "read-only"):
            bearer = f"Bearer {Keys().token(role)}"
            wait_for(lambda: "listening" in ask(log, tls=trust, Authorization=bearer).text)  # noqa: B023
        assert ask(log, tls=trust).status == 401
        assert ask(f"{url}/health", tls=trust).status == 200
    finally:
        viewer.stop()


def test_the_daemon_serves_tls_and_the_command_signs_in_to_it(tmp_path, tls):
    (certificate, key, trust), port = tls, free_port()
    settings = {"ui.port": port, "ui.https.certificate.path": certificate}
    options = [f"-c{name}={value}" for name, value in settings.items()]
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        cluster.dev_cluster()
        options += cluster.options()
        refused = pystorm("ui", *options)
        assert "ui.https.key.path" in refused.stderr and "Traceback" not in refused.stderr
        options.append(f"-cui.https.key.path={key}")
        cluster.daemons.append(ui := Daemon([*PYSTORM, "ui", *options], tmp_path / "log").start())
        wait_for(lambda: f"listening on https://127.0.0.1:{port}" in ui.output())

        link = pystorm("token", "--link", "--read-only", *options).stdout.strip()
        cookie = ask(link, tls=trust).headers["Set-Cookie"]

        assert "Secure" in cookie and "key=" not in ui.output()
        home = ask(f"https://127.0.0.1:{port}/", tls=trust, Cookie=cookie.partition(";")[0])
        assert "read-only" in home.text and "no topologies" in home.text
    assert pystorm("token", "--read-only").stdout.strip() == Keys().token("read-only")


def test_an_ipv6_host_is_bracketed_in_a_link():
    store_secret()

    link = pystorm("token", "--link", "-cui.host=::1", "-cui.port=8081").stdout

    assert link.startswith("http://[::1]:8081/login?key=")


def test_a_server_on_ipv6_answers_at_the_url_that_it_gives():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("loopback has no IPv6")

    with closing(HTTPServer(web.Application(), "::1", [0], "")) as server:
        assert server.url == f"http://[::1]:{server.port}"
        assert ask(f"{server.url}/").status == 404


def test_a_local_run_prints_a_link(tmp_path):
    arguments = ["local", ROOT / "examples/exclamation.py", "shout", "--ui", "--workers", 1]
    run = Daemon([*PYSTORM, *arguments], tmp_path / "log").start()
    try:
        link, url = wait_for(
            lambda: re.search(r"((http://127.0.0.1:\d+)/login\S+)\n", run.output())
        ).groups()
        cookie = cookie_from(link)

        wait_for(lambda: "shout" in ask(url + "/", Cookie=cookie).text)
        assert pystorm("token", "--link").stdout.startswith(f"{url}/login?")
    finally:
        run.stop(2)
