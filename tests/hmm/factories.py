"""Hidden Markov data, and a plain forward-backward loop."""

import numpy as np

import distmarkov as dm

TRANSITIONS = np.array([[0.98, 0.02, 0.0], [0.01, 0.97, 0.02], [0.0, 0.03, 0.97]])
EMISSIONS = np.array([[6, 3, 0.5, 0.3, 0.1, 0.1], [0.3, 1, 4, 4, 0.5, 0.2], [0.1, 0.1, 0.3, 0.5, 4, 5]]) / 10


def emit_labels(hidden, emissions, rng):
    return (rng.random((*hidden.shape, 1)) > emissions.cumsum(axis=1)[hidden][..., :-1]).sum(axis=-1)


def sample_labels(n_frames, n_runs, seed=0):
    rng = np.random.default_rng(seed)
    return list(emit_labels(dm.systems.sample_chains(TRANSITIONS, n_frames, n_runs, rng), EMISSIONS, rng))


def build_switch(timescale, population):
    eigenvalue = np.exp(-1 / timescale)
    return eigenvalue * np.eye(2) + (1 - eigenvalue) * np.array([1 - population, population])


def observe_gaussians(hidden, separation, rng):
    """Bin Gaussians of unit variance, `separation` apart, into an ensemble of labels."""
    return dm.from_arrays(list(np.round(2 * (hidden * separation + rng.normal(size=hidden.shape)) + 20).astype(int)))


def sample_switch(timescale, population, shape, separation, seed=0, start=None):
    rng = np.random.default_rng(seed)
    hidden = dm.systems.sample_chains(build_switch(timescale, population), shape[1], shape[0], rng, start)
    return observe_gaussians(hidden, separation, rng)


def run_reference(runs, lag, transitions, emissions, initial):
    """Return the log-likelihood, the expected transitions and each run's posteriors, which are 0 in its padding."""
    log_likelihood, counts, posteriors = 0.0, np.zeros_like(transitions), []
    for run in runs:
        posteriors.append(np.zeros((len(run), len(initial))))
        assigned = np.flatnonzero(run >= 0)
        rows = np.arange(assigned[0], assigned[-1] + 1) if len(assigned) else assigned
        for sequence in (rows[offset::lag] for offset in range(min(lag, len(rows)))):
            likelihoods = np.where(run[sequence, None] < 0, 1, emissions.T[run[sequence]])
            forward, backward = np.empty_like(likelihoods), np.ones_like(likelihoods)
            for step, likelihood in enumerate(likelihoods):
                joint = (forward[step - 1] @ transitions if step else initial) * likelihood
                forward[step], log_likelihood = joint / joint.sum(), log_likelihood + np.log(joint.sum())
            for step in reversed(range(len(sequence) - 1)):
                pairs = transitions * likelihoods[step + 1] * backward[step + 1]
                backward[step] = pairs.sum(axis=1) / (forward[step] @ pairs).sum()
                counts += forward[step, :, None] * pairs / (forward[step] @ pairs).sum()
            posteriors[-1][sequence] = forward * backward
    return log_likelihood, counts, posteriors
