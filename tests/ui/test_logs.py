import json
from contextlib import closing

import pytest

from pystorm.cluster.keys import Keys, store_secret
from pystorm.cluster.log_folder import LogFolder
from pystorm.topology.errors import NotAlive
from pystorm.ui.logviewer import logviewer_application
from pystorm.ui.serving import HTTPServer
from ui_site import ask


def test_a_log_is_searched_downloaded_across_a_roll_and_never_left(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (tmp_path / "ui.log").write_text("private")
    (folder / "ui.log").symlink_to(tmp_path / "ui.log")
    (log := folder / "nimbus.log").write_text("one\ntwo\n")
    logs = LogFolder(folder)
    assert [each.name for each in logs.log_files()] == ["nimbus.log"]
    for name in ("ui.log", "../ui.log", str(tmp_path / "ui.log")):
        with pytest.raises(NotAlive):
            logs.log_page(name, None, 100)
    assert [each.offset for each in logs.search_log("nimbus.log", "o", 0, 9).matches] == [0, 6]
    assert logs.log_page("nimbus.log", None, 6).text == "two\n"
    _, _, inode = logs.log_bytes("nimbus.log", 0, None)
    log.rename(folder / "nimbus.log.1")
    log.write_text("three\n")
    assert logs.log_bytes("nimbus.log", 4, inode)[0] == b"two\n"


@pytest.fixture
def get(tmp_path):
    for name, lines in {
        "workers-artifacts/t-1-1/6700/worker.log": "one\n<two>\n",
        "workers-artifacts/t-1-1/6700/worker.log.1": "two two\n",
        "workers-artifacts/t-1-1/6700/worker.log.2": "none\n",
        "workers-artifacts/t-1-1/6700/worker.log.10": "two\n",
        "workers-artifacts/t-1-1/6701/worker.log": "a two\n",
        "workers-artifacts/u-2-1/6702/worker.log": "two\n",
        "nimbus.log": "leads\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(lines)
    store_secret()
    bearer = f"Bearer {Keys().token('read-only')}"
    with closing(HTTPServer(logviewer_application(tmp_path, Keys()), "127.0.0.1", [0], "")) as web:
        yield lambda path: ask(f"{web.url}/api/v1/{path}", Authorization=bearer)


def test_storms_paths(get):
    file = "t-1-1/6700/worker.log"

    assert len(json.loads(get("listLogs").text)) == 6
    assert json.loads(get("listLogs?topoId=t-1-1&port=6701").text) == ["t-1-1/6701/worker.log"]
    assert get(f"log?file={file}&grep=tw").text == "<two>\n"
    assert get(f"log?file={file}&start=1&length=2").text == "ne"
    assert get(f"log?file={file}").headers.get_content_type() == "text/plain"
    assert get(f"download?file={file}").text == "one\n<two>\n"
    for path in ("daemonlog", "daemondownload"):
        assert get(f"{path}?file=nimbus.log").text == "leads\n"
    found = json.loads(get(f"search?file={file}&search-string=tw").text)
    assert found["matches"][0]["byteOffset"] == 5
    for path, status in {
        f"log?file={file}&start=x": 400,
        f"search?file={file}": 400,
        "deepSearch/t-1-1?search-string=a&num-matches=0": 400,
        "download?file=../../nimbus.log": 404,
    }.items():
        assert get(path).status == status and json.loads(get(path).text)["errorMessage"]


def test_a_deep_search_covers_a_topologys_ports_and_rolled_files(get, tmp_path):
    def search(more="", id="t-1-1"):
        return json.loads(get(f"deepSearch/{id}?search-string=two{more}").text)

    def places(result):
        return [
            (file["fileName"].removeprefix("t-1-1/"), each["byteOffset"])
            for file in result["matches"]
            for each in file["matches"]
        ]

    assert list(map(places, search())) == [[("6700/worker.log", 5)], [("6701/worker.log", 2)]]
    rolled = "&port=6700&search-archived=true&num-matches=2"
    first = search(rolled)
    assert places(first) == [("6700/worker.log", 5), ("6700/worker.log.1", 0)]
    file, byte = first["fileOffset"], first["matches"][-1]["nextByteOffset"]
    rest = search(f"{rolled}&start-file-offset={file}&start-byte-offset={byte}")
    assert places(rest) == [("6700/worker.log.1", 4), ("6700/worker.log.10", 0)]
    assert search("&port=6702") == search(id="..") == []

    with open(tmp_path / "workers-artifacts/t-1-1/6701/worker.log", "r+") as log:
        log.seek(70 << 20)
        log.write("two")
    assert places(search("&port=6701&num-matches=5"))[1:] == [("6701/worker.log", 70 << 20)]


def test_a_download_has_every_piece(get, tmp_path):
    (tmp_path / "nimbus.log").write_text(lines := "".join(f"{n:99}\n" for n in range(100_000)))

    assert get("download?file=nimbus.log").text == lines
