"""A sweep as a map-reduce over row shards of the counts, which persist on the workers."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import persist_tasks, reduce_tasks
from distmarkov.latent.factors import Step, Update, merge_updates

_BYTES_PER_NONZERO = 12
_ARRAYS_PER_TASK = 4  # the emissions, the emission counts of two shards, and their sum


def require_worker_memory(n_states: int, n_latent: int) -> None:
    """Raise `TooLargeError` if the (n_states, n_latent) arrays of one task exceed the memory of a worker."""
    description = f"A latent model of {n_states:,} states and {n_latent:,} latent states"
    required_bytes = _ARRAYS_PER_TASK * 8 * n_states * n_latent
    get_capacity().require_memory(required_bytes, description, "Use fewer states, or lower n_latent or max_latent.")


def count_shards(matrix: sparse.csr_array) -> int:
    """Return the default number of shards: one per worker, or more if memory requires it.

    Each shard returns an array over all states, so unless memory requires it, none has fewer non-zeros than states.
    """
    capacity = get_capacity()
    min_shards = -(-4 * _BYTES_PER_NONZERO * matrix.nnz // capacity.task_bytes)
    return int(max(min_shards, min(capacity.n_slots, matrix.nnz // matrix.shape[0])))


@dataclass(frozen=True, eq=False)
class Shards:
    """Implement `Sweep` on ranges of rows with about equal numbers of non-zeros.

    The driver supplies the inputs of each step and the scheduler can restore a shard, so the loss of a worker costs
    only the current step.
    """

    handles: list[Any]
    row_offsets: list[int]

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array, n_shards: int) -> Self:
        """Split `matrix` by rows and persist the shards on the workers."""
        first_rows = np.searchsorted(matrix.indptr, np.arange(n_shards) * matrix.nnz // n_shards)
        row_offsets = np.union1d(first_rows, matrix.shape[0]).tolist()
        tasks = [partial(sparse.csr_array, matrix[start:stop]) for start, stop in pairwise(row_offsets)]
        return cls(persist_tasks(tasks, "count shards"), row_offsets)

    def __call__(self, step: Step, assignment: Array, emissions: object) -> Update:
        # Each task embeds the emissions, so its shard is its only dependency and determines the worker that runs it.
        tasks = [
            partial(step, handle, assignment[start:stop], emissions)
            for handle, (start, stop) in zip(self.handles, pairwise(self.row_offsets), strict=True)
        ]
        return reduce_tasks(tasks, merge_updates, "a latent iteration")
