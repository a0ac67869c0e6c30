"""A table and its mapping against a dict, through checkpoints, restores, spills and undoing."""

import random
from copy import copy, deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from http import HTTPMethod, HTTPStatus
from itertools import combinations
from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pystorm.state.chain import Chain, Chunk
from pystorm.state.mapping import State
from pystorm.state.row_ids import identity, row_id
from pystorm.state.spill import Spill
from pystorm.state.table import Table
from pystorm.state.timers import Timers


class Rig:
    def __init__(self, memory_bytes=1 << 30, ttl=None):
        self.files, self.now, self.written = {}, 0.0, 0
        self.options = memory_bytes, ttl
        self.restore([])

    def write(self, chunks):
        self.files[name := str(len(self.files))] = chunks
        self.written += sum(map(len, chunks))
        return name

    def restore(self, segments):
        chain = Chain(self.write)
        table = Table(chain, *self.options, pytest.fail)
        for data in (data for segment in segments for data in self.files[segment.name]):
            table.load(Chunk.decode(data), len(data), self.now)
        table.loaded()
        chain.segments = list(segments)
        self.state = State(table, SimpleNamespace(), lambda: self.now)

    def checkpoint(self):
        self.state.fold()
        return self.state.table.checkpoint()


def act(rng, mapping):
    """One random operation. Returns the key if it counts as a change, and what was seen."""
    number = rng.randrange(300)
    key = [number, str(number), (number, "x"), float(number)][number % 7 % 4]
    match rng.randrange(8):
        case 0 | 1:
            mapping[key] = rng.choice([rng.random(), "text" * 40, None, [1], (1, [2])])
            return key, None
        case 2:
            return None, deepcopy(mapping.pop(key, "absent"))
        case 3 | 4:
            value = mapping.get(key)
            if isinstance(value, list | tuple):
                (value if isinstance(value, list) else value[1]).append(number)
                return key, deepcopy(value)
            return None, value
        case 5:
            return None, key in mapping
        case 6:
            return None, len(mapping) if number < 30 else None
    return None, sorted(map(identity, mapping)) if number < 5 else None


@pytest.mark.parametrize("ttl", [None, 40])
@pytest.mark.parametrize("memory_bytes", [1 << 30, 30_000])
@pytest.mark.parametrize("seed", range(6))
def test_state_behaves_as_a_dict_and_restores_to_its_last_checkpoint(seed, memory_bytes, ttl):
    rng, rig = random.Random(seed), Rig(memory_bytes, ttl)
    model, stamps, saved = {}, {}, ([], {}, {})
    for _ in range(1500):
        state, dice = rig.state, rng.random()
        rig.now += rng.random() / 4
        state.table.expire(rig.now)
        for key in [key for key in model if ttl and stamps[key] <= rig.now - ttl]:
            del model[key]
        if dice < 0.05:
            saved = rig.checkpoint(), deepcopy(model), dict(stamps)
        elif dice < 0.06:
            rig.restore(saved[0])
            model, stamps = deepcopy(saved[1:])
            assert rig.state.peek().items() >= model.items()
        elif dice < 0.15:
            state.fold()
            state.careful = True
            for _ in range(3):
                act(rng, state)
            state.undo()
            state.careful = False
        else:
            for _ in range(3):
                seed = rng.random()
                changed, seen = act(random.Random(seed), model)
                assert act(random.Random(seed), state) == (changed, seen)
                stamps[changed] = rig.now
            state.after_calls()
            if ttl:
                state.fold()
    assert rig.state.peek().keys() - model.keys() <= {
        key for key in stamps if ttl and stamps[key] <= rig.now - ttl
    }
    assert all(rig.state.peek()[key] == value for key, value in model.items())
    assert (rig.state.table._spill is not None) == (memory_bytes < 1 << 30)


@pytest.mark.parametrize("memory_bytes", [1 << 30, 1 << 20])
def test_a_checkpoint_writes_what_changed_and_the_chain_stays_short(memory_bytes):
    rig, rng = Rig(memory_bytes), random.Random(1)
    for number in range(60_000):
        rig.state[f"key{number}"] = number
        if not number % 1000:
            rig.state.after_calls()
    whole = sum(segment.size for segment in rig.checkpoint())

    most = 0
    for _ in range(200):
        before = rig.written
        rig.state.update({f"key{rng.randrange(60_000)}": 1 for _ in range(500)})
        segments = rig.checkpoint()
        most = max(most, rig.written - before)
        assert sum(segment.size for segment in segments) < 3.5 * whole

    assert most < whole / 3
    assert sum(segment.entries for segment in segments) < 60_000 + 200 * 500 / 2
    expected = rig.state.peek()
    rig.restore(segments)
    assert rig.state.peek() == expected


def test_an_unchanged_table_writes_nothing_and_an_emptied_one_has_no_files():
    rig = Rig()
    rig.state["key"] = 1
    segments, written = rig.checkpoint(), rig.written
    assert rig.state["key"] == 1
    assert (rig.checkpoint(), rig.written) == (segments, written)

    rig.state.clear()
    assert rig.checkpoint() == []


def test_a_loop_over_more_than_memory_holds_keeps_every_change():
    rig = Rig(100_000)
    for number in range(5000):
        rig.state[number] = []
        rig.state.after_calls()
    seen = rig.state["seen"] = []

    for key, value in rig.state.items():
        if key != "seen":
            value.append(key)
            seen.append(key)
        assert len(rig.state.table.hot) + len(rig.state._recent) < 16_000
    rig.restore(rig.checkpoint())

    assert sorted(rig.state.pop("seen")) == list(range(5000))
    assert rig.state.peek() == {number: [number] for number in range(5000)}


@pytest.mark.parametrize("seed", range(5))
def test_the_last_of_many_unread_changes_on_disk_wins_whatever_their_sizes(seed):
    rng, spill, model = random.Random(seed), Spill(pytest.fail), {}
    for step in range(12):
        keys = rng.sample(range(1000), 750)
        kept, gone, value = keys[:650], keys[650:], [step, "x" * rng.choice([0, 0, 2000])]
        # Equal keys of two types are one key.
        spill.apply(Chunk([*map(rng.choice([int, float]), kept)], [value] * 650, None, gone))
        model = {key: old for key, old in model.items() if key not in gone}
        model |= dict.fromkeys(kept, value)

    assert {key: found for key in range(1100) if (found := spill.get(key, None))} == model
    assert spill.count() == len(model)
    spill.close()


@dataclass(frozen=True)
class Point:
    x: object


def test_keys_on_disk_are_the_same_exactly_when_a_dict_says_so():
    noon = datetime(2020, 1, 1, 12)
    keys = [
        *(
            1,
            1.0,
            True,
            Decimal(1),
            "1",
            "0x1",
            b"1",
            b"0x1",
            0.5,
            Decimal("0.5"),
            None,
            "",
            b"",
            (),
        ),
        *((1,), (1.0,), ("0x1",), ((1,),), (1, 2), ((1, 2),), frozenset([1]), frozenset([1.0])),
        *(Point(1), Point(1.0), Point("0x1"), noon, noon.date(), noon.replace(tzinfo=UTC)),
        noon.replace(hour=13, tzinfo=timezone(timedelta(hours=1))),
        *(
            2**63 - 1,
            2**63,
            2.0**63,
            Decimal(2**63),
            2**70 + 1,
            Decimal(2**70 + 1),
            -1,
            -2,
            -0.0,
            0,
        ),
        *(0.1, Decimal("0.1"), inf, Decimal("Infinity"), 1 + 0j, 0.5 + 0j, 1j, (0.5,), (True,)),
        *("\ud800", "\ud801", "a\0b", "a\0c", "é", HTTPStatus.OK, 200, HTTPMethod.GET, "GET"),
    ]
    for first, second in combinations(keys, 2):
        assert (identity(first) == identity(second)) == (first == second), (first, second)
        assert (row_id(first) == row_id(second)) == (first == second), (first, second)

    spill = Spill(pytest.fail)
    for key in keys:
        spill.apply(Chunk([key], [key], None))
    latest = {key: key for key in keys}
    assert [repr(spill.get(key, "absent")) for key in keys] == [repr(latest[key]) for key in keys]
    listed = [key for page in spill.pages(7) for key in page.keys]
    assert sorted(map(repr, listed)) == sorted(map(repr, latest.values()))
    spill.close()


@pytest.mark.parametrize("memory_bytes", [1 << 20, 30_000])
def test_values_that_are_gathered_first_and_changed_later_are_saved(memory_bytes):
    rig = Rig(memory_bytes)
    rig.state.update({key: [0] for key in range(3000)})
    rig.checkpoint()

    for key, value in sorted(rig.state.items()):
        value.append(key)
    rig.restore(rig.checkpoint())

    assert rig.state.peek() == {key: [0, key] for key in range(3000)}


@pytest.mark.parametrize("memory_bytes", [1 << 30, 30_000])
def test_many_keys_are_read_at_once_as_one_is(memory_bytes):
    rig = Rig(memory_bytes)
    rig.state.update({key: [key] if key % 2 else key for key in range(500)})
    rig.checkpoint()
    del rig.state[0]
    rig.state[2] = None

    found = rig.state.get_each(range(501), "absent")
    assert found == ["absent", [1], None, *([n] if n % 2 else n for n in range(3, 500)), "absent"]
    found[1].append("more")
    rig.restore(rig.checkpoint())
    assert rig.state[1] == [1, "more"]


@pytest.mark.parametrize("seed", range(3))
def test_timers_beyond_memory_fire_in_order_and_survive_a_restore(seed):
    rng, rig, model = random.Random(seed), Rig(40_000), {}
    timers = Timers(rig.state, True, pytest.fail)
    for now in range(40):
        for _ in range(150):
            timer = f"key{rng.randrange(99)}", rng.choice([now + rng.randrange(60), 70.5, inf])
            if rng.random() < 0.2:
                timers.cancel(*timer)
                model.pop(timer, None)
            else:
                timers.set(*timer, True)
                model[timer] = None
        if now % 9 == 8:
            rig.restore(rig.checkpoint())
            timers.close()
            timers = Timers(rig.state, True, pytest.fail)
        assert timers.next_at(True) <= min(at for _, at in model)
        assert len(timers._agendas[True].heap) <= rig.state.table.room // 2 < 100
        until = inf if now == 39 else now
        fired, due = list(timers.take_due(True, until)), [t for t in model if t[1] <= until]
        assert sorted(fired) == sorted(due)
        assert fired == sorted(fired, key=lambda timer: timer[1])
        model = {timer: None for timer in model if timer[1] > until}
    assert len(fired) > 1000
    timers.close()


def test_state_is_copied_and_merged_as_a_dict_is():
    state = Rig().state
    state |= {"a": 1}
    copies = [state.copy(), copy(state), deepcopy(state), state | {}, {"a": 0} | state]
    state["a"] = 2

    assert copies == [{"a": 1}] * 5
    assert isinstance(state, State)


@pytest.mark.parametrize("memory_bytes", [1 << 30, 30_000])
def test_popping_every_item_lists_the_keys_once(monkeypatch, memory_bytes):
    rig, entries = Rig(memory_bytes), {key: [key] for key in range(500)}
    rig.state.update(entries)
    rig.checkpoint()
    monkeypatch.setattr(rig.state.table, "keys", keys := Mock(wraps=rig.state.table.keys))

    assert dict(rig.state.popitem() for _ in entries) == entries
    assert keys.call_count == 1
    with pytest.raises(KeyError):
        rig.state.popitem()


def test_large_values_are_measured_before_they_fill_memory():
    rig, value = Rig(64 << 20), bytes(1 << 20)
    for key in range(100):
        rig.state[key] = value
        rig.state.after_calls()
    assert rig.state.table.spilled


@pytest.mark.parametrize(("start", "spills"), [("a", False), ("\N{ROCKET}", True)])
def test_text_counts_for_the_memory_that_it_takes(start, spills):
    """One wide character makes each of a string's characters take four bytes."""
    rig = Rig(2 << 20)
    for key in range(1000):
        rig.state[key] = start + "x" * 1000
        rig.state.after_calls()
    rig.checkpoint()
    assert rig.state.table.spilled == spills
