import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.detectors.series.forecast import Season, compute_slots
from ptreedb.detectors.series.quantiles import compute_median, select_rank

VALUES = st.lists(st.integers(-3, 3) | st.integers(-(10**6), 10**6), min_size=1).map(
    lambda x: np.array(x, float)
)


@given(VALUES, st.data())
def test_select_rank_matches_numpy(values, data):
    rank = data.draw(st.integers(0, len(values) - 1))
    assert select_rank(values.copy(), rank) == np.sort(values)[rank]


@given(VALUES)
def test_median_matches_numpy(values):
    assert compute_median(values, np.empty(len(values))) == np.median(values)


@given(st.datetimes())
def test_slots_match_the_calendar(instant):
    slots = compute_slots(np.array([instant], "datetime64[s]").astype(float))[:, 0]
    assert slots[Season.MONTH] == instant.month - 1
    assert slots[Season.HOUR_AND_WEEKDAY] == 24 * instant.weekday() + instant.hour
    assert (
        slots[Season.MINUTE_AND_WEEKEND]
        == 288 * (instant.weekday() >= 5) + 12 * instant.hour + instant.minute // 5
    )
