"""Runs of DBMR or PLSA from several starts, either in parallel or sequentially on sharded counts."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from scipy import sparse

from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import map_batched
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.latent import dbmr, plsa, refinement, spectral
from distmarkov.latent.checkpoint import Checkpoint
from distmarkov.latent.factors import Factors, Sweep, assign_terminal_states, create_local_sweep
from distmarkov.latent.initialization import FitProblem, initialize_factors, select_best_run
from distmarkov.latent.shards import Shards, count_shards
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.hashing import hash_arrays

_LARGE_SWEEP_COST = 2**21
_MIN_TASK_COST = 2**20


@dataclass(frozen=True)
class FitOptions:
    """Hold the arguments of `fit_latent`. `n_shards` and `checkpoint` affect the execution, never the result."""

    method: str
    seed: int
    tolerance: float
    max_iterations: int
    n_shards: int | None = None
    checkpoint: StorageDirectory | None = None


def estimate_sweep_cost(matrix: sparse.csr_array) -> int:
    """Return the cost of one sweep per latent state: the number of non-zeros, plus 8 per state."""
    return int(matrix.nnz + 8 * matrix.shape[0])


def is_large(matrix: sparse.csr_array) -> bool:
    """Test whether one sweep is expensive enough to distribute over the workers."""
    return estimate_sweep_cost(matrix) > _LARGE_SWEEP_COST


@dataclass(frozen=True, eq=False)
class FitJob:
    """Describe a fit of `k` latent states from several starts.

    If `screened`, PLSA continues from the best DBMR fit only, and DBMR omits the split-and-merge refinement.
    """

    problem: FitProblem
    k: int
    n_starts: int
    screened: bool = False

    @property
    def needs_shards(self) -> bool:
        """Test whether the runs must be sequential, since parallel runs hold all their arrays in memory at once."""
        return is_large(self.problem.matrix) or self.problem.n_states * self.k > _LARGE_SWEEP_COST

    def group_starts(self, method: str) -> list[range]:
        """Return the start indices of each run."""
        starts = range(self.n_starts if self.k > 1 else 1)
        return [starts] if self.screened and method == "plsa" else [range(index, index + 1) for index in starts]


def run_batched[T](calls: Sequence[partial[T]], total_cost: int, label: str) -> list[T]:
    """Evaluate many small `calls` in a few tasks. `total_cost` is the summed cost of one sweep in each call."""
    return map_batched(calls, min(2 * get_capacity().n_slots, total_cost // _MIN_TASK_COST), label)


def run_iterations(
    matrix: sparse.csr_array, sweep: Sweep, factors: Factors, options: FitOptions, checkpoint: Checkpoint | None = None
) -> Factors:
    """Iterate until convergence, or until the history of `factors` has ``options.max_iterations`` iterations."""
    if factors.is_hard:
        iterations = dbmr.iterate_factors(matrix, sweep, factors)
    else:
        iterations = plsa.iterate_factors(matrix, sweep, factors, options.tolerance)
    with closing(iterations if checkpoint is None else checkpoint.record_iterations(iterations)) as results:
        # The first result is the input factors, and does not count as an iteration.
        return deque(islice(results, max(options.max_iterations - len(factors.history[1:]), 0) + 1), maxlen=1).pop()


def _create_checkpoint(job: FitJob, run_name: str, options: FitOptions, counts_hash: str) -> Checkpoint | None:
    settings = f"{options.method}-k{job.k}-{run_name}-seed{options.seed}-tolerance{options.tolerance!r}"
    return None if options.checkpoint is None else Checkpoint(options.checkpoint, f"{counts_hash}-{settings}.bin")


def execute_run(
    job: FitJob, starts: range, options: FitOptions, sweep: Sweep | None = None, counts_hash: str = ""
) -> Factors:
    """Fit from one start, or resume from a checkpoint. PLSA may have several `starts`, and refines the best one."""
    problem, matrix = job.problem, job.problem.matrix
    sweep, start_range = sweep or create_local_sweep(matrix), f"{starts[0]}to{starts[-1]}" if starts[1:] else starts[0]
    checkpoint = _create_checkpoint(job, f"start{start_range}", options, counts_hash)
    factors = checkpoint.read_factors() if checkpoint else None
    if factors is None:
        initial_factors = (initialize_factors(problem, sweep, job.k, index, options.seed) for index in starts)
        if options.method == "plsa":
            dbmr_runs = (run_iterations(matrix, sweep, start, options) for start in initial_factors)
            factors = plsa.smooth_factors(select_best_run(problem, dbmr_runs))
        else:
            (factors,) = initial_factors
    if not factors.converged:
        factors = run_iterations(matrix, sweep, factors, options, checkpoint)
    return assign_terminal_states(factors, np.diff(matrix.indptr) > 0)


def _finish_job(job: FitJob, runs: Iterable[Factors], options: FitOptions, counts_hash: str = "") -> Factors:
    """Select the best of `runs`, refine it by split-and-merge moves if applicable, and add the self-transitions."""
    matrix, best = job.problem.matrix, select_best_run(job.problem, runs)
    is_refinable = best.is_hard and best.converged and job.n_starts > 1 and not job.screened
    if is_refinable and refinement.count_rounds(matrix, job.k):
        sweep = create_local_sweep(matrix)
        checkpoint = _create_checkpoint(job, f"refined{job.n_starts}", options, counts_hash)
        if (factors := checkpoint.read_factors() if checkpoint else None) is None:
            labels = refinement.refine_labels(matrix, best.assignment, job.k, options.seed)
            factors = dbmr.build_factors(sweep, labels, job.k)
        if not factors.converged:
            factors = run_iterations(matrix, sweep, factors, options, checkpoint)
        factors = replace(factors, history=best.history + factors.history)
        best = select_best_run(job.problem, [best, assign_terminal_states(factors, np.diff(matrix.indptr) > 0)])
    return job.problem.complete_factors(best)


def _fit_sequentially(job: FitJob, options: FitOptions) -> Factors:
    matrix, sweep = job.problem.matrix, None
    if options.n_shards is not None or job.needs_shards:
        sweep = Shards.from_matrix(matrix, options.n_shards or count_shards(matrix))
    counts_hash = "" if options.checkpoint is None else hash_arrays([matrix.indptr, matrix.indices, matrix.data])
    with limit_blas_threads():
        runs = (execute_run(job, starts, options, sweep, counts_hash) for starts in job.group_starts(options.method))
        return _finish_job(job, runs, options, counts_hash)


def _precompute_eigenvectors(jobs: Sequence[FitJob], seed: int, total_cost: int) -> None:
    """Fill the eigenvector caches in parallel before the runs, since a worker would fill only its copy of a cache."""
    keys = ((job.problem, spectral.get_eigenvector_count(job.problem.n_states, job.k)) for job in jobs if job.k > 1)
    missing = [(problem, count) for problem, count in dict.fromkeys(keys) if count not in problem.eigenvector_cache]
    if calls := [partial(spectral.compute_eigenvectors, problem.matrix, count, seed) for problem, count in missing]:
        for (problem, count), vectors in zip(missing, run_batched(calls, total_cost, "spectral starts"), strict=True):
            problem.eigenvector_cache[count] = vectors


def fit_jobs(jobs: Sequence[FitJob], options: FitOptions) -> list[Factors]:
    """Return the best factors of each job."""
    # The driver writes the checkpoints, since the workers may have no access to its directory.
    if options.n_shards or options.checkpoint or any(job.needs_shards for job in jobs):
        return [_fit_sequentially(job, options) for job in jobs]
    total_cost = sum(estimate_sweep_cost(job.problem.matrix) * job.k * job.n_starts for job in jobs)
    _precompute_eigenvectors(jobs, options.seed, total_cost)
    calls = [partial(execute_run, job, starts, options) for job in jobs for starts in job.group_starts(options.method)]
    runs = iter(run_batched(calls, total_cost, "latent models"))
    return [_finish_job(job, islice(runs, len(job.group_starts(options.method))), options) for job in jobs]
