"""The accuracy of latent models of planted low-rank chains, from runs of 20 steps that start out of equilibrium."""

import warnings

import numpy as np
from deeptime.markov.msm import MarkovStateModel

import distmarkov as dm
from benchmarks.harness import ResultRow
from distmarkov.markov.sampling import sample_chains
from distmarkov.systems.low_rank import rank_five_chain


def sample_counts(chain, n_runs, seed):
    """Sample the basins and then a state in each, which avoids the dense transition matrix, and count transitions."""
    rng, cumulative_fractions = np.random.default_rng(seed), np.cumsum(chain.fractions)
    basins = sample_chains(chain.basin_transition_matrix, 21, n_runs, rng, np.full(n_runs, chain.weights.argmin()))
    trajectories = np.minimum(
        np.searchsorted(cumulative_fractions, basins + rng.random(basins.shape)), len(cumulative_fractions) - 1
    )
    return dm.count_transitions(dm.from_arrays(list(trajectories)), 1)


def fit_oracle_measure(chain, counts):
    """Return the maximum-likelihood measure with the true basins: the best that an estimator can expect to reach."""
    memberships = np.eye(5)[chain.basins[counts.states]]
    basin_counts = memberships.T @ counts.matrix
    emissions = basin_counts / basin_counts.sum(axis=1, keepdims=True)
    return MarkovStateModel(emissions @ memberships).stationary_distribution @ emissions


def benchmark_measure_error(n_states, n_runs, n_seeds):
    chain, chosen_k, ratios = rank_five_chain(n_states), [], []
    for seed in range(n_seeds):
        model = dm.fit_latent(sample_counts(chain, n_runs, seed), n_samples=0)
        measures = np.zeros((3, n_states))
        measures[:, model.states] = model.invariant_measure, fit_oracle_measure(chain, model.counts), model.histogram
        errors = np.abs(measures - chain.stationary_distribution).sum(axis=1)
        chosen_k.append(model.n_latent)
        ratios.append(errors[:2] / errors[2])
    latent_ratios, oracle_ratios = np.transpose(ratios)
    return ResultRow(
        f"L1 error of the measure over the histogram's, {n_states} states, {n_runs:,} runs",
        f"**{latent_ratios.mean():.3f}** ({oracle_ratios.mean():.3f} if told the basins); "
        f"under 0.2 on {np.sum(latent_ratios < 0.2)} and K = 5 on {chosen_k.count(5)} of {n_seeds} seeds",
        "0.2 and K = 5, on all",
        latent_ratios.max() < 0.2 and set(chosen_k) == {5},
    )


def benchmark_coverage(n_states, n_runs, n_seeds):
    chain, results = rank_five_chain(n_states), []
    exact_model = MarkovStateModel(chain.basin_transition_matrix)
    exact_mfpt = np.array([[exact_model.mfpt([source], [target]) for target in range(5)] for source in range(5)])
    for seed in range(n_seeds):
        model = dm.fit_latent(sample_counts(chain, n_runs, seed), 5, n_samples=0)
        bootstrap = model.bootstrap(
            seed=seed, sets=[model.states[chain.basins[model.states] == basin] for basin in range(5)]
        )
        pairs = (bootstrap.set_populations, chain.weights), (bootstrap.mfpt, exact_mfpt)
        coverages = [
            ((interval.lower <= expected) & (expected <= interval.upper))[expected > 0].mean()
            for interval, expected in pairs
        ]
        results.append(
            [*coverages, model.unvisited_share, np.delete(chain.stationary_distribution, model.states).sum()]
        )
    population_coverage, mfpt_coverage, estimated_unvisited, exact_unvisited = np.mean(results, axis=0)
    return ResultRow(
        f"95% intervals at K = 5, {n_states:,} states, {n_runs:,} runs, {n_seeds} seeds",
        f"cover **{population_coverage:.0%}** of the basins' populations and "
        f"**{mfpt_coverage:.0%}** of the passage times; "
        f"`unvisited_share` {estimated_unvisited:.1%} (truly {exact_unvisited:.1%})",
        "88 to 99%",
        all(0.88 <= fraction <= 0.99 for fraction in (population_coverage, mfpt_coverage)),
    )


def benchmark_sticky_chain(min_stay, max_stay, seeds):
    """Fit 2,000 runs of a rank-4 jump chain on 1,000 states. Half of them start in the rarest basin."""
    basins, weights, results = np.arange(1000) // 250, np.array([0.4, 0.3, 0.2, 0.1]), []
    adjacency = np.roll(np.eye(4), 1, axis=1)
    basin_matrix = 0.01 * (adjacency + adjacency.T) / weights[:, None]
    basin_matrix += np.diag(1 - basin_matrix.sum(axis=1))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        fractions, stays = rng.uniform(0.25, 1.75, 1000), rng.uniform(min_stay, max_stay, 1000)
        fractions /= np.bincount(basins, fractions)[basins]
        matrix = np.diag(stays) + (1 - stays[:, None]) * basin_matrix[np.ix_(basins, basins)] * fractions
        expected, starts = weights[basins] * fractions / (1 - stays), rng.integers(np.arange(2000) % 2 * 750, 1000)
        counts = dm.count_transitions(dm.from_arrays(list(sample_chains(matrix, 21, 2000, rng, starts))), 1)
        model, measures = dm.fit_latent(counts, n_samples=0), np.zeros((2, 1000))
        measures[:, model.states] = model.invariant_measure, model.full_chain_measure
        results.append([model.n_latent, *np.abs(measures - expected / expected.sum()).sum(axis=1) / 2])
    chosen_k, latent_errors, full_errors = np.transpose(results)
    return ResultRow(
        f"total variation error, sticky rank-4 chain of 1,000 states, s from {min_stay} to {max_stay}",
        f"**{latent_errors.mean():.3f}** (full chain {full_errors.mean():.3f}); below the full chain on "
        f"{np.sum(latent_errors < full_errors)} and K = 4 on {np.sum(chosen_k == 4)} of {len(seeds)} seeds",
        "below the full chain and K = 4, on all",
        bool(np.all(latent_errors < full_errors) and np.all(chosen_k == 4)),
    )


def run_benchmarks(quick):
    with warnings.catch_warnings(action="ignore", category=dm.DistmarkovWarning):
        for n_states, n_runs in [(200, 2000), (200, 5000), (500, 2000), (500, 5000)]:
            yield benchmark_measure_error(n_states, n_runs, 2 if quick else 20)
        for stay_range in [(0.8, 0.8), (0.6, 0.95)]:
            yield benchmark_sticky_chain(*stay_range, range(100, 101 if quick else 110))
        for n_states, n_runs in [(200, 2000), (2000, 1000), (10_000, 6000), (10_000, 3000), (2000, 300)]:
            yield benchmark_coverage(n_states, n_runs, 2 if quick else 40)
