"""Detecting that the models retained by ``keep_states`` no longer fit a growing study's data."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from distmarkov.clustering import KMeans
from distmarkov.clustering.lloyd import accumulate_clusters
from distmarkov.diagnostics import Diagnostic, collect_diagnostics
from distmarkov.engine.passes import gather_rows, sample_rows
from distmarkov.ensemble.coverage import Coverage, select_added_pairs
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import format_items
from distmarkov.imd import fit_imd
from distmarkov.markov.validation.sampling_diagnostics import MIN_TRANSITIONS
from distmarkov.projection import Covariances, fit_vamp
from distmarkov.projection.linear import Projection

_MAX_DISTANCE_RATIO = 1.5
_MIN_SCORE_FRACTION = 0.9
_REMEDY = "Run once with keep_states = false to fit them again; the labels will change."


def detect_distant_frames(projected: Ensemble, kmeans: KMeans, training_coverage: Coverage) -> Iterator[Diagnostic]:
    """Yield a warning if the new frames are much farther from the cluster centres than the training frames."""
    added = select_added_pairs(projected, training_coverage, 0)
    new_frames = projected if added is None else added
    if not new_frames.n_frames:
        return
    sample = make_read_only(gather_rows(new_frames, sample_rows(new_frames.n_frames, 50_000, kmeans.seed)))
    new_inertia = accumulate_clusters(sample, np.array(kmeans.centers)).inertia / len(sample)
    old_inertia = kmeans.inertia / sum(training_coverage["trajectories"])
    if new_inertia > _MAX_DISTANCE_RATIO**2 * old_inertia:
        ratio = float(np.sqrt(new_inertia / old_inertia)) if old_inertia else None
        message = (
            f"The kept states do not fit the new frames, which lie {f'{ratio:.1f} times' if ratio else 'many times'} "
            "as far from their cluster centres as the training frames."
        )
        yield Diagnostic.warning("model_drift", message, _REMEDY, distance_ratio=ratio)


def detect_missed_processes(projection: Projection, cov: Covariances) -> Iterator[Diagnostic]:
    """Yield a warning if `projection` has a much lower VAMP-2 score on `cov` than a new projection would."""
    components, k = projection.components, projection.n_components
    c00, c0t, ctt = (components.T @ matrix @ components for matrix in (cov.c00, cov.c0t, cov.ctt))
    projected_cov = Covariances(c00, c0t, ctt, np.zeros(k), np.zeros(k), [""] * k, cov.n_pairs, cov.lag, cov.dt)
    fraction = float(fit_vamp(projected_cov).score(2) / np.sum(fit_vamp(cov).spectrum[:k] ** 2))
    if fraction < _MIN_SCORE_FRACTION:
        message = (
            f"The kept components do not fit the data: they hold {fraction:.0%} of the VAMP-2 score that new ones "
            "would, so a slow process is missing from the model."
        )
        yield Diagnostic.warning("model_drift", message, _REMEDY, score_fraction=fraction)


def detect_new_combinations(ens: Ensemble, states: Ensemble, seed: int) -> Iterator[Diagnostic]:
    """Yield a warning if frames of `ens` have combinations of site states that the joint `states` leave unassigned."""
    rows = sample_rows(ens.n_frames, 100_000, seed)
    if fraction := float(np.mean((gather_rows(states, rows)[:, 0] < 0) & (gather_rows(ens, rows).min(axis=1) >= 0))):
        message = (
            f"The kept states do not fit the new frames: about {100 * fraction:.2g}% of all frames have a combination "
            "of states that they lack, and are left out of the global model."
        )
        yield Diagnostic.warning("model_drift", message, _REMEDY, unassigned_fraction=fraction)


def detect_slowed_sites(ens: Ensemble, fast_sites: Sequence[Site], lag: int) -> Iterator[Diagnostic]:
    """Yield a warning if any of `fast_sites` now has a well sampled process slower than two lags."""
    if not fast_sites:
        return
    with collect_diagnostics():  # these trial models are discarded
        models = fit_imd(ens, [[site] for site in fast_sites], lag, n_samples=0)
    is_slow = models.subsystem_timescales("frames").estimate[:, 0] > 2 * lag
    if slow_sites := list(compress(fast_sites, is_slow & (models.sufficiency.crossings >= MIN_TRANSITIONS))):
        message = (
            "The kept partition does not fit the data: it sets aside as fast some sites that now have a slow process "
            f"({format_items(slow_sites)}), so the product lacks those."
        )
        yield Diagnostic.warning("model_drift", message, _REMEDY, sites=list(map(str, slow_sites)))
