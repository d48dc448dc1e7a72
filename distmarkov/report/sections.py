"""The sections of the report, each with its paragraphs, figures and tables."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from matplotlib.axes import Axes

from distmarkov.ensemble.time import format_frames
from distmarkov.errors import format_count
from distmarkov.markov import ImpliedTimescales
from distmarkov.report import (
    dependency_figures,
    latent_figures,
    markov_figures,
    product_figures,
    structure_figures,
    study_figures,
)
from distmarkov.report.feature_ranking import describe_ranking
from distmarkov.report.tables import format_site_ranges, lump_flux_by_sets
from distmarkov.study.checks import check_latent_markovianity
from distmarkov.study.kinetics import Kinetics
from distmarkov.study.study import Study


@dataclass(frozen=True)
class Plot:
    """Describe a figure. `draw` takes the keyword ``ax``."""

    title: str
    draw: Callable[..., Axes]
    caption: str
    is_wide: bool = False


@dataclass(frozen=True)
class Section:
    """Describe a section of the report. `tables` maps the name of each table to its title."""

    title: str
    paragraphs: list[str]
    plots: list[Plot] = field(default_factory=list)
    tables: Mapping[str, str] = field(default_factory=dict)


def _build_data_section(study: Study) -> Iterator[Section]:
    lengths, plots = study.lengths, []
    length_range = format_frames(int(lengths.max()), study.dt)
    if lengths.min() < lengths.max():
        length_range = f"{format_frames(int(lengths.min()), study.dt)} to {length_range}"
        draw = partial(study_figures.plot_lengths, lengths, study.dt)
        plots.append(Plot("Trajectory lengths", draw, "A trajectory no longer than the lag adds nothing to a model."))
    if len(study.history) > 1:
        draw = partial(study_figures.plot_history, study.history, study.dt)
        plots.append(Plot("As the data grew", draw, "One point for each run. Lines that level off have enough data."))
    features = [item if isinstance(item, str) else item["name"] for item in study.settings["data"].get("features", ())]
    data = study.data
    overview = (
        f"{format_count(len(lengths), 'trajectory')} of {length_range}, from {format_count(data.n_files, 'file')}: "
        f"{format_frames(study.n_frames, study.dt)} in all. A frame has {format_count(data.n_columns, 'column')} of "
        f"{' and '.join(features).replace('_', ' ') or data.kind}, in {format_count(data.n_sites, 'site')}."
    )
    yield Section("Data", [overview, *data.notes], plots, {"skipped": "Files that were skipped"})
    if study.feature_ranking is not None:
        paragraphs = describe_ranking(study.feature_ranking, study.dt)
        yield Section("Choice of features", paragraphs, tables={"feature_ranking": "Candidates"})


def _build_dependency_section(study: Study) -> Iterator[Section]:
    dependency, partition = study.dependency, study.partition
    if dependency is None or partition is None:
        return
    paragraphs = [
        "Two sites are independent when modelling them together predicts no better than modelling each alone."
    ]
    if partition.fast_sites:
        site_count = format_count(len(partition.fast_sites), "site")
        site_list = (
            format_site_ranges(partition.fast_sites) if len(partition.fast_sites) <= 60 else "see tables/sites.csv"
        )
        paragraphs.append(f"Set aside, with no slow process at this lag: {site_count} ({site_list}).")
    plots = [
        Plot(
            "Dependency matrix",
            partial(dependency_figures.plot_dependency_matrix, dependency, partition),
            "The absolute score of each pair of sites. It grows with their slowness as well as their coupling.",
        ),
        Plot(
            "Coupling",
            partial(dependency_figures.plot_coupling, partition),
            "The same, relative to each pair's own slow motion. Bright blocks on the diagonal, with nothing between "
            "them, are a clean decomposition.",
        ),
        Plot(
            "Dependency graph",
            partial(dependency_figures.plot_dependency_graph, dependency, partition),
            "Couplings that are both significant and large join sites into a subsystem. Positions are only a picture.",
        ),
        Plot(
            "Within and between subsystems",
            partial(dependency_figures.plot_within_between, dependency, partition),
            "The less these two overlap, the safer it is to model the subsystems apart.",
        ),
    ]
    yield Section("Which parts move independently", paragraphs, plots if len(partition.slow_sites) > 1 else [])


def _build_subsystem_section(study: Study) -> Iterator[Section]:
    imd, validation = study.imd, study.imd_validation
    if imd is None or validation is None:
        return
    plots = [
        Plot(
            "Each subsystem's timescales",
            partial(product_figures.plot_subsystem_timescales, imd),
            "With 95% intervals. A process in the grey region is faster than the lag, and is not resolved.",
        ),
        Plot(
            "Against the lag",
            partial(product_figures.plot_subsystem_lags, validation),
            "A level line means that the lag is long enough for that subsystem.",
        ),
        Plot(
            "The slowest processes of the product",
            partial(product_figures.plot_product_processes, imd),
            "Each is one subsystem relaxing, or several at once, whose rates add.",
        ),
        Plot(
            "Sampling",
            partial(product_figures.plot_effective_counts, imd),
            "The counts behind each subsystem. Under ten crossings leave a timescale uncertain by a third or more.",
        ),
    ]
    tables = {"subsystems": "Subsystems", "product_timescales": "Timescales of the product"}
    yield Section("Subsystems and their product", validation.notes, plots, tables)


def _build_kinetics_section(study: Study) -> Iterator[Section]:
    if (kinetics := study.kinetics) is None:
        return
    paragraphs = [kinetics.reason, "Passage times and rates run between the cores of the sets."]
    if kinetics.subsystem is not None and study.imd is not None:
        sites = format_site_ranges(study.imd.subsystems[kinetics.subsystem])
        paragraphs.append(f"The sets are those of the slowest subsystem, {kinetics.subsystem} ({sites}).")
    draw = partial(markov_figures.plot_populations, kinetics)
    plots = [Plot("Populations", draw, "Of the metastable sets at equilibrium, with 95% intervals.")]
    if kinetics.ck_test is not None:
        caption = "The chance of still being in each set: predicted by the model (lines), and as observed (points)."
        plots.append(Plot("Chapman-Kolmogorov test", partial(markov_figures.plot_ck, kinetics.ck_test), caption))
    if kinetics.flux is not None:
        lumped, names = lump_flux_by_sets(kinetics.flux, kinetics.model_sets)
        source, target = names[lumped.source[0]], names[lumped.target[0]]
        draw = partial(markov_figures.plot_flux_network, lumped, names=names)
        plots.append(Plot("Flux network", draw, f"The net flux from {source} to {target}, as fractions of the total."))
    tables = {"timescales": "Timescales", "sets": "Metastable sets", "passage_times": "Passage times and rates"}
    yield Section("Kinetics", paragraphs, plots, {**tables, "pathways": "Pathways"})


def _plot_timescales_with_answer(its: ImpliedTimescales, kinetics: Kinetics, lag: int, *, ax: Axes) -> Axes:
    ax = markov_figures.plot_timescales(its, lag, ax=ax)
    for timescale in filter(math.isfinite, kinetics.timescales.estimate):
        ax.axhline(timescale, color="black", linestyle=":", linewidth=1)
        ax.set_ylim(top=max(ax.get_ylim()[1], 2 * timescale))
    return ax


def _build_global_model_section(study: Study) -> Iterator[Section]:
    if study.msm is None or study.implied_timescales is None or study.kinetics is None:
        return
    kind = "reversible" if study.msm.reversible else "non-reversible"
    lag = format_frames(study.lag, study.dt)
    paragraphs = [f"A {kind} Markov state model of {len(study.msm.states):,} states, at a lag of {lag}."]
    if study.state_space.reduction is not None and study.projection is not None:
        paragraphs.append(
            f"The {study.data.n_columns:,} features are too many for one projection, so each site was first reduced "
            f"to its slow components, and the slowest {len(study.projection.columns):,} of those were projected."
        )
    caption = "Of Markov state models, with 95% bands. They approach the reported timescales (dotted) from below."
    draw = partial(_plot_timescales_with_answer, study.implied_timescales, study.kinetics, study.lag)
    plots = [Plot("Implied timescales", draw, caption)]
    if (profile := study.frames.secondary_structure) is not None:
        for kind in ("helix", "strand"):
            if profile.mean[:, [column.startswith(kind) for column in profile.columns]].any():
                draw = partial(structure_figures.plot_secondary_structure, profile, kind)
                caption = "By DSSP, along this model's slowest process, into the more populated set (1)."
                plots.append(Plot(f"{kind.title()} along the way", draw, caption))
    yield Section("The global model", paragraphs, plots)


def _build_landscape_section(study: Study) -> Iterator[Section]:
    plots = []
    if study.landscape is not None and study.projection is not None:
        plots += [
            Plot(
                "Free-energy surface",
                partial(study_figures.plot_free_energy, study.landscape, study),
                "Frames are weighted to the model's equilibrium. Numbers mark the sets of a global answer.",
            ),
            Plot(
                "What moves",
                partial(study_figures.plot_feature_correlations, study.projection),
                "The features that follow each slow component most closely.",
            ),
        ]
    if study.traces is not None and study.msm is not None:
        draw = partial(study_figures.plot_eigenfunctions, study.traces, study.msm)
        caption = "Each step is a slow transition. A process that steps once or twice has no reliable rate."
        plots.append(Plot("Slow processes along the trajectories", draw, caption, is_wide=True))
    if plots:
        yield Section("The landscape", [], plots, {"components": "Slow components"})


def _build_latent_section(study: Study) -> Iterator[Section]:
    if (latent := study.latent) is None:
        return
    paragraphs = [
        f"The transition matrix is approximated by one of rank K = {latent.n_latent}, fitted by "
        f"{latent.method.upper()}. Its invariant measure covers all {len(latent.states):,} visited states, connected "
        "or not. It departs from the histogram where runs are short and start away from equilibrium.",
        *latent.warnings,
    ]
    plots = []
    if latent.choice is not None:
        plots += [
            Plot(
                "Choice of K",
                partial(latent_figures.plot_latent_choice, latent),
                "Higher is better. Cross-validation decides, unless the measure calls for a larger K.",
            ),
            Plot(
                "The measure as K grows",
                partial(latent_figures.plot_measure_by_k, latent),
                "Level lines mean that K matters little.",
            ),
        ]
    plots.append(Plot("Measure against histogram", partial(latent_figures.plot_measure, latent), "With 95% intervals."))
    if latent.n_latent > 1:
        caption = (
            "A latent model's timescales tend to be too short, so quote those under Kinetics. Bars are 95% intervals."
        )
        plots.append(Plot("Timescales", partial(latent_figures.plot_latent_timescales, latent), caption))
    if (test := study.latent_model.ck_test) is not None:
        paragraphs += map(str, check_latent_markovianity(study))
        caption = "The global model's sets: as the latent model predicts (lines), and as observed (points)."
        plots.append(Plot("The latent model's test", partial(markov_figures.plot_ck, test), caption))
    yield Section("The latent model", paragraphs, plots, {"latent_sets": "The metastable sets in the latent model"})


def build_sections(study: Study) -> list[Section]:
    """Build the sections that have content for `study`, in the order of the page."""
    builders = (
        _build_kinetics_section,
        _build_data_section,
        _build_dependency_section,
        _build_subsystem_section,
        _build_global_model_section,
        _build_landscape_section,
        _build_latent_section,
    )
    return [section for build in builders for section in build(study)]
