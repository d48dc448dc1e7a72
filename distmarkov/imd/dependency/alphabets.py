"""The state labels of each site, and their encoding as consecutive indices from 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic
from distmarkov.engine.tiles import NamedArrays, Tile, TileCheckpoint, run_tiles
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import TooLargeError
from distmarkov.imd.dependency.kernels import compute_label_masks

MAX_SITE_STATES = 1000

_LABEL_BITS = 32  # a label key is column << _LABEL_BITS | label


@dataclass(frozen=True, eq=False)
class Alphabet:
    """Hold the columns of one site and the sorted labels of each. A state is a combination of one label per column."""

    columns: Array
    labels: tuple[Array, ...]

    @property
    def size(self) -> int:
        """Return the number of states."""
        return math.prod(map(len, self.labels))


def encode_states(alphabets: Sequence[Alphabet], rows: Array) -> Array:
    """Return the (n_sites, n_rows) state indices, or -1, of `rows` that hold only the columns of `alphabets`."""
    codes = np.zeros((len(alphabets), len(rows)), np.int32)
    columns = iter(np.ascontiguousarray(rows.T))
    for code, alphabet in zip(codes, alphabets, strict=True):
        for labels, column in zip(alphabet.labels, columns, strict=False):
            if labels[-1] >= len(labels):
                column = np.where(column < 0, -1, np.searchsorted(labels, column))
            code[:] = np.where((code < 0) | (column < 0), -1, code * len(labels) + column)
    return codes


def _truncate_keys(keys: Array) -> NamedArrays:
    """Keep at most `MAX_SITE_STATES` + 1 sorted label keys per column, which suffices to reject the column."""
    index_in_column = np.arange(len(keys)) - np.searchsorted(keys, keys >> _LABEL_BITS << _LABEL_BITS)
    return {"keys": keys[index_in_column <= MAX_SITE_STATES]}


def _collect_block_keys(block: Block) -> NamedArrays:
    masks = compute_label_masks(block.data)
    columns, labels = np.nonzero((masks[:, None] >> np.arange(1, 63)) & 1)
    keys = [columns << _LABEL_BITS | labels]
    for column in np.flatnonzero(masks < 0).tolist():
        labels = np.unique(block.data[:, column]).astype(np.int64)
        keys.append(column << _LABEL_BITS | labels[labels >= 0])
    return _truncate_keys(np.unique(np.concatenate(keys)))


def _merge_keys(first: NamedArrays, second: NamedArrays) -> NamedArrays:
    return _truncate_keys(np.union1d(first["keys"], second["keys"]))


def find_label_keys(ens: Ensemble, checkpoint: TileCheckpoint | None) -> Array:
    """Return every (column, label) that occurs in `ens`, as sorted keys for `build_alphabets`."""
    requirements = PassRequirements(value_bytes=64 * ens.n_columns, block_bytes=2**26)
    statistic = Statistic("labels", _collect_block_keys, _merge_keys, requirements)
    return run_tiles(ens, [Tile(np.arange(ens.n_columns), statistic, dict, "labels")], "labels", checkpoint)[0]["keys"]


def build_alphabets(ens: Ensemble, keys: Array) -> list[Alphabet]:
    """Build the alphabet of each site. A column that is never assigned gets the single label 0."""
    offsets = np.searchsorted(keys, np.arange(1, ens.n_columns) << _LABEL_BITS)
    labels = [values if len(values) else np.zeros(1, np.int64) for values in np.split(keys % 2**_LABEL_BITS, offsets)]
    alphabets = [Alphabet(columns, tuple(labels[i] for i in columns)) for columns in ens.site_columns.values()]
    for site, alphabet in zip(ens.site_columns, alphabets, strict=True):
        if alphabet.size > MAX_SITE_STATES:
            raise TooLargeError(
                f"The site {site!r} has more than {MAX_SITE_STATES:,} states, counting every combination of its "
                "columns, so the joint states of a pair cannot be sampled. Lump its states, or score its features."
            )
    return alphabets
