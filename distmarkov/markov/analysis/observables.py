"""Propagation of observables by powers of a transition matrix."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration, Lag, format_frames, is_collection, to_frames
from distmarkov.errors import DistmarkovError, TooLargeError
from distmarkov.markov.linalg.transitions import Transitions

_MAX_STEPS = 10**7
_MAX_SQUARING_RANK = 2_000


def require_state_values(values: ArrayLike, n_states: int, name: str) -> Array:
    """Return `values`, the parameter `name`, as float64 after checking that it has an entry or a row per state."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or len(array) != n_states:
        raise DistmarkovError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; expected a number, or a row of "
            f"numbers, for each of the {n_states:,} states, in the order of .states."
        )
    return array.astype(np.float64)


def convert_to_lag_steps(times: Lag | Iterable[Lag], lag: int, dt: Duration | None) -> list[int]:
    """Convert each of `times`, in frames or with a unit, to a multiple of `lag`."""
    time_list = cast(Iterable[Lag], times if is_collection(times) else [times])
    frame_counts = [to_frames(time, dt, name="time", minimum=0) for time in time_list]
    for n_frames in frame_counts:
        if remainder := n_frames % lag:
            raise DistmarkovError(
                f"times has {format_frames(n_frames, dt)}, which is not a multiple of the lag of "
                f"{format_frames(lag, dt)}. Use {n_frames - remainder} or {n_frames - remainder + lag} frames."
            )
    return [n_frames // lag for n_frames in frame_counts]


def propagate_observable(
    transitions: Transitions, reduce_values: Callable[[Array], Array], observable: Array, steps: list[int]
) -> Array:
    """Return ``reduce_values(P^s @ observable)`` for each s in `steps`, stacked along the first axis."""
    rank, max_step = transitions.rank, max(steps, default=0)
    powers = []
    if 0 < rank <= _MAX_SQUARING_RANK and max_step > 20 * rank:
        # P^s = left (right left)^(s - 1) right, and powers of the small matrix come from repeated squaring.
        left, right = transitions.factors
        powers.append((right @ left).toarray())
        while 2 ** len(powers) < max_step:
            powers.append(powers[-1] @ powers[-1])
            powers[-1] /= powers[-1].sum(axis=1, keepdims=True)
    elif max_step > _MAX_STEPS:
        raise TooLargeError(f"times spans {max_step:,} lags; the limit for a model of rank {rank:,} is {_MAX_STEPS:,}.")
    results, previous_step = {}, 0
    for step in sorted(set(steps)):
        if not powers:
            for _ in range(step - previous_step):
                observable = transitions.apply(observable)
        elif step:
            latent = right @ observable
            for bit, power in enumerate(powers):
                if (step - previous_step - 1) >> bit & 1:
                    latent = power @ latent
            observable = left @ latent
        results[step], previous_step = reduce_values(observable), step
    return np.array([results[step] for step in steps])
