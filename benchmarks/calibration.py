"""Default studies of systems with exact kinetics, scored beside the plain deeptime route.

python -m benchmarks.calibration --seeds 100 112 prints the table of docs/calibration.md. Seeds below 100 were used to
develop the estimators, so report only on others.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

import distmarkov as dm
from distmarkov.pipeline.analyze import analyze

MAX_ERROR = 0.2
MIN_TRANSITIONS = 30


def compute_stationary(matrix):
    return np.linalg.lstsq(
        np.vstack([matrix.T - np.eye(len(matrix)), np.ones(len(matrix))]), np.eye(len(matrix) + 1)[-1]
    )[0]


def compute_passage_time(matrix, is_source, is_target):
    times = np.zeros(len(matrix))
    others = np.ix_(~is_target, ~is_target)
    times[~is_target] = np.linalg.solve((np.eye(len(matrix)) - matrix)[others], np.ones((~is_target).sum()))
    return np.average(times[is_source], weights=compute_stationary(matrix)[is_source])


def count_slow_transitions(scenario):
    """Count the passages between the two ends of the exact slowest process, in the rarer direction."""
    ends = scenario.cores
    if scenario.transition_matrix is not None:
        eigenvalues, functions = np.linalg.eig(scenario.transition_matrix)
        function = functions[:, np.argsort(-np.abs(eigenvalues))[1]].real
        scaled = (function - function[ends >= 0].min()) / np.ptp(function[ends >= 0])
        ends = np.where(ends >= 0, np.select([scaled < 0.25, scaled > 0.75], [0, 1], -1), -1)
    steps = np.concatenate([np.diff(run[run >= 0]) for run in ends[scenario.hidden_states]])
    return int(min((steps > 0).sum(), (steps < 0).sum()))


def find_majority_groups(truth, labels, groups, n_values):
    """Return, for each value of `truth`, the index of the group of `labels` that has most of its frames, or -1."""
    votes = np.array(
        [np.bincount(truth[np.isin(labels, group) & (truth >= 0)], minlength=n_values) for group in groups]
    )
    return np.where(votes.any(axis=0), votes.argmax(axis=0), -1)


def compute_exact_set_kinetics(scenario, kinetics, labels):
    """Return the exact populations of the study's sets, and the exact passage times between their true cores."""
    matrix, hidden, n_sets = scenario.transition_matrix, scenario.hidden_states.ravel(), len(kinetics.sets)
    sets = find_majority_groups(hidden, labels, kinetics.set_states, len(matrix))
    if (sets < 0).any():  # unassigned or unvisited states belong to the set that they reach first
        known = sets >= 0
        arrivals = matrix[np.ix_(~known, known)] @ np.eye(n_sets)[sets[known]]
        sets[~known] = np.linalg.solve((np.eye(len(matrix)) - matrix)[np.ix_(~known, ~known)], arrivals).argmax(axis=1)
    # A set may hold several basins. Its true core is those with a third of their frames in the study's core.
    basins, cores = scenario.cores[hidden], np.full(len(matrix), -1)
    for index, core in enumerate(kinetics.core_states):
        for basin in range(scenario.cores.max() + 1):
            if (basins == basin).any() and np.isin(labels[basins == basin], core).mean() > 1 / 3:
                cores[scenario.cores == basin] = index
    mfpt = np.full((n_sets, n_sets), np.nan)
    for source, target in product(np.unique(cores[cores >= 0]), repeat=2):
        if source != target:
            mfpt[source, target] = compute_passage_time(matrix, cores == source, cores == target)
    return np.bincount(sets, compute_stationary(matrix), n_sets), mfpt


def compare_interval(interval, exact):
    """Return (estimate / exact, whether the interval covers it) for each exact value that is known."""
    rows = zip(
        *(np.ravel(values) for values in (interval.estimate, interval.lower, interval.upper, exact)), strict=False
    )
    return [
        (float(estimate / value), bool(lower <= value <= upper)) for estimate, lower, upper, value in rows if value > 0
    ]


def load_answer_labels(study, directory):
    subsystem = study.kinetics.subsystem
    name = "states.zarr" if subsystem is None else "subsystem_states.zarr"
    states = dm.open_ensemble(directory / (name if (directory / name).exists() else "ensemble.zarr"))
    states = states if subsystem is None else study.imd.assign_states(states).select_columns([subsystem])
    return np.concatenate(list(states)).ravel()


def estimate_with_deeptime(scenario):
    """Return the slowest timescale of TICA, 100 k-means states and an MSM, at a tenth of the exact timescale."""
    from deeptime.clustering import KMeans
    from deeptime.decomposition import TICA
    from deeptime.markov.msm import MaximumLikelihoodMSM

    runs = list(scenario.trajectories)
    lag = int(np.clip(scenario.timescales[0] / 10, 1, len(runs[0]) // 4))
    if runs[0].ndim == 2:
        tica = TICA(lag, var_cutoff=0.95).fit_fetch([run.astype(np.float64) for run in runs])
        runs = [tica.transform(run.astype(np.float64)) for run in runs]
        sample = np.concatenate(runs)[:: max(1, sum(map(len, runs)) // 20_000)]
        clusters = KMeans(min(100, len(np.unique(sample, axis=0))), max_iter=30, fixed_seed=1, n_jobs=1).fit_fetch(
            sample
        )
        runs = [clusters.transform(run) for run in runs]
    return float(MaximumLikelihoodMSM(lagtime=lag).fit_fetch([run.astype(np.int32) for run in runs]).timescales(1)[0])


def score_study(family, seed, directory):
    """Run a default study of one scenario in `directory`, and compare it with the exact kinetics."""
    scenario = dm.systems.make_scenario(family, seed)
    for index, run in enumerate(scenario.trajectories):
        np.save(directory / f"run{index:04}.npy", run)
    record = {"family": family, "seed": seed, "transitions": count_slow_transitions(scenario)}
    record |= {"timescales": [], "populations": [], "mfpt": [], "model": None}
    try:
        result = analyze({"sources": [str(directory / "*.npy")]}, directory / "study", cluster={"workers": 1})
    except Exception as error:
        return record | {"warnings": ["aborted"], "error": repr(error)}
    record["warnings"] = [item["code"] for item in result.summary["diagnostics"] if item["severity"] == "warning"]
    if (kinetics := result.study.kinetics) is not None:
        record |= {"model": kinetics.model, "lag": kinetics.lag}
        record["timescales"] = compare_interval(kinetics.timescales, scenario.timescales)
        if scenario.transition_matrix is not None:
            labels = load_answer_labels(result.study, result.folder)
            populations, mfpt = compute_exact_set_kinetics(scenario, kinetics, labels)
            record["populations"] = compare_interval(kinetics.populations, populations)
            record["mfpt"] = compare_interval(kinetics.mfpt, mfpt)
    return record


def is_wrong(comparisons):
    """Return whether there is no estimate, or one is outside its interval and off by over 20%."""
    return not comparisons or any(abs(ratio - 1) > MAX_ERROR and not covers for ratio, covers in comparisons)


def run_task(family, seed, with_peer):
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        record = score_study(family, seed, Path(directory)) | {"seconds": time.monotonic() - start_time}
        if with_peer:
            scenario = dm.systems.make_scenario(family, seed)
            try:
                record["deeptime"] = estimate_with_deeptime(scenario) / scenario.timescales[0]
            except ValueError, RuntimeError, IndexError:
                record["deeptime"] = 0.0
    return record


def format_fraction(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags or [np.nan]):.1%})"


def get_slowest_ratio(record):
    return record["timescales"][0][0] if record["timescales"] else 0.0


def format_row(name, records):
    passed = [record for record in records if not record["warnings"]]
    cells = [name, len(records), len(passed), sum(is_wrong(record["timescales"][:1]) for record in passed)]
    for ratios in (list(map(get_slowest_ratio, records)), [record.get("deeptime", np.nan) for record in records]):
        cells += [f"{np.median(ratios):.2f}", int(np.sum(np.abs(np.array(ratios) - 1) <= MAX_ERROR))]
    return "| " + " | ".join(map(str, cells)) + " |"


def format_summary(records):
    passed = [record for record in records if not record["warnings"]]
    sampled = [record for record in records if record["transitions"] >= MIN_TRANSITIONS]
    comparisons = [record["timescales"] + record["populations"] + record["mfpt"] for record in passed]
    lines = [
        "| family | studies | pass | pass but wrong | median | within 20% | deeptime: median | within 20% |",
        "|---" * 8 + "|",
        *(
            format_row(family, [r for r in records if r["family"] == family])
            for family in dict.fromkeys(r["family"] for r in records)
        ),
        format_row("all", records),
        "",
        f"aborted: {format_fraction('aborted' in r['warnings'] for r in records)}",
        f"passing, wrong slowest timescale: {format_fraction(is_wrong(r['timescales'][:1]) for r in passed)}",
        f"passing, any wrong number: {format_fraction(map(is_wrong, comparisons))}",
        f"well sampled, right: {format_fraction(not is_wrong(r['timescales'][:1]) for r in sampled)}",
        f"well sampled, warned: {format_fraction(bool(r['warnings']) for r in sampled)}",
        f"well sampled, median ratio: {np.median(list(map(get_slowest_ratio, sampled))):.3f}",
        f"well sampled, median error: {np.median([abs(get_slowest_ratio(r) - 1) for r in sampled]):.1%}",
    ]
    for name in ("timescales", "populations", "mfpt"):
        for subset, subset_records in (("all", records), ("passing", passed)):
            coverage = format_fraction(covers for record in subset_records for _, covers in record[name])
            lines.append(f"coverage of {name}, {subset}: {coverage}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 112), metavar=("START", "STOP"))
    parser.add_argument("--families", nargs="+", default=dm.systems.list_scenario_families())
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--records", type=Path, help="a file that receives one line of JSON for each study")
    arguments, records = parser.parse_args(), []
    tasks = product(arguments.families, range(*arguments.seeds), [not arguments.no_peer])
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for record in pool.map(run_task, *zip(*tasks, strict=True)):
            records.append(record)
            if arguments.records:
                arguments.records.write_text("".join(json.dumps(item) + "\n" for item in records))
    print(format_summary(records))


if __name__ == "__main__":
    main()
