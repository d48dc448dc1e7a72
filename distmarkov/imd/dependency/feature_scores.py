"""VAMP scores of sites and of pairs of sites, from covariances (Hempel et al. 2021, Eq. 8).

S is the sum of the singular values of C00^(-1/2) C0t Ctt^(-1/2), or of their squares. In the basis of each site's
singular functions, the covariances of a pair are

    C00 = [[1, X], [X^T, 1]]    C0t = [[Sa, P], [Q, Sb]]    Ctt = [[1, Y], [Y^T, 1]]

with Sa and Sb diagonal. Orthonormalising the second site against the first then whitens the pair.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import as_slice
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.kernels import whiten_residuals
from distmarkov.projection import linear

type BandBases = tuple[SiteBases, Array]  # the bases of a band's sites, and their variance thresholds

SCORE_EXPONENTS = {"vamp1": 1, "vamp2": 2}

_BATCH_ELEMENTS = 2**13  # per block: larger temporaries exceed the CPU cache, and Dask workers mmap each allocation


def compute_feature_bases(c00: Array, c0t: Array, ctt: Array, mean: Array, rank: int | None) -> SiteBases:
    """Compute the first `rank` singular functions of one site from its covariances."""
    scales = linear.compute_column_scales(c00, ctt)
    before, after = linear.compute_whitening_matrix(c00, scales), linear.compute_whitening_matrix(ctt, scales)
    left, values, right = np.linalg.svd(before.T @ c0t @ after)
    # C00 and Ctt can differ in rank, and a function without a singular value still contributes to a pair's score.
    weights = np.zeros((2, len(mean), len(mean)))
    weights[0, :, : len(left)], weights[1, :, : len(right)] = before @ left, after @ right.T
    weights *= linear.compute_canonical_signs(weights[0], scales)
    padded_values = np.zeros(len(mean))
    padded_values[: len(values)] = values
    return SiteBases.from_site(padded_values[:rank], weights[0, :, :rank], weights[1, :, :rank], mean)


def compute_variance_thresholds(bases: SiteBases, scales: Array) -> Array:
    """Compute, for each site, the variance below which a residual of its functions may be rounding error."""
    amplification = np.maximum(bases.before**2, bases.after**2).max(axis=1) * scales**2
    return np.asarray(np.maximum(linear.RANK_TOLERANCE, 1e-14 * np.add.reduceat(amplification, bases.offsets[:-1])))


@dataclass(frozen=True, eq=False)
class _SiteStack:
    """Hold n sites of equal width: (n,) indices, (n, width) term indices, (n, r) values and (n, width, r) weights."""

    sites: Array
    terms: Array
    values: Array
    before: Array
    after: Array

    def __getitem__(self, key: slice) -> _SiteStack:
        return _SiteStack(*(array[key] for array in vars(self).values()))


def _stack_by_width(bases: SiteBases) -> Iterator[_SiteStack]:
    for width in np.unique(bases.widths).tolist():
        sites = np.flatnonzero(bases.widths == width)
        terms = bases.get_term_indices(sites).reshape(-1, width)
        weights = bases.before[terms, :width], bases.after[terms, :width]
        yield _SiteStack(sites, terms, bases.values[sites, :width], *weights)


def _project_blocks(moments: Array, a: _SiteStack, b: _SiteStack, left: Array, right: Array) -> Array:
    """Return left^T C right for the block C of `moments` of every pair, with shape (n_b, n_a, r_a, r_b)."""
    blocks = moments[as_slice(a.terms.ravel())][:, as_slice(b.terms.ravel())].reshape(*a.terms.shape, -1)
    left_product = (left.mT @ blocks).reshape(-1, *b.terms.shape).swapaxes(0, 1)
    return np.reshape(left_product @ right, (len(right), len(left), left.shape[2], -1))


def _compute_whiteners(correlations: Array, thresholds: Array) -> Array:
    # The copy avoids NumPy's routine for symmetric products, which is slow on small matrices.
    overlaps = correlations.mT @ correlations.copy()
    return whiten_residuals(overlaps.reshape(-1, *overlaps.shape[-2:]), thresholds.ravel()).reshape(overlaps.shape)


def _score_blocks(blocks: list[Array], sa: Array, sb: Array, thresholds: Array, exponent: int) -> Array:
    """Compute S(AB) from `blocks` = [X, P, Q^T, Y], in the notation of the module docstring."""
    x, p, qt, y = blocks
    before, after = _compute_whiteners(x, thresholds), _compute_whiteners(y, thresholds)
    ab = p - sa[:, :, None] * y
    bb = x.mT @ ab
    bb += qt.mT @ y
    bb -= sb[:, None, :, None] * np.eye(sb.shape[1])
    ab, ba, bb = ab @ after, (qt - sa[:, :, None] * x) @ before, before.mT @ bb @ after
    if exponent == 2:
        return np.asarray((sa**2).sum(axis=1) + sum(np.einsum("baij,baij->ba", k, k) for k in (ab, ba, bb)))
    aa = np.broadcast_to(sa[:, :, None] * np.eye(sa.shape[1]), (*ab.shape[:-1], sa.shape[1]))
    return np.asarray(np.linalg.svd(np.block([[aa, ab], [ba.mT, -bb]]), compute_uv=False).sum(axis=-1))


def score_pairs(moments: list[Array], n_pairs: int, first: BandBases, second: BandBases | None, score: str) -> Array:
    """Compute S(AB) of each site of `first` with each of `second`, or else with each later site of `first`.

    `moments` holds the centred sums M00, M0t, Mt0 and Mtt over `n_pairs` frame pairs, each with a row for each term
    of `first` and a column for each term of `second`.
    """
    (bases_a, thresholds_a), (bases_b, thresholds_b) = first, second or first
    scores = np.zeros((len(thresholds_a), len(thresholds_b)))
    for stack_a, stack_b in product(_stack_by_width(bases_a), _stack_by_width(bases_b)):
        batch_size = max(1, _BATCH_ELEMENTS // (stack_a.terms.shape[1] * stack_b.terms.size))
        for start in range(0, len(stack_a.sites), batch_size):
            a = stack_a[start : start + batch_size]
            b = stack_b if second else stack_b[int(np.searchsorted(stack_b.sites, a.sites[0], side="right")) :]
            if len(b.sites):
                weights = product((a.before / n_pairs, a.after / n_pairs), (b.before, b.after))
                blocks = [_project_blocks(sums, a, b, *sides) for sums, sides in zip(moments, weights, strict=True)]
                thresholds = np.maximum.outer(thresholds_b[b.sites], thresholds_a[a.sites])
                batch_scores = _score_blocks(blocks, a.values, b.values, thresholds, SCORE_EXPONENTS[score])
                scores[np.ix_(a.sites, b.sites)] = batch_scores.T
    return scores
