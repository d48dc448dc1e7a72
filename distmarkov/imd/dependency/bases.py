"""The singular functions of each site, which are the input of the pair scores, the reduction and the partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.results.base import Result

MAX_SLOW_FUNCTIONS = 4  # per site, retained for the partition

_CHECKPOINT_KEYS = ("widths", "ranks", "values", "before", "after", "mean")  # stored; in the order of the fields


@dataclass(frozen=True, eq=False, repr=False)
class SiteBases(Result):
    """Hold the singular functions of several sites, slowest first, padded with zeros to a common count.

    A site has one *term* for each of its features, or for each of its states.

    Attributes
    ----------
    widths : ndarray of shape (n_sites,)
        The number of terms of each site.
    ranks : ndarray of shape (n_sites,)
        The number of linearly independent functions that the terms of each site span.
    values : ndarray of shape (n_sites, n_functions)
        The singular values.
    before, after : ndarray of shape (n_terms, n_functions)
        The weights of the unit-variance functions of the earlier and of the later frame of a pair.
    mean : ndarray of shape (n_terms,)
        The mean of each term in the earlier frame.
    """

    widths: Array
    ranks: Array
    values: Array
    before: Array
    after: Array
    mean: Array

    @classmethod
    def from_site(cls, values: Array, before: Array, after: Array, mean: Array) -> SiteBases:
        """Create the bases of a single site.

        Parameters
        ----------
        values : ndarray of shape (n_functions,)
            The singular values.
        before, after : ndarray of shape (n_terms, n_functions)
            The weights of the functions of the earlier and of the later frame.
        mean : ndarray of shape (n_terms,)
            The mean of each term in the earlier frame.

        Returns
        -------
        SiteBases
            The bases, with ``n_sites = 1``.
        """
        rank = np.count_nonzero(before.any(axis=0))
        return cls(np.array([len(before)]), np.array([rank]), values[None], before, after, mean)

    @classmethod
    def from_bases(cls, bases: Sequence[SiteBases], n_functions: int | None = None) -> SiteBases:
        """Concatenate the sites of several bases.

        Parameters
        ----------
        bases : sequence of SiteBases
            The bases to concatenate, in order.
        n_functions : int, optional
            The number of functions to truncate or pad each site to. Default: the maximum over `bases`.

        Returns
        -------
        SiteBases
            The bases of all sites.
        """
        n_functions = n_functions or max(1, *(item.values.shape[1] for item in bases))

        def concatenate_padded(arrays: list[Array]) -> Array:
            if arrays[0].ndim == 1:
                return np.concatenate(arrays)
            offsets = compute_offsets([len(array) for array in arrays])
            padded = np.zeros((offsets[-1], n_functions))
            for start, array in zip(offsets.tolist(), arrays, strict=False):
                padded[start : start + len(array), : array.shape[1]] = array[:, :n_functions]
            return padded

        return cls(*(concatenate_padded([getattr(item, spec.name) for item in bases]) for spec in fields(cls)))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> SiteBases:
        """Create bases from the arrays of a finalized tile.

        Parameters
        ----------
        arrays : mapping of str to ndarray
            The output of `to_arrays`. Other keys are ignored.

        Returns
        -------
        SiteBases
            The bases that `arrays` holds.
        """
        return cls(*(arrays[key] for key in _CHECKPOINT_KEYS))

    def to_arrays(self) -> dict[str, Array]:
        """Convert the bases to the arrays of a finalized tile.

        Returns
        -------
        dict of str to ndarray
            The fields, under their checkpoint keys.
        """
        return {key: getattr(self, spec.name) for key, spec in zip(_CHECKPOINT_KEYS, fields(self), strict=True)}

    @cached_property
    def offsets(self) -> Array:
        """Return the index of the first term of each site, followed by the number of terms."""
        return compute_offsets(self.widths)

    def get_term_indices(self, sites: Array) -> Array:
        """Return the indices of the terms of selected sites.

        Parameters
        ----------
        sites : ndarray of shape (n_selected,)
            Site indices.

        Returns
        -------
        ndarray of shape (n_selected_terms,)
            Row indices of `before`, `after` and `mean`, in the order of `sites`.
        """
        return expand_ranges(self.offsets[sites], self.widths[sites])

    def select_sites(self, sites: Array) -> SiteBases:
        """Return the bases of selected sites.

        Parameters
        ----------
        sites : ndarray of shape (n_selected,)
            Site indices.

        Returns
        -------
        SiteBases
            The bases, in the order of `sites`.
        """
        terms = self.get_term_indices(sites)
        site_arrays = self.widths[sites], self.ranks[sites], self.values[sites]
        return SiteBases(*site_arrays, self.before[terms], self.after[terms], self.mean[terms])

    def build_block_diagonal(self, weights: Array, mask: Array) -> sparse.csc_array:
        """Build one linear map from the terms of all sites to selected functions.

        Parameters
        ----------
        weights : ndarray of shape (n_terms, n_functions)
            Either `before` or `after`.
        mask : ndarray of bool of shape (n_sites, n_functions)
            The functions to select.

        Returns
        -------
        scipy.sparse.csc_array of shape (n_terms, n_selected)
            A column for each selected function, ordered by site.
        """
        sites, functions = np.nonzero(mask)
        terms, lengths = self.get_term_indices(sites), self.widths[sites]
        data = weights[terms, np.repeat(functions, lengths)]
        return sparse.csc_array((data, terms, compute_offsets(lengths)), shape=(len(weights), len(sites)))
