"""Physical times, and lags as frames or times."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_value, require_choice, require_count

type Lag = int | str

_PICOSECONDS = {"fs": 1e-3, "ps": 1.0, "ns": 1e3, "us": 1e6, "ms": 1e9, "s": 1e12}
_DURATION_PATTERN = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([^\d\s]+)\s*")


def _normalize_unit(text: str) -> str:
    # Case folding also turns the micro sign into the Greek mu.
    return require_choice("unit of time", str(text).casefold().replace("\N{GREEK SMALL LETTER MU}", "u"), _PICOSECONDS)


@dataclass(frozen=True)
class Duration:
    """Represent a positive physical time in its original unit.

    ``str`` gives the stored form, in `unit`. ``format`` and f-strings give the same time in a readable unit.

    Attributes
    ----------
    value : float
        The magnitude, in `unit`.
    unit : {"fs", "ps", "ns", "us", "ms", "s"}
        The unit.

    Examples
    --------
    >>> Duration.parse("0.5 ns").to("ps")
    500.0
    >>> f"{Duration(2.5e6, 'ps')}", str(Duration(2.5e6, "ps"))
    ('2.5 µs', '2500000 ps')
    """

    value: float
    unit: str

    @classmethod
    def parse(cls, text: str | Duration) -> Duration:
        """Parse a time such as ``"100 ps"`` or ``"5ns"``.

        Parameters
        ----------
        text : str or Duration
            A positive number followed by a unit, in any letter case. A `Duration` is returned unchanged.

        Returns
        -------
        Duration
            The time, in the unit of `text`.

        Raises
        ------
        DistmarkovError
            If `text` has no positive, finite number or no known unit.
        """
        if isinstance(text, Duration):
            return text
        match = _DURATION_PATTERN.fullmatch(text.lower()) if isinstance(text, str) else None
        if match is None or not 0 < float(match[1]) < math.inf:
            raise DistmarkovError(
                f"{format_value(text)} is not a time; expected a positive number with a unit, such as '100 ps'."
            )
        return cls(float(match[1]), _normalize_unit(match[2]))

    def to(self, unit: str) -> float:
        """Convert this time to another unit.

        Parameters
        ----------
        unit : {"fs", "ps", "ns", "us", "ms", "s"}
            The target unit.

        Returns
        -------
        float
            The magnitude in `unit`.

        Raises
        ------
        DistmarkovError
            If `unit` is unknown.
        """
        return self.value * (_PICOSECONDS[self.unit] / _PICOSECONDS[_normalize_unit(unit)])

    def equals(self, other: Duration) -> bool:
        """Compare with another time, regardless of units.

        Parameters
        ----------
        other : Duration
            The time to compare with.

        Returns
        -------
        bool
            Whether the times agree to a relative tolerance of 1e-9.
        """
        return math.isclose(self.to("ps"), other.to("ps"))

    def __mul__(self, factor: float) -> Duration:
        return Duration(self.value * factor, self.unit)

    def __str__(self) -> str:
        return f"{self.value:.12g} {self.unit}"  # stored hashes depend on this text

    def __format__(self, format_spec: str) -> str:
        unit = self.unit if 0.01 <= self.value < 1000 else choose_time_unit(1, self)
        return format(str(Duration(self.to(unit), unit)).replace("us", "\N{MICRO SIGN}s"), format_spec)


def get_time_unit(dt: Duration | None) -> str:
    """Return the default unit of reported times: that of `dt`, or "frames" if `dt` is None."""
    return dt.unit if dt else "frames"


def get_frame_duration(dt: Duration | None, unit: str | None = None) -> float:
    """Return the time between frames in `unit`, which defaults to ``get_time_unit(dt)``."""
    unit = unit or get_time_unit(dt)
    if unit == "frames":
        return 1.0
    if dt is None:
        raise DistmarkovError(
            f"Times in {_normalize_unit(unit)} need the time between frames, which this data lacks. "
            "Pass dt (such as '100 ps') with the data, or work in frames."
        )
    return dt.to(unit)


def to_frames(time: Lag | Duration, dt: Duration | None, *, name: str = "lag", minimum: int = 1) -> int:
    """Convert a lag or another time to an integer number of frames. Errors refer to the parameter as `name`.

    >>> to_frames("0.5 ns", Duration(100, "ps")), to_frames(3, None)
    (5, 3)
    """
    if isinstance(time, float):
        raise DistmarkovError(
            f"{name} is {time!r}; expected an int (frames) or a time with a unit, such as '{time:g} ns'."
        )
    if not isinstance(time, str | Duration):
        return require_count(name, time, minimum)
    duration = Duration.parse(time)
    frame_duration = Duration(get_frame_duration(dt, duration.unit), duration.unit)
    frames = duration.value / frame_duration.value if frame_duration.value else math.inf
    if frames >= 2**63:
        raise DistmarkovError(f"{name}={duration} is more than 2**63 frames of dt={dt}. Check the units.")
    # Time stamps in files are float32, so dt is known to a relative precision of about 1e-6.
    if not math.isclose(frames, round(frames), rel_tol=2e-6):
        nearest = " or ".join(format(frame_duration * n) for n in (math.floor(frames), math.ceil(frames)) if n)
        raise DistmarkovError(f"The {name} {duration} is no multiple of the {dt} between frames; use {nearest}.")
    return round(frames)


def convert_to_timescales(eigenvalues: Array, lag_time: float) -> Array:
    """Return the relaxation time ``-lag_time / ln|eigenvalue|`` of each eigenvalue.

    A negative or complex eigenvalue gives the decay time of its oscillation. A modulus of 1, to within
    rounding, gives infinity, and 0 gives 0, so a time is never negative or NaN.

    >>> convert_to_timescales(np.array([1.0, -np.exp(-0.5), 0.0]), 10).tolist()
    [inf, 20.0, 0.0]
    """
    modulus = np.abs(eigenvalues)
    with np.errstate(divide="ignore"):
        return np.where(modulus < 1 - 1e-14, lag_time / np.abs(np.log(modulus)), np.inf)


def is_collection(value: object) -> bool:
    """Return whether an argument, such as a lag, is a collection of values instead of a scalar or a string."""
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def format_frames(frames: int, dt: Duration | None) -> str:
    """Format a number of frames, followed by its physical duration if `dt` is known.

    >>> format_frames(5, Duration(100, "ps"))
    '5 frames (500 ps)'
    """
    text = f"{frames:,} frame{'' if frames == 1 else 's'}"
    return f"{text} ({format_time(frames * dt.value, dt.unit)})" if dt else text


def choose_time_unit(frames: float, dt: Duration | None) -> str:
    """Return the largest unit in which the duration of `frames` is at least 1."""
    if dt is None or not 0 < frames < math.inf:
        return get_time_unit(dt)
    picoseconds = frames * dt.to("ps")
    return next((unit for unit, size in reversed(_PICOSECONDS.items()) if size <= picoseconds), "fs")


def format_time(value: float, unit: str) -> str:
    """Format a time to three significant figures, in the largest unit in which it is at least 1.

    >>> format_time(4650.2, "ps")
    '4.65 ns'
    """
    if unit != "frames":
        unit_duration = Duration(1.0, unit)
        unit = choose_time_unit(value, unit_duration)
        value *= unit_duration.to(unit)
    unit = unit.replace("us", "\N{MICRO SIGN}s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
