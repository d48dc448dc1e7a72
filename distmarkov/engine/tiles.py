"""Tiles: reductions over a few columns each, finalized on their workers and checkpointed so that a run can resume."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.checkpoint import read_checkpoint, write_checkpoint
from distmarkov.engine.graph import Reduction, run_reductions
from distmarkov.engine.passes import Statistic, plan_reduction, reduce_blocks
from distmarkov.ensemble.coverage import compute_coverage, select_added_pairs
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.hashing import hash_json

type NamedArrays = dict[str, Array]

MAX_CHECKPOINT_SUM_BYTES = 2**30  # the total size of the sums that one checkpoint stores

_FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"(tile|sums|rows)-[0-9a-f]{20}-[0-9a-f]{20}\.bin")


@dataclass(frozen=True, eq=False)
class Tile:
    """A statistic of the pairs of frames in `columns`, and the function that finalizes its sums.

    `statistic_key` and `finalize_key` are JSON values that identify everything that `statistic` and `finalize`
    depend on, other than the frames, the columns and the lag.
    """

    columns: Array
    statistic: Statistic[NamedArrays]
    finalize: Callable[[NamedArrays], NamedArrays]
    statistic_key: object = None
    finalize_key: object = None


def _hash_rows(block: Block) -> int:
    """Return the sum of a hash of each row's bits and index, which is independent of the block boundaries."""
    words = block.data.view(np.uint32)
    keys = np.random.default_rng(0).integers(2**64, size=words.shape[1] + 1, dtype=np.uint64) | np.uint64(1)
    hashes = words @ keys[1:] + np.arange(block.start, block.start + len(words), dtype=np.uint64) * keys[0]
    for _ in range(2):
        hashes = (hashes ^ (hashes >> np.uint64(31))) * keys[0]
    return int(hashes.sum())


@dataclass(eq=False)
class TileCheckpoint:
    """The checkpoint files in a directory, as used by one run on one ensemble at one lag.

    Attributes
    ----------
    directory : StorageDirectory
        The directory of the files.
    lag : int
        The lag in frames.
    data_hash : str
        The hash that identifies this run's frames.
    existing_files : set of str
        The checkpoint files that the directory contained when it was opened.
    added_pairs : dict of str to Ensemble
        For the `data_hash` of each earlier run whose sums can be extended, the pairs added since.
    available_bytes : int
        The remaining budget for stored sums.
    current_files : set of str
        The files that belong to this run.
    """

    directory: StorageDirectory
    lag: int
    data_hash: str
    existing_files: set[str]
    added_pairs: dict[str, Ensemble] = field(default_factory=dict)
    available_bytes: int = 0
    current_files: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, location: Location | StorageDirectory, ens: Ensemble, lag: int) -> TileCheckpoint:
        """List the checkpoint at `location`. Frames that are not in a store are read once, to hash them."""
        directory, coverage = StorageDirectory.from_location(location), compute_coverage(ens)
        file_names = set(filter(_FILE_NAME.fullmatch, directory.list_children()))
        if coverage is None:
            requirements = PassRequirements(frame_bytes=16 * ens.n_columns + 32)
            checksum = reduce_blocks(ens, Statistic("a checksum", _hash_rows, int.__add__, requirements)) % 2**64
            data_hash = hash_json(checksum, ens.frames.dtype.name, ens.n_columns, ens.lengths.tolist())
            return cls(directory, lag, data_hash, file_names)
        checkpoint = cls(directory, lag, hash_json(coverage), file_names, available_bytes=MAX_CHECKPOINT_SUM_BYTES)
        for name in sorted(file_names):
            if name.startswith("rows-") and (arrays := read_checkpoint(directory, name)) is not None:
                old_coverage = json.loads(arrays["coverage"].tobytes())
                if (added_pairs := select_added_pairs(ens, old_coverage, lag)) is not None:
                    checkpoint.added_pairs[hash_json(old_coverage)] = added_pairs
        name = checkpoint._format_file_name("rows", None, checkpoint.data_hash)
        write_checkpoint(directory, name, {"coverage": np.frombuffer(json.dumps(coverage).encode(), np.uint8)})
        checkpoint.current_files.add(name)
        return checkpoint

    def _format_file_name(self, kind: str, key: object, data_hash: str) -> str:
        return f"{kind}-{hash_json(_FORMAT_VERSION, self.lag, key)}-{data_hash}.bin"

    def assign_files(self, tile: Tile) -> _TileFiles:
        """Choose the files of `tile`, and the earlier sums, if any, that leave the fewest frames to read."""
        key = hash_json(tile.columns.tolist(), tile.statistic_key)
        result_file, sums_file = self._format_file_name("tile", [key, tile.finalize_key], self.data_hash), None
        if 0 < tile.statistic.requirements.value_bytes <= self.available_bytes:
            self.available_bytes -= tile.statistic.requirements.value_bytes
            sums_file = self._format_file_name("sums", key, self.data_hash)
        self.current_files |= {result_file, sums_file or result_file}
        for data_hash, added_pairs in sorted(self.added_pairs.items(), key=lambda item: item[1].n_frames):
            if (base_file := self._format_file_name("sums", key, data_hash)) in self.existing_files:
                return _TileFiles(self.directory, result_file, sums_file, base_file, added_pairs)
        return _TileFiles(self.directory, result_file, sums_file)

    def remove_stale_files(self) -> None:
        """Delete the checkpoint files of other frames and other parameters. Other files are never deleted."""
        if stale_files := self.existing_files.intersection(self.directory.list_children()) - self.current_files:
            self.directory.delete(*sorted(stale_files))


@dataclass(frozen=True, eq=False)
class _TileFiles:
    """The files of a tile's result and sums, and the earlier sums (`base_file`) that `added_pairs` extend."""

    directory: StorageDirectory
    result_file: str
    sums_file: str | None
    base_file: str | None = None
    added_pairs: Ensemble | None = None


def _finalize_and_save(tile: Tile, files: _TileFiles, sums: NamedArrays | None = None) -> NamedArrays | None:
    """Finalize and save `tile`. Return its result, or None if the earlier sums that it needs are corrupt."""
    if files.base_file is not None:
        if (base_sums := read_checkpoint(files.directory, files.base_file)) is None:
            return None
        sums = base_sums if sums is None else tile.statistic.merge(base_sums, sums)
    assert sums is not None
    if files.sums_file and files.sums_file != files.base_file:
        write_checkpoint(files.directory, files.sums_file, sums)
    result = tile.finalize(sums)
    write_checkpoint(files.directory, files.result_file, result)
    return result


def _plan_tile(ens: Ensemble, tile: Tile, files: _TileFiles | None, n_concurrent_passes: int) -> Reduction[Any]:
    if files is None:
        return plan_reduction(
            ens.select_columns(tile.columns), tile.statistic, tile.finalize, n_concurrent_passes=n_concurrent_passes
        )
    unread = ens if files.added_pairs is None else files.added_pairs
    finalize = partial(_finalize_and_save, tile, replace(files, added_pairs=None))
    if not unread.n_frames:
        return Reduction[Any]([finalize], tile.statistic.merge)
    return plan_reduction(
        unread.select_columns(tile.columns), tile.statistic, finalize, n_concurrent_passes=n_concurrent_passes
    )


def count_concurrent_passes(n_tiles: int) -> int:
    """Return that count for `n_tiles` tiles. Few tiles are also split by frames, to use every worker."""
    slots = get_capacity().n_slots
    return n_tiles if n_tiles % slots == 0 or n_tiles >= 8 * slots else max(1, n_tiles // 8)


def run_tiles(
    ens: Ensemble, tiles: Sequence[Tile], label: str, checkpoint: TileCheckpoint | None = None
) -> list[NamedArrays]:
    """Compute the finalized result of each tile in one graph, reusing and updating `checkpoint` if there is one."""
    tile_files = [checkpoint.assign_files(tile) if checkpoint else None for tile in tiles]
    results: dict[int, Any] = {}
    for index, files in enumerate(tile_files):
        if checkpoint and files and files.result_file in checkpoint.existing_files:
            results[index] = read_checkpoint(files.directory, files.result_file)
    # A tile whose earlier sums are corrupt has the result None, and is recomputed from all frames.
    while pending := [index for index in range(len(tiles)) if results.get(index) is None]:
        n_concurrent_passes = count_concurrent_passes(len(pending))
        reductions = [_plan_tile(ens, tiles[index], tile_files[index], n_concurrent_passes) for index in pending]
        results |= zip(pending, run_reductions(reductions, label, processes=ens.frames.cost.holds_gil), strict=True)
        tile_files = [files and replace(files, base_file=None, added_pairs=None) for files in tile_files]
    return [results[index] for index in range(len(tiles))]
