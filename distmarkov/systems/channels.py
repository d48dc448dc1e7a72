"""The test systems of Hempel et al., PNAS 118, e2105230118 (2021)."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError, TooLargeError, require_count
from distmarkov.systems.chains import SiteChain, compute_kronecker_power

GATE_STEP = Duration(0.1, "ms")
MAX_CONDUCTANCE = 24.0  # mS/cm^2, with every channel open

_MAX_CHAINS = 8


def _require_in_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if isinstance(value, str) or not minimum <= value <= maximum:
        raise DistmarkovError(f"{name}={value!r} must be a number from {minimum:g} to {maximum:g}.")


def three_state_chains(n_chains: int = 1) -> SiteChain:
    """Create independent three-state chains that leave each state with probability 0.1.

    Parameters
    ----------
    n_chains : int, default 1
        The number of chains.

    Returns
    -------
    SiteChain
        The joint chain of ``3**n_chains`` states, with the sites 0, 1, ...

    Raises
    ------
    TooLargeError
        If `n_chains` exceeds 8.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021), Fig. 1.
    """
    if require_count("n_chains", n_chains) > _MAX_CHAINS:
        raise TooLargeError(
            f"n_chains={n_chains} exceeds the limit {_MAX_CHAINS}. Use sample_chains on three_state_chains(1).matrix."
        )
    chain_matrix = 0.05 + 0.85 * np.eye(3)
    return SiteChain(compute_kronecker_power(chain_matrix, n_chains), (3,) * n_chains, tuple(range(n_chains)))


def weak_coupling(coupling: float = 0.01) -> SiteChain:
    """Create two coupled two-state switches that each flip with probability 0.1.

    Parameters
    ----------
    coupling : float, default 0.01
        The coupling strength, from 0 (independent) to 0.09. A larger value would give a negative probability.

    Returns
    -------
    SiteChain
        The joint chain of the sites "A" and "B".

    Raises
    ------
    DistmarkovError
        If `coupling` is out of range.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021).
    """
    _require_in_range("coupling", coupling, 0, 0.09)
    independent = compute_kronecker_power([[0.9, 0.1], [0.1, 0.9]], 2)
    matrix = independent + coupling * np.kron([[-1, 1], [1, -1]], np.ones((2, 2)))
    return SiteChain(np.maximum(matrix, 0), (2, 2), ("A", "B"))


def compute_gate_rates(voltage: float = 63.0) -> tuple[float, float]:
    """Compute the Hodgkin-Huxley opening and closing rates of a potassium gate.

    Parameters
    ----------
    voltage : float, default 63.0
        The depolarisation in mV, from -200 to 200.

    Returns
    -------
    opening_rate : float
        The rate at which a closed gate opens, in 1/ms.
    closing_rate : float
        The rate at which an open gate closes, in 1/ms.

    Raises
    ------
    DistmarkovError
        If `voltage` is out of range.

    Examples
    --------
    >>> [round(rate, 6) for rate in compute_gate_rates(63)], compute_gate_rates(10)[0]
    ([0.532659, 0.056873], 0.1)
    """
    _require_in_range("voltage", voltage, -200, 200)
    x = (10 - voltage) / 10
    return (0.1 * x / float(np.expm1(x)) if x else 0.1), 0.125 * float(np.exp(-voltage / 80))


def gate_matrix(voltage: float = 63.0) -> Array:
    """Compute the transition matrix of one potassium gate over 0.1 ms.

    Parameters
    ----------
    voltage : float, default 63.0
        The depolarisation in mV, from -200 to 200.

    Returns
    -------
    ndarray of shape (2, 2)
        The transition matrix. State 0 is closed and state 1 is open.

    Raises
    ------
    DistmarkovError
        If `voltage` is out of range.
    """
    opening, closing = compute_gate_rates(voltage)
    rates = np.array([[-opening, opening], [closing, -closing]])
    return np.asarray(np.eye(2) - rates * np.expm1(-(opening + closing) * GATE_STEP.value) / (opening + closing))


def compute_hodgkin_huxley_conductance(times: ArrayLike, voltage: float = 63.0) -> Array:
    """Solve the Hodgkin-Huxley equation for the potassium conductance after a voltage step.

    Parameters
    ----------
    times : array_like
        The times in ms since all gates were closed.
    voltage : float, default 63.0
        The depolarisation in mV, from -200 to 200.

    Returns
    -------
    ndarray
        The conductance at each time, in mS/cm^2.

    Raises
    ------
    DistmarkovError
        If `voltage` is out of range.
    """
    opening, closing = compute_gate_rates(voltage)
    total_rate = opening + closing
    return np.asarray(MAX_CONDUCTANCE * (-np.expm1(-total_rate * np.asarray(times)) * opening / total_rate) ** 4)


def tetramer(voltage: float = 63.0) -> SiteChain:
    """Create a potassium channel of four independent gates, in steps of 0.1 ms.

    Parameters
    ----------
    voltage : float, default 63.0
        The depolarisation in mV, from -200 to 200.

    Returns
    -------
    SiteChain
        The joint chain of the sites "gate1" to "gate4".

    Raises
    ------
    DistmarkovError
        If `voltage` is out of range.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021), Fig. 3.
    """
    sites = tuple(f"gate{gate}" for gate in range(1, 5))
    return SiteChain(compute_kronecker_power(gate_matrix(voltage), 4), (2,) * 4, sites, GATE_STEP)


def channel_dimer(coupling: float = 1.0, *, stride: int = 20) -> SiteChain:
    """Create two weakly coupled channels, each with four gates and a switch that closes them.

    Parameters
    ----------
    coupling : float, default 1.0
        The strength with which a switch in state 1 acts on its channel's gates, from 0 to 1 (the paper's lambda).
    stride : int, default 20
        The number of 0.1 ms steps between frames. The default is the paper's.

    Returns
    -------
    SiteChain
        The joint chain of the sites "A:switch", "B:switch", "A:gate1" to "A:gate4", and "B:gate1" to "B:gate4".

    Raises
    ------
    DistmarkovError
        If `coupling` or `stride` is out of range.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021), Fig. 4.
    """
    _require_in_range("coupling", coupling, 0, 1)
    unperturbed = compute_kronecker_power(gate_matrix(), 4)
    deactivated = compute_kronecker_power([[0.9483, 0.0517], [0.95, 0.05]], 4)
    cooperative = compute_kronecker_power([[0.8, 0.2], [0.0055, 0.9945]], 4)
    flip = 0.01 * np.eye(16)
    channel = [[0.99 * unperturbed, flip], [flip, 0.99 * (coupling * deactivated + (1 - coupling) * unperturbed)]]
    switch_states = list(product((0, 1), repeat=2))
    blocks = [[np.kron(channel[a][c], channel[b][d]) for c, d in switch_states] for a, b in switch_states]
    blocks[0][0] = 0.99**2 * np.kron(cooperative, cooperative)
    matrix = np.linalg.matrix_power(np.block(blocks), require_count("stride", stride))
    sites = ("A:switch", "B:switch", *(f"{name}:gate{gate}" for name in "AB" for gate in range(1, 5)))
    return SiteChain(matrix, (2,) * 10, sites, Duration(stride / 10, GATE_STEP.unit))
