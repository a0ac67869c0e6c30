"""What every store promises, on a folder, a real HDFS and an S3 server."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pystorm.storage.store import draft_name
from pystorm.storage.urls import open_store

everywhere = pytest.mark.parametrize(
    "url", ["folder", "hdfs", "s3", "fsspec", "memory"], indirect=True
)


@pytest.fixture
def store(url):
    return open_store(url)


@everywhere
def test_files_are_written_replaced_listed_and_deleted(store):
    assert store.names() == []
    big = random.Random(1).randbytes(3 << 20)

    store.write("b", b"old")
    store.write("b", big)
    store.write("a", b"")
    store.child("c").child("d").write("e", b"deep")

    assert store.names() == ["a", "b", "c"]
    assert (store.read("a"), store.read("b")) == (b"", big)
    assert open_store(store.child("c").url).child("d").read("e") == b"deep"
    assert store.child("a").names() == []
    store.delete("b")
    store.delete("b")
    assert store.names() == ["a", "c"]
    with pytest.raises(FileNotFoundError):
        store.read("b")
    with pytest.raises(FileNotFoundError):
        store.child("none").read("b")


@everywhere
def test_a_file_moves_to_a_folder_that_does_not_exist_yet(store):
    source, target = store.child("source"), store.child("target")
    source.write("x", b"1")

    source.move_to(target, "x")

    assert (source.names(), target.read("x")) == ([], b"1")
    with pytest.raises(FileNotFoundError):
        source.move_to(target, "x")


@everywhere
def test_a_name_is_text_and_removing_a_folder_spares_its_neighbours(store):
    odd = "a b#?%20é"
    for folder in ("[ab]*", "a", "[ab]*2"):
        store.child(folder).child("deep").write(odd, folder.encode())

    store.child("[ab]*").remove_all()
    store.child("never").remove_all()

    assert store.names() == ["[ab]*2", "a"]
    assert store.child("[ab]*2").child("deep").names() == [odd]
    assert store.child("[ab]*2").child("deep").read(odd) == b"[ab]*2"


@everywhere
def test_drafts_are_hidden_and_only_old_ones_are_removed(store):
    young = draft_name()
    for name in (f".1600000000-{'0' * 16}", young, ".other", "file"):
        store.write(name, b"")

    store.remove_old_drafts()

    assert (store.names(), sorted(store.entries())) == (["file"], [young, ".other", "file"])


def test_create_refuses_a_taken_name_even_for_the_same_data(store):
    assert store.create("1", b"first")
    assert not store.create("1", b"second")
    assert not store.create("1", b"first")
    assert (store.names(), store.read("1")) == (["1"], b"first")
    store.delete("1")
    assert store.create("1", b"again")


@pytest.mark.parametrize("same_data", [False, True])
def test_of_racing_creators_one_alone_wins(url, same_data):
    racers, names = 6, [str(number) for number in range(5)]
    start = threading.Barrier(racers)

    def race(data):
        store = open_store(url)
        return [start.wait(30) is not None and store.create(name, data) for name in names]

    datas = [b"same" if same_data else os.urandom(100) for _ in range(racers)]
    with ThreadPoolExecutor(racers) as pool:
        outcomes = list(pool.map(race, datas))

    for name, won in zip(names, zip(*outcomes, strict=True), strict=True):
        assert won.count(True) == 1
        assert open_store(url).read(name) == datas[won.index(True)]


@everywhere
def test_a_reader_never_sees_part_of_a_file(store):
    versions = [bytes([number]) * 300_000 for number in range(5)]

    def write():
        for number, data in enumerate(versions):
            store.write(str(number), data)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            for name in store.names()[-1:]:
                assert store.read(name) == versions[int(name)]
        writing.result()
    assert len(store.names()) == 5


@pytest.mark.parametrize("prefix", ["file://", "file:"])
def test_a_file_url_names_the_folder_in_either_spelling(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    open_store(f"{prefix}{tmp_path}/state").write("name", b"data")
    assert (tmp_path / "state/name").read_bytes() == b"data"
