"""A study's tables, for the report and for CSV files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Site
from distmarkov.markov import Flux, Interval, MetastableSets
from distmarkov.markov.validation.bootstrap import convert_to_free_energies
from distmarkov.report.feature_ranking import RANKING_HEADER, build_ranking_rows
from distmarkov.study.study import Study

_RESIDUE_PATTERN = re.compile(r"(.*:)?[A-Za-z]+(-?\d+)")
_FEATURES_PER_COMPONENT = 4


@dataclass(frozen=True)
class ReportTable:
    """Hold rows of text and numbers. `name` is the stem of the CSV file."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def format_site_ranges(sites: Sequence[Site]) -> str:
    """Format sites, abbreviating ranges of consecutive residues.

    >>> format_site_ranges(["A:GLY4", "A:LEU5", "A:ALA6", "A:SER9", "gate"])
    'A:GLY4 to A:ALA6, A:SER9, gate'
    """

    def get_range_key(item: tuple[int, Site]) -> object:
        residue = _RESIDUE_PATTERN.fullmatch(str(item[1]))
        return (residue[1], int(residue[2]) - item[0]) if residue else item

    ranges = [[str(site) for _, site in group] for _, group in groupby(enumerate(sites), get_range_key)]
    return ", ".join(f"{names[0]} to {names[-1]}" if len(names) > 2 else ", ".join(names) for names in ranges)


def lump_flux_by_sets(flux: Flux, sets: MetastableSets) -> tuple[Flux, list[str]]:
    """Lump `flux` onto the sets, and name each node. The source's and target's sets are split into core and rest."""
    groups, ends = [labels for labels in sets.sets if labels], {*flux.source, *flux.target}
    names = [f"set {index}" for index in range(len(groups))]
    for index, labels in enumerate(list(groups)):
        if ends & set(labels) and (outside_core := sorted(set(labels) - ends)):
            groups[index] = sorted(ends & set(labels))
            groups.append(outside_core)
            names.append(f"set {index}, outside its core")
    return flux.lumped(groups), names


def _create_table(name: str, columns: dict[str, Any]) -> ReportTable:
    values = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    return ReportTable(name, list(columns), list(zip(*values, strict=True)))


def _build_interval_columns(title: str, values: Interval, index: Any = ...) -> dict[str, Any]:
    """Build three columns for an estimate and its 95% interval."""
    quantity = title.partition(" (")[0]
    return {
        title: values.estimate[index],
        f"{quantity} 2.5%": values.lower[index],
        f"{quantity} 97.5%": values.upper[index],
    }


def _build_time_columns(title: str, study: Study, values: Interval, index: Any = ...) -> dict[str, Any]:
    columns = _build_interval_columns(f"{title} ({study.display_unit})", values, index)
    return {name: column * study.display_scale for name, column in columns.items()}


def _build_timescale_table(name: str, study: Study, timescales: Interval, transitions: Array) -> ReportTable:
    columns = {
        "process": range(1, len(transitions) + 1),
        **_build_time_columns("timescale", study, timescales),
        "crossings each way": transitions,
    }
    return _create_table(name, columns)


def _build_passage_time_table(name: str, study: Study, mfpt: Interval, rates: Interval | None = None) -> ReportTable:
    pairs = np.nonzero(~np.eye(len(mfpt.estimate), dtype=bool))
    columns = {"from set": pairs[0], "to set": pairs[1], **_build_time_columns("passage time", study, mfpt, pairs)}
    if rates is not None:
        rate_columns = _build_interval_columns(f"rate (per {study.display_unit})", rates, pairs)
        columns |= {title: column / study.display_scale for title, column in rate_columns.items()}
    return _create_table(name, columns)


def _build_kinetics_tables(study: Study) -> Iterator[ReportTable]:
    if (kinetics := study.kinetics) is None:
        return
    yield _build_timescale_table("timescales", study, kinetics.timescales, kinetics.process_transitions)
    yield _create_table(
        "sets",
        {
            "set": range(len(kinetics.sets)),
            "states": [len(labels) for labels in kinetics.set_states],
            **_build_interval_columns("population", kinetics.populations),
            **_build_interval_columns("free energy (kT)", convert_to_free_energies(kinetics.populations)),
            "visits": kinetics.set_transitions,
        },
    )
    yield _build_passage_time_table("passage_times", study, kinetics.mfpt, kinetics.rates)
    if kinetics.flux is not None:
        lumped, names = lump_flux_by_sets(kinetics.flux, kinetics.model_sets)
        paths = lumped.pathways(0.95, max_paths=20)
        routes = [" > ".join(names[node] for node in path) for path in paths.paths]
        fluxes = {f"flux (per {study.display_unit})": paths.fluxes / study.display_scale}
        yield _create_table("pathways", {"pathway": routes, "share": paths.fractions, **fluxes})


def _build_global_model_tables(study: Study) -> Iterator[ReportTable]:
    bootstrap, its, sets, unit = study.bootstrap, study.implied_timescales, study.sets, study.display_unit
    if bootstrap is None or its is None or sets is None:
        return
    lag, process = np.indices(its.timescales.shape).reshape(2, -1)
    time_columns = _build_time_columns(
        "timescale", study, Interval(its.timescales, its.lower, its.upper), (lag, process)
    )
    yield _create_table(
        "implied_timescales",
        {f"lag ({unit})": its.lag_times[lag] * study.display_scale, "process": process + 1, **time_columns},
    )
    yield _create_table(
        "states",
        {
            "state": bootstrap.states,
            "set": sets.assignments,
            **_build_interval_columns("population", bootstrap.populations),
            **_build_interval_columns("free energy (kT)", bootstrap.free_energies),
            "independent transitions": bootstrap.evidence.state_transitions,
            **({"committor": study.flux.forward_committor} if study.flux else {}),
        },
    )


def _build_component_tables(study: Study) -> Iterator[ReportTable]:
    if (projection := study.projection) is None:
        return
    rows = []
    for index, correlations in enumerate(projection.correlations.T):
        columns = np.argsort(-np.abs(correlations), kind="stable")[:_FEATURES_PER_COMPONENT]
        features = ", ".join(f"{projection.columns[j]} ({correlations[j]:+.2f})" for j in columns)
        rows.append((index + 1, float(projection.spectrum[index]), features))
    yield ReportTable(
        "components", ["component", "correlation at the lag", "features that drive it (correlation)"], rows
    )


def _build_decomposition_tables(study: Study) -> Iterator[ReportTable]:
    if (imd := study.imd) is not None:
        yield _create_table(
            "subsystems",
            {
                "subsystem": range(len(imd.subsystems)),
                "sites": [format_site_ranges(sites) for sites in imd.subsystems],
                "states": imd.sufficiency.n_connected,
                f"slowest timescale ({study.display_unit})": [
                    float(model.timescales(1, study.display_unit)[0]) if len(model.states) > 1 else np.nan
                    for model in imd.models
                ],
                "crossings each way": imd.sufficiency.crossings,
                "share of frames dropped": imd.sufficiency.dropped_fraction,
            },
        )
        processes = imd.processes()
        yield _create_table(
            "product_timescales",
            {
                "process": range(1, len(processes.timescales) + 1),
                **_build_time_columns(
                    "timescale", study, Interval(processes.timescales, processes.lower, processes.upper)
                ),
                "subsystems": [" and ".join(map(str, indices)) for indices in processes.subsystems],
            },
        )
    if study.dependency is not None and (partition := study.partition) is not None:
        columns = zip(partition.subsystem_indices.tolist(), partition.stability.tolist(), strict=True)
        slow_rows = dict(zip(partition.slow_sites, columns, strict=True))
        rows = [
            (str(site), score, *(slow_rows.get(site, ("fast", ""))))
            for site, score in zip(study.dependency.sites, study.dependency.site_scores.tolist(), strict=True)
        ]
        yield ReportTable("sites", ["site", f"score ({study.dependency.score})", "subsystem", "stability"], rows)


def _build_latent_tables(study: Study) -> Iterator[ReportTable]:
    if (latent := study.latent) is None:
        return
    columns = {"state": latent.states, "latent state": latent.memberships.argmax(axis=1)}
    columns |= _build_interval_columns("measure", latent.measure_interval)
    yield _create_table(
        "invariant_measure", {**columns, "histogram": latent.histogram, "full chain": latent.full_chain_measure}
    )
    if (bootstrap := study.latent_model.bootstrap) is None or study.sets is None:
        return
    yield _create_table(
        "latent_sets",
        {
            "set": range(len(bootstrap.sets)),
            **_build_interval_columns("population", bootstrap.set_populations),
            "global model": study.sets.populations,
            "histogram": [float(latent.histogram[np.isin(latent.states, labels)].sum()) for labels in bootstrap.sets],
        },
    )
    yield _build_timescale_table(
        "latent_timescales", study, bootstrap.timescales, bootstrap.evidence.process_transitions
    )
    yield _build_passage_time_table("latent_passage_times", study, bootstrap.mfpt)


def _build_file_tables(study: Study) -> Iterator[ReportTable]:
    if study.restarts:
        rows = [(restart.name, restart.reason, restart.file, restart.file_frame) for restart in study.restarts]
        yield ReportTable("restarts", ["start in", "why", "file", "frame (from 0)"], rows)
    if study.data.skipped:
        yield ReportTable("skipped", ["file", "why it was skipped"], study.data.skipped)


def _build_feature_tables(study: Study) -> Iterator[ReportTable]:
    if study.feature_ranking is not None and study.feature_ranking.candidates:
        yield ReportTable("feature_ranking", RANKING_HEADER, build_ranking_rows(study.feature_ranking))


def tables_of(study: Study) -> dict[str, ReportTable]:
    """Build every table that a study has.

    Parameters
    ----------
    study : Study
        The results of a pipeline.

    Returns
    -------
    dict of str to ReportTable
        The `header` and the `rows` of each table, by the stem of its CSV file.
    """
    builders = (
        _build_kinetics_tables,
        _build_global_model_tables,
        _build_component_tables,
        _build_decomposition_tables,
        _build_latent_tables,
        _build_file_tables,
        _build_feature_tables,
    )
    return {table.name: table for build_tables in builders for table in build_tables(study)}
