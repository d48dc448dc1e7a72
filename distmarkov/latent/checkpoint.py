"""Checkpoints of the factors of a run, from which an interrupted fit resumes."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from distmarkov.engine.checkpoint import read_checkpoint, write_checkpoint
from distmarkov.latent.factors import Factors
from distmarkov.storage.directory import StorageDirectory

_WRITE_INTERVAL_SECONDS = 30.0
_STORED_KEYS = ("assignment", "tallies", "history", "converged")


@dataclass(frozen=True)
class Checkpoint:
    """Read and write the checkpoint file `name` of one run in `directory`."""

    directory: StorageDirectory
    name: str

    def read_factors(self) -> Factors | None:
        """Return the last written factors, or None if the file is missing or damaged."""
        if (arrays := read_checkpoint(self.directory, self.name)) is None:
            return None
        assignment, emission_counts, history, converged = (arrays[key] for key in _STORED_KEYS)
        return Factors(assignment, emission_counts, tuple(history.tolist()), bool(converged))

    def write_factors(self, factors: Factors) -> None:
        """Replace the file atomically."""
        arrays = factors.assignment, factors.emission_counts, np.array(factors.history), np.array(factors.converged)
        write_checkpoint(self.directory, self.name, dict(zip(_STORED_KEYS, arrays, strict=True)))

    def record_iterations(self, iterations: Iterator[Factors]) -> Generator[Factors]:
        """Yield `iterations`, writing the first, one every 30 seconds, and the last, even after an exception."""
        pending, next_write_time = None, 0.0
        try:
            for factors in iterations:
                pending = factors
                if time.monotonic() >= next_write_time:
                    self.write_factors(factors)
                    pending, next_write_time = None, time.monotonic() + _WRITE_INTERVAL_SECONDS
                yield factors
        finally:
            if pending is not None:
                self.write_factors(pending)
