"""Secondary structure of each residue along the committor."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.engine.blocks import validate_aligned
from distmarkov.engine.passes import gather_rows
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.features.dssp import SecondaryStructure
from distmarkov.sources.arrays import from_arrays
from distmarkov.sources.retrieve import select_readable_frames
from distmarkov.structures.coordinates import load_reference_system, read_coordinates
from distmarkov.structures.frame_selection import convert_rows_to_frames, draw_random_keys, select_rows
from distmarkov.structures.observables import CommittorBins, CommittorModel, CommittorProfile
from distmarkov.structures.validation import require_states


class UnreadableFramesError(DistmarkovError):
    """Every sampled frame is in a missing source file."""


def dssp_along_committor(
    ens: Ensemble,
    states: Ensemble,
    model: CommittorModel,
    committor: ArrayLike,
    *,
    n_bins: int = 10,
    n_samples: int = 100,
    seed: int = 0,
) -> CommittorProfile:
    """Compute each residue's fraction of time in a helix and in a strand, in bins of the committor.

    DSSP is slow, so it runs on a sample of each bin's frames, which are read from their source files and weighted
    as in `mean_along_committor`. Frames of missing source files are omitted. To use every frame, ingest the feature
    "secondary_structure" and pass it to `mean_along_committor`.

    Parameters
    ----------
    ens : Ensemble
        The ensemble that was ingested from MD files, and that `states` was derived from.
    states : Ensemble
        The state of each frame, in one column.
    model : MSM or LatentModel
        The model that was fitted to `states`. It provides the stationary distribution ``pi``.
    committor : array_like of shape (len(model.states),)
        The forward committor of each state, from ``model.committor(source, target)``.
    n_bins : int, default 10
        The number of equal bins of the interval [0, 1].
    n_samples : int, default 100
        The maximum number of frames per bin.
    seed : int, default 0
        The random seed of the sample.

    Returns
    -------
    CommittorProfile
        Two columns per residue: ``mean[:, 0::2]`` is the helix fraction and ``mean[:, 1::2]`` the strand fraction.

    Raises
    ------
    DistmarkovError
        If `ens` has no structures, the source files of all sampled frames are missing, or `ens`, `model` or
        `committor` does not match `states`.
    """
    validate_aligned(require_states(states), {"values": require_ensemble(ens)})
    n_samples, seed = require_count("n_samples", n_samples), require_count("seed", seed, 0)
    reference_system = load_reference_system(ens)
    dssp = SecondaryStructure().build_table(reference_system)
    bins = CommittorBins.from_model(states, model, committor, n_bins)
    states_with_sources = replace(states, origins=ens.origins, provenance=ens.provenance)
    rows = select_rows(states_with_sources, bins.groups, n_samples, partial(draw_random_keys, seed))
    frames = select_readable_frames(ens, convert_rows_to_frames(ens, np.sort(np.concatenate(rows))))
    if not len(frames):
        raise UnreadableFramesError(
            "DSSP needs structures, but the source files of all frames are missing. Restore them."
        )
    batches = read_coordinates(ens, reference_system, frames, superpose=False)
    values = np.vstack([dssp.compute(xyz, None) for xyz in batches])
    sampled_values = from_arrays([values], sites=dssp.sites, columns=dssp.columns)
    labels = gather_rows(states, ens.edges[frames[:, 0]] + frames[:, 1])
    return replace(bins.compute_profile(from_arrays([labels]), sampled_values), n_samples=n_samples, seed=seed)
