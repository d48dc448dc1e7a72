"""Randomly parameterised data sets with exact kinetics, on which studies are calibrated.

Each family observes a hidden Markov chain in a way that biases a plain Markov state model. Times are in frames.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import linalg, signal

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales
from distmarkov.errors import require_choice, require_count
from distmarkov.markov.sampling import sample_chains
from distmarkov.systems.spins import compute_three_body_matrix, sample_glauber_ring

type Generator = np.random.Generator

_GRID = np.linspace(-1.8, 1.8, 180)
_FRAME_TIME = 0.02


@dataclass(frozen=True, eq=False)
class Scenario:
    """Hold observed trajectories together with the exact kinetics of the system that generated them.

    Attributes
    ----------
    trajectories : ndarray of shape (n_runs, n_frames) or (n_runs, n_frames, n_columns)
        Features (floats) or states (integers).
    timescales : ndarray of shape (n_processes,)
        The exact relaxation times in frames, slowest first.
    hidden_states : ndarray of shape (n_runs, n_frames)
        The state of the generating chain.
    transition_matrix : ndarray of shape (n_hidden, n_hidden) or None
        The generating chain, for one frame. None if it has too many states to list.
    cores : ndarray of shape (n_hidden,)
        The index of the basin whose core each hidden state is in, or -1 on a barrier.
    """

    trajectories: Array
    timescales: Array
    hidden_states: Array
    transition_matrix: Array | None
    cores: Array


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_shape(rng: Generator) -> tuple[int, int]:
    """Draw the number of runs and their length, for 50,000 to 200,000 frames in all."""
    n_runs = int(rng.choice([1, 4, 10, 10, 10, 30]))
    return n_runs, int(_draw_log_uniform(rng, 50_000, 200_000)) // n_runs


def _sample_scenario(
    rng: Generator,
    matrix: Array,
    cores: Array | None = None,
    shape: tuple[int, int] | None = None,
    start: Array | int | None = None,
) -> Scenario:
    """Sample a chain, and observe its states as they are."""
    n_runs, n_frames = shape or _draw_shape(rng)
    states = sample_chains(matrix, n_frames, n_runs, rng, start)
    moduli = np.sort(np.abs(np.linalg.eigvals(matrix)))[::-1][1:9]
    cores = np.arange(len(matrix)) if cores is None else cores
    return Scenario(states, convert_to_timescales(moduli, 1), states, matrix, cores)


def _build_switch(timescale: float, population: float) -> Array:
    """Return the two-state chain with a given relaxation time and stationary probability of state 1."""
    stationary = np.array([1 - population, population])
    persistence = np.exp(-1 / timescale)
    return np.asarray(persistence * np.eye(2) + (1 - persistence) * stationary)


def _build_diffusion(energies: Array) -> Array:
    """Return overdamped diffusion on `_GRID`, with D = kT = 1, in the square-root approximation."""
    half_steps = np.diff(energies) / 2
    rates = (np.diag(np.exp(-half_steps), 1) + np.diag(np.exp(half_steps), -1)) / (_GRID[1] - _GRID[0]) ** 2
    matrix = np.maximum(linalg.expm(_FRAME_TIME * (rates - np.diag(rates.sum(axis=1)))), 0)
    return np.asarray(matrix / matrix.sum(axis=1, keepdims=True))


def _draw_double_well(rng: Generator) -> tuple[Array, Array]:
    energies = rng.uniform(3, 4.3) * (_GRID**2 - 1) ** 2 + rng.uniform(0, 0.7) * _GRID
    return _build_diffusion(energies), np.select([_GRID < -0.8, _GRID > 0.8], [0, 1], -1)


def _draw_jump_chain(rng: Generator, n_states: int, spread: float) -> Array:
    """Draw a reversible chain on a random tree, with edge timescales up to `spread` times shorter than the slowest."""
    stationary = rng.dirichlet(np.full(n_states, 4.0))
    flux = np.zeros((n_states, n_states))
    for state in range(1, n_states):
        parent = rng.integers(state)
        reduced = stationary[state] * stationary[parent] / (stationary[state] + stationary[parent])
        flux[state, parent] = flux[parent, state] = reduced * spread ** ((state - 1) / max(1, n_states - 2))
    rates = (flux - np.diag(flux.sum(axis=1))) / stationary[:, None]
    slowest_rate = -np.sort(np.linalg.eigvals(rates).real)[-2]
    matrix = np.maximum(linalg.expm(rates / slowest_rate / _draw_log_uniform(rng, 150, 600)), 0)
    return np.asarray(matrix / matrix.sum(axis=1, keepdims=True))


def _observe(rng: Generator, scenario: Scenario, means: Array, noise: Array | float, n_nuisance: int = 0) -> Scenario:
    """Observe `means[state]` with white noise, beside AR(1) nuisance columns, in a random basis half of the time."""
    features = means[scenario.hidden_states]
    features = features + noise * rng.standard_normal(features.shape)
    if n_nuisance:
        memory = np.exp(-1 / rng.uniform(1, 3))
        innovations = rng.standard_normal((*features.shape[:2], n_nuisance))
        nuisance = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], innovations, axis=1)
        features = np.concatenate([features, nuisance], axis=2)
        if rng.random() < 0.5:
            features = features @ np.linalg.qr(rng.standard_normal((features.shape[2],) * 2))[0]
    return replace(scenario, trajectories=features.astype(np.float32))


def _make_double_well(rng: Generator) -> Scenario:
    return _observe(rng, _sample_scenario(rng, *_draw_double_well(rng)), _GRID[:, None], 0)


def _make_nuisance(rng: Generator) -> Scenario:
    scenario = _sample_scenario(rng, *_draw_double_well(rng))
    return _observe(rng, scenario, _GRID[:, None], 0, int(_draw_log_uniform(rng, 3, 31)))


def _make_multiple_wells(rng: Generator) -> Scenario:
    n_wells = int(rng.integers(3, 7))
    position = (_GRID + 1.8) / 3.6 * n_wells  # well i is centred on i + 0.5
    well_indices = np.minimum(position.astype(int), n_wells - 1)
    barriers = rng.uniform(3.5, 5.5, n_wells + 1)[np.rint(position).astype(int)]
    depths = np.interp(position, np.arange(n_wells) + 0.5, rng.uniform(0, 1, n_wells))
    matrix = _build_diffusion(barriers * np.cos(np.pi * position) ** 2 + depths)
    cores = np.where(np.abs(position - well_indices - 0.5) < 0.15, well_indices, -1)
    return _observe(rng, _sample_scenario(rng, matrix, cores), _GRID[:, None], 0, int(rng.integers(4)))


def _make_two_timescales(rng: Generator) -> Scenario:
    """Observe a slow switch and one that is 20 times faster, beside nuisance columns."""
    timescale = _draw_log_uniform(rng, 250, 600)
    matrix = np.kron(_build_switch(timescale, rng.uniform(0.25, 0.5)), _build_switch(timescale / 20, 0.5))
    return _observe(rng, _sample_scenario(rng, matrix), np.indices((2, 2)).reshape(2, -1).T, 0.12, 3)


def _make_overlap(rng: Generator) -> Scenario:
    matrix = _build_switch(_draw_log_uniform(rng, 80, 500), rng.uniform(0.15, 0.5))
    return _observe(rng, _sample_scenario(rng, matrix), np.array([[0], [rng.uniform(2.5, 6)]]), 1)


def _make_mixture(rng: Generator) -> Scenario:
    """Observe 3 to 6 basins, with timescales up to 100 times apart, as Gaussians 3.5 to 8 deviations apart."""
    n_states = int(rng.integers(3, 7))
    matrix = _draw_jump_chain(rng, n_states, _draw_log_uniform(rng, 2, 100))
    means = np.eye(n_states) * rng.uniform(3.5, 8) / np.sqrt(2)
    return _observe(rng, _sample_scenario(rng, matrix), means, 1, int(rng.integers(4)))


def _make_short_runs(rng: Generator) -> Scenario:
    timescale = _draw_log_uniform(rng, 100, 300)
    shape = int(rng.integers(300, 600)), int(timescale * rng.uniform(0.8, 1.5))
    scenario = _sample_scenario(rng, _build_switch(timescale, rng.uniform(0.15, 0.3)), shape=shape, start=1)
    return _observe(rng, scenario, np.array([[0], [rng.uniform(4, 7)]]), 1)


def _make_unassigned_barrier(rng: Generator) -> Scenario:
    scenario = _sample_scenario(rng, *_draw_double_well(rng))
    labels = np.where(np.abs(_GRID) < _draw_log_uniform(rng, 0.08, 0.7), -1, np.arange(len(_GRID)) // 6)
    return replace(scenario, trajectories=labels[scenario.hidden_states])


def _make_exact_labels(rng: Generator) -> Scenario:
    return _sample_scenario(rng, _draw_jump_chain(rng, int(rng.integers(2, 7)), _draw_log_uniform(rng, 2, 100)))


def _make_noisy_labels(rng: Generator) -> Scenario:
    scenario = _sample_scenario(rng, _draw_jump_chain(rng, int(rng.integers(2, 5)), _draw_log_uniform(rng, 2, 20)))
    shape = scenario.hidden_states.shape
    is_wrong = rng.random(shape) < _draw_log_uniform(rng, 0.002, 0.15)
    basins = np.where(is_wrong, rng.integers(len(scenario.cores), size=shape), scenario.hidden_states)
    return replace(scenario, trajectories=5 * basins + rng.integers(5, size=shape))


def _make_faint_process(rng: Generator) -> Scenario:
    """Observe a slow switch as a small part of the variance of its columns, beside three distinct fast switches."""
    timescales = [_draw_log_uniform(rng, 300, 500), *rng.uniform(20, 30, 3)]
    matrix = reduce(np.kron, [_build_switch(timescale, 0.5) for timescale in timescales])
    signs = 2.0 * np.indices((2,) * 4).reshape(4, -1).T - 1
    n_columns, fraction = (8, rng.uniform(0.08, 0.2)) if rng.random() < 0.5 else (1, rng.uniform(0.3, 0.6))
    means = np.hstack([np.sqrt(fraction) * signs[:, [0] * n_columns], signs[:, 1:]])
    return _observe(
        rng, _sample_scenario(rng, matrix), means, np.array([np.sqrt(1 - fraction)] * n_columns + [0.2] * 3)
    )


def _make_independent_switches(rng: Generator) -> Scenario:
    n_switches = int(rng.integers(2, 8))
    switches = [_build_switch(_draw_log_uniform(rng, 30, 500), rng.uniform(0.2, 0.5)) for _ in range(n_switches)]
    means = np.indices((2,) * n_switches).reshape(n_switches, -1).T
    return _observe(rng, _sample_scenario(rng, reduce(np.kron, switches)), means, rng.uniform(0.1, 0.2))


def _make_driven_ring(rng: Generator) -> Scenario:
    identity, forward = np.eye(int(rng.integers(15, 41))), rng.uniform(0.05, 0.2)
    backward = forward * rng.uniform(0.05, 0.5)
    steps = forward * np.roll(identity, 1, axis=1) + backward * np.roll(identity, -1, axis=1)
    return _sample_scenario(rng, steps + (1 - forward - backward) * identity)


def _make_few_transitions(rng: Generator) -> Scenario:
    """Observe one run in which a slow switch flips a few times, beside a switch that is well sampled."""
    matrix = np.kron(_build_switch(_draw_log_uniform(rng, 4000, 10_000), 0.5), _build_switch(10, 0.5))
    while not np.ptp((scenario := _sample_scenario(rng, matrix, shape=(1, 40_000))).hidden_states // 2):
        pass  # no analysis can find a state that was never visited
    return _observe(rng, scenario, np.indices((2, 2)).reshape(2, -1).T, 0.15)


def _make_sticky_states(rng: Generator) -> Scenario:
    """Observe many short runs of a chain of low rank whose states each last several frames."""
    n_basins, basin_size, persistence = int(rng.integers(2, 6)), int(rng.integers(30, 100)), rng.uniform(0.5, 0.8)
    jumps = np.linalg.matrix_power(_draw_jump_chain(rng, n_basins, 4), 30)
    size = n_basins * basin_size
    matrix = persistence * np.eye(size) + (1 - persistence) * np.kron(jumps, np.full((basin_size,) * 2, 1 / basin_size))
    return _sample_scenario(rng, matrix, np.arange(size) // basin_size, (3000, 41), rng.integers(size, size=3000))


def _make_absorbing_set(rng: Generator) -> Scenario:
    """Observe runs that all fall into a basin which they are too short to leave."""
    matrix = np.zeros((3, 3))
    matrix[:2, :2] = _build_switch(_draw_log_uniform(rng, 10, 40), 0.5)
    matrix[1] = (1 - (leak := 1 / _draw_log_uniform(rng, 300, 1000))) * matrix[1] + [0, 0, leak]
    matrix[2] = [0, 1e-7, 1 - 1e-7]
    return _sample_scenario(rng, matrix, shape=(20, 5000), start=0)


def _make_spin_ring(rng: Generator) -> Scenario:
    n_spins, coupling = int(rng.integers(12, 25)), rng.uniform(0.2, 0.6)
    spins = sample_glauber_ring(n_spins, coupling, 10_000, 10, rng)
    timescales = convert_to_timescales(np.array([1 - (1 - np.tanh(2 * coupling)) / n_spins]), 1)
    up_counts = spins.sum(axis=2)
    cores = np.select([np.arange(n_spins + 1) < n_spins / 3, np.arange(n_spins + 1) > 2 * n_spins / 3], [0, 1], -1)
    return Scenario(spins, timescales, up_counts, None, cores)


def _make_three_body(rng: Generator) -> Scenario:
    scenario = _sample_scenario(rng, compute_three_body_matrix(rng.uniform(0.5, 1), _draw_log_uniform(rng, 0.01, 0.05)))
    return replace(scenario, trajectories=np.stack(np.unravel_index(scenario.hidden_states, (2, 2, 2)), axis=2))


_FAMILIES: dict[str, Callable[[Generator], Scenario]] = {
    "double_well": _make_double_well,
    "nuisance": _make_nuisance,
    "multiple_wells": _make_multiple_wells,
    "two_timescales": _make_two_timescales,
    "overlap": _make_overlap,
    "mixture": _make_mixture,
    "short_runs": _make_short_runs,
    "unassigned_barrier": _make_unassigned_barrier,
    "exact_labels": _make_exact_labels,
    "noisy_labels": _make_noisy_labels,
    "faint_process": _make_faint_process,
    "independent_switches": _make_independent_switches,
    "driven_ring": _make_driven_ring,
    "few_transitions": _make_few_transitions,
    "sticky_states": _make_sticky_states,
    "absorbing_set": _make_absorbing_set,
    "spin_ring": _make_spin_ring,
    "three_body": _make_three_body,
}


def list_scenario_families() -> list[str]:
    """Return the names of the scenario families.

    Returns
    -------
    list of str
        The values that `make_scenario` accepts for `family`.
    """
    return list(_FAMILIES)


def make_scenario(family: str, seed: int = 0) -> Scenario:
    """Draw the parameters of one system of a family, and sample its trajectories.

    Parameters
    ----------
    family : str
        One of `list_scenario_families`.
    seed : int, default 0
        Fixes the parameters and the trajectories.

    Returns
    -------
    Scenario
        The trajectories and their exact kinetics.

    Examples
    --------
    >>> scenario = make_scenario("overlap")
    >>> scenario.transition_matrix.shape, scenario.trajectories.shape[2]
    ((2, 2), 1)
    """
    make = _FAMILIES[require_choice("family", family, _FAMILIES)]
    return make(np.random.default_rng([require_count("seed", seed, 0), *family.encode()]))
