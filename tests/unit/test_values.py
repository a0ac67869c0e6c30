"""Properties of the codec and of the key hash."""

import enum
import threading
from collections import Counter, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from ipaddress import IPv4Address

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from msgspec import Raw

from pystorm import EmitError, register_serializer
from pystorm.engine.blocks import Block, Entry, blocks_of, decode_body, encode_body
from pystorm.engine.capture import Capture, OutStream
from pystorm.engine.keyhash import digests, task_index_of, task_indexes
from pystorm.engine.values import pack
from pystorm.topology.plan import ComponentPlan, Plan, StreamPlan

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


class Colour(enum.Enum):
    RED = (255, 0, 0)
    GREY = "grey"


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


@dataclass(frozen=True, slots=True)
class Box:
    content: object
    size: int = field(init=False, default=1)


Pair = namedtuple("Pair", "left right")
register_serializer(IPv4Address, int, IPv4Address)

zones = st.none() | st.timezones() | st.just(timezone(timedelta(minutes=-90)))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=zones),
    st.dates(),
    st.times(timezones=st.none() | st.just(UTC)),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.sampled_from([*Colour, Level.LOW, Level.LOW | Level.HIGH, Level(0)]),
    st.ip_addresses(v=4),
)
hashable = st.recursive(
    scalars, lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=4
)
values = st.recursive(
    hashable,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.sets(hashable),
        st.dictionaries(hashable, inner),
        st.builds(Box, inner),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=8,
)


def frozen(value):
    plan = Plan({"c": ComponentPlan("c", True, 1, 1, 1, {})}, True)
    return Capture(plan, "c").freeze(OutStream("s", StreamPlan(("v",))), [value])


def travelled(value):
    (part,) = decode_body(Raw(encode_body(blocks_of([Entry("s", frozen(value), 0)]))))
    return part.columns[0][0]


def shape(value):
    """Equal only for values of the same types all the way down."""
    if isinstance(value, dict):
        return dict, [(shape(key), shape(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(shape, value))
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(shape(inner)) for inner in value)
    return (Box, shape(value.content)) if isinstance(value, Box) else (type(value), repr(value))


@seeded
@given(values)
def test_a_value_arrives_equal_and_of_the_same_type(value):
    arrived = travelled(value)

    assert arrived == value
    assert shape(arrived) == shape(value)


@settings(seeded, max_examples=100)
@given(st.lists(values, min_size=1, max_size=3), st.sampled_from([None, slice(2, 7), [8, 0, 3]]))
def test_a_column_arrives_equal_whether_or_not_it_is_divided(some, rows):
    column = some * 9
    capture = Capture(Plan({"c": ComponentPlan("c", True, 1, 1, 1, {})}, True), "c")
    # A huge integer beside it makes the frame's encoder take its slow way.
    beside = [2 ** (35 * len(some))] * len(column)
    block = Block("s", capture.freeze_columns([column, beside]), [0], one_root=True)

    (part,) = decode_body(Raw(encode_body([block.select(rows) if rows else block])))

    wanted = [column[at] for at in rows] if isinstance(rows, list) else column[rows or slice(None)]
    assert shape(part.columns[0]) == shape(wanted)


def added_at_once(column):
    plan = Plan({"c": ComponentPlan("c", True, 1, 1, 1, {"s": StreamPlan(("v",))})}, True)
    capture = Capture(plan, "c")
    added = capture.add_rows(capture.stream("s"), [[value] for value in column], [0] * len(column))
    return capture if added else None


@settings(seeded, max_examples=100)
@given(st.lists(values, min_size=1, max_size=4), st.sampled_from([1, 6]))
def test_rows_added_at_once_arrive_as_those_added_singly(some, times):
    column = some * times
    (part,) = decode_body(Raw(encode_body(added_at_once(column).take(True))))

    assert shape(part.columns[0]) == shape(column)


def test_rows_added_at_once_are_weighed_and_checked():
    deep = []
    for _ in range(1020):
        deep = [deep]

    assert added_at_once(["x" * 2000, "é" * 2000, None]).weight >= 6000
    assert added_at_once([{"a": "x" * 2000}] * 10).weight >= 20_000
    for bad in (object(), deep, b"x" * (17 << 20), ["x" * (17 << 20)]):
        assert added_at_once([*[[1]] * 10, bad]) is None


@seeded
@given(
    np_st.arrays(
        np_st.scalar_dtypes() | np_st.unicode_string_dtypes() | np_st.array_dtypes(),
        np_st.array_shapes(min_dims=0, min_side=0),
    )
)
def test_numpy_values_keep_dtype_and_shape(array):
    for value in (array, array.T, *array.ravel()[:1]):
        arrived = travelled(value)
        assert (type(arrived), arrived.dtype, arrived.shape) == (
            type(value),
            value.dtype,
            value.shape,
        )
        assert arrived.tobytes() == value.tobytes()


def test_arrays_arrive_writable_and_may_hold_objects():
    travelled(numpy.zeros(2))[0] = 1
    ragged = numpy.array([[1, 2], "a", None], dtype=object)

    assert travelled(ragged).tolist() == ragged.tolist()


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: (inner,)])
def test_whatever_depth_is_accepted_can_be_read(wrap):
    value, deepest = 0, 0
    with pytest.raises(EmitError, match="nested too deeply"):
        for deepest in range(2000):  # noqa: B007
            value = wrap(value)
            travelled(value)
    assert deepest >= 64


def digest(*key):
    return digests([frozen(value) for value in key])


def test_the_key_hash_never_changes():
    keys = ["", "word", "é", 0, -7, 2**70, 0.5, None, b"\x00", ("a", 1), date(2020, 1, 2)]

    assert [digest(key).hex() for key in keys] == [
        "2d06800538d394c2",
        "e3ce369cf66c5c55",
        "f7940a006cf10cb3",
        "30f40079877d05f7",
        "eb83834d7bd430f8",
        "852fd7a3cadf3a20",
        "16bcec1336e38083",
        "2d06800538d394c2",
        "c44bdff4074eecdb",
        "50f6278f1145859e",
        "856bbac65d274754",
    ]
    assert [task_index_of(["word"], tasks) for tasks in (2, 3, 16, 17, 1000)] == [1, 2, 12, 13, 808]


@pytest.mark.parametrize(
    "keys",
    [
        [1, 1.0, True, Decimal("1.00"), Level.LOW, numpy.int8(1), numpy.float32(1), 1 + 0j],
        [0, -0.0, False, Decimal("-0")],
        [0.5, Decimal("0.5"), numpy.float16(0.5)],
        [float("nan"), -float("nan")],
        ["a", numpy.str_("a")],
        [(1, "a"), Pair(1.0, "a")],
        [{1, "a", None}, frozenset([None, "a", 1.0])],
        [{"a": 1, "b": 2}, {"b": 2.0, "a": True}],
        [
            datetime(2020, 1, 1, 12, tzinfo=UTC),
            datetime(2020, 1, 1, 13, tzinfo=timezone(timedelta(hours=1))),
        ],
    ],
)
def test_equal_keys_share_a_hash(keys):
    assert len(set(map(digest, keys))) == 1


@seeded
@given(
    st.lists(values, min_size=1)
    | st.lists(st.text(), min_size=1)
    | st.lists(st.integers(), min_size=1)
)
def test_a_keys_hash_depends_on_neither_its_neighbours_nor_its_form(keys):
    column = [frozen(key)[0] for key in keys]

    assert digests([column]) == b"".join(digests([[Raw(pack(key))]]) for key in keys)
    assert digests([column, column]) == b"".join(digest((key, key)) for key in keys)


def test_an_integer_with_a_serializer_hashes_alike_in_state_and_in_a_tuple():
    class UserId(int):
        pass

    register_serializer(UserId, str, UserId)

    assert digests([[UserId(7)]]) == digest(UserId(7))


@pytest.mark.parametrize("tasks", [2, 3, 7, 16, 17, 300])
@pytest.mark.parametrize("make", [int, "user-{}".format])
def test_keys_spread_evenly(tasks, make):
    shares = Counter(task_indexes(digests([list(map(make, range(tasks * 1000)))]), tasks))

    assert sorted(shares) == list(range(tasks))
    assert 850 < min(shares.values()) <= max(shares.values()) < 1150


@dataclass
class Square:
    side: int

    def __post_init__(self):
        self.area = self.side**2

    @cached_property
    def lock(self):
        return threading.Lock()


def test_a_dataclass_keeps_what_post_init_set_and_leaves_its_caches():
    square = Square(3)
    assert square.lock

    assert vars(travelled(square)) == {"side": 3, "area": 9}
