import pytest

import distmarkov as dm
from distmarkov.ensemble.time import Duration, to_frames

DT = Duration(100, "ps")


@pytest.mark.parametrize(
    ("lag", "expected"), [(7, 7), ("0.5ns", 5), (" 2 NS ", 20), ("1e3 ps", 10), ("0.1 \N{MICRO SIGN}s", 1000)]
)
def test_converts_lag_to_frames(lag, expected):
    assert to_frames(lag, DT) == expected


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("1000000 ps", "1 \N{MICRO SIGN}s"), ("1234.5 ps", "1.2345 ns"), ("0.002 ps", "2 fs"), ("0.1 ms", "0.1 ms")],
)
def test_formats_readable_unit_and_keeps_stored_text(stored, expected):
    duration = Duration.parse(stored)
    assert (f"{duration}", str(duration)) == (expected, stored)
    assert Duration.parse(expected).equals(duration)


@pytest.mark.parametrize(
    ("lag", "message"),
    [
        ("0.25 ns", "use 0.2 ns or 0.3 ns"),
        ("10 ps", "use 100 ps"),
        ("5", "with a unit"),
        ("-1 ns", "positive"),
        ("5 nsec", "Did you mean 'ns'"),
        (0.5, "such as '0.5 ns'"),
        (True, "whole number"),
    ],
    ids=["not_a_multiple", "below_dt", "no_unit", "negative", "misspelt_unit", "float", "bool"],
)
def test_rejects_invalid_lag(lag, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        to_frames(lag, DT)
