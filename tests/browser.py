"""A page in Chromium. Any script error or breach of the page's policy fails the test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from daemons import require

expect.set_options(timeout=40_000)


@pytest.fixture
def page():
    require(path := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        quiet = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=path, args=quiet).new_page()
        faults = []
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.on("response", lambda answer: answer.status == 500 and faults.append(answer.url))
        yield page
        assert not faults
