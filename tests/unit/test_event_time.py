from datetime import UTC, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pystorm.topology.errors import InvalidTopology
from pystorm.topology.event_time import EventTime, all_epoch_secs, epoch_secs

MOMENTS = st.datetimes(timezones=st.sampled_from([None, UTC, timezone(timedelta(hours=-3))]))
KINDS = [
    st.integers(),
    st.floats(),
    st.floats().map(str),
    st.datetimes(),
    MOMENTS,
    MOMENTS.map(str),
    st.sampled_from(["20200101", "2020-01-01", "1.5e-3", "soon", "", None, True]),
]


def outcome(convert, values):
    try:
        return convert(values)
    except (ValueError, OverflowError):
        return None


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.one_of(st.lists(kind, min_size=1, max_size=4) for kind in [*KINDS, st.one_of(KINDS)]))
def test_a_column_of_times_is_read_as_each_of_them_is(values):
    assert outcome(all_epoch_secs, values) == outcome(lambda v: list(map(epoch_secs, v)), values)


@pytest.mark.parametrize(
    ("unit", "value"),
    [("s", 1.5), ("ms", 1500), ("ms", "1500"), ("us", 1_500_000), ("ns", "1970-01-01T00:00:01.5")],
)
def test_a_unit_applies_to_numbers_alone(unit, value):
    assert all_epoch_secs([value], unit) == [epoch_secs(value, unit)] == [1.5]


def test_an_unknown_unit_is_refused():
    with pytest.raises(InvalidTopology, match="unit is one of"):
        EventTime("at", unit="millis")
