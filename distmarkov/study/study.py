"""The `Study`: the content of ``results.zarr``, from which the report is drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar, cast

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.provenance import JsonObject
from distmarkov.ensemble.time import (
    Duration,
    choose_time_unit,
    format_frames,
    format_time,
    get_frame_duration,
    get_time_unit,
)
from distmarkov.errors import format_count
from distmarkov.results.base import Result, declare_dimensions
from distmarkov.study import parts

if TYPE_CHECKING:
    from distmarkov.clustering import KMeans
    from distmarkov.imd import IMD, Dependency, IMDValidation, Partition
    from distmarkov.latent import LatentModel
    from distmarkov.markov import MSM, Bootstrap, ChapmanKolmogorov, Flux, ImpliedTimescales, MetastableSets
    from distmarkov.projection.linear import Projection
    from distmarkov.study.feature_ranking import FeatureRanking
    from distmarkov.study.kinetics import Kinetics


@dataclass(frozen=True)
class _Shortcut[T]:
    """Expose the member of a part at the dotted `path` as an attribute of the study."""

    path: str

    def __get__(self, study: Study | None, owner: type) -> T:
        return cast("T", self if study is None else attrgetter(self.path)(study))


@dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """Hold the results of a pipeline.

    The main members of the parts are also attributes of the study: `projection`, `kmeans`, `msm`,
    `implied_timescales`, `sets`, `bootstrap`, `ck_test`, `flux`, `latent`, `dependency`, `partition`, `imd`,
    `imd_validation`, `landscape`, `traces` and `restarts`. A model that the study does not have is None.

    Attributes
    ----------
    token : str
        A hash that differs between studies with different data or settings.
    settings : dict of str to mapping
        The tables of the pipeline file, with every automatic choice resolved.
    versions : dict of str to str
        The versions of the software that ran it.
    reasons : dict of str to str
        The explanation of each automatic choice, by its key in ``[model]``.
    lengths : ndarray of shape (n_trajectories,)
        The frame count of each trajectory.
    dt : Duration or None
        The time between frames.
    lag : int
        The lag of the global model, or else of the subsystems, in frames.
    data : DataPart
        The size and the problems of the input.
    kinetics : Kinetics or None
        The study's answer; None if no model has a process.
    state_space : StateSpacePart
        The map from features to states.
    global_model : GlobalModelPart
        The MSM with its sets and its validation.
    latent_model : LatentModelPart
        The latent model with its validation.
    decomposition : DecompositionPart
        The subsystems and their product.
    frames : FramesPart
        The data of the figures, the frames of each set, and the restart frames.
    stage_diagnostics : list of Diagnostic
        The diagnostics that the estimators issued while the stages ran.
    history : list of Snapshot
        The timescales of earlier runs with the same model settings, and of this run.
    feature_ranking : FeatureRanking or None
        The scores of the candidates, with ``features = "auto"``.
    """

    token: str
    settings: dict[str, JsonObject]
    versions: dict[str, str]
    reasons: dict[str, str]
    lengths: Array = field(metadata=declare_dimensions("trajectory"))
    dt: Duration | None
    lag: int
    data: parts.DataPart
    kinetics: Kinetics | None = None
    state_space: parts.StateSpacePart = field(default_factory=parts.StateSpacePart)
    global_model: parts.GlobalModelPart = field(default_factory=parts.GlobalModelPart)
    latent_model: parts.LatentModelPart = field(default_factory=parts.LatentModelPart)
    decomposition: parts.DecompositionPart = field(default_factory=parts.DecompositionPart)
    frames: parts.FramesPart = field(default_factory=parts.FramesPart)
    stage_diagnostics: list[Diagnostic] = field(default_factory=list)
    history: list[parts.Snapshot] = field(default_factory=list)
    feature_ranking: FeatureRanking | None = None

    projection: ClassVar[_Shortcut[Projection | None]] = _Shortcut("state_space.projection")
    kmeans: ClassVar[_Shortcut[KMeans | None]] = _Shortcut("state_space.kmeans")
    msm: ClassVar[_Shortcut[MSM | None]] = _Shortcut("global_model.msm")
    implied_timescales: ClassVar[_Shortcut[ImpliedTimescales | None]] = _Shortcut("global_model.implied_timescales")
    sets: ClassVar[_Shortcut[MetastableSets | None]] = _Shortcut("global_model.sets")
    bootstrap: ClassVar[_Shortcut[Bootstrap | None]] = _Shortcut("global_model.bootstrap")
    ck_test: ClassVar[_Shortcut[ChapmanKolmogorov | None]] = _Shortcut("global_model.ck_test")
    flux: ClassVar[_Shortcut[Flux | None]] = _Shortcut("global_model.flux")
    latent: ClassVar[_Shortcut[LatentModel | None]] = _Shortcut("latent_model.model")
    dependency: ClassVar[_Shortcut[Dependency | None]] = _Shortcut("decomposition.dependency")
    partition: ClassVar[_Shortcut[Partition | None]] = _Shortcut("decomposition.partition")
    imd: ClassVar[_Shortcut[IMD | None]] = _Shortcut("decomposition.imd")
    imd_validation: ClassVar[_Shortcut[IMDValidation | None]] = _Shortcut("decomposition.validation")
    landscape: ClassVar[_Shortcut[parts.Landscape | None]] = _Shortcut("frames.landscape")
    traces: ClassVar[_Shortcut[parts.Traces | None]] = _Shortcut("frames.traces")
    restarts: ClassVar[_Shortcut[list[parts.Restart]]] = _Shortcut("frames.restarts")

    @property
    def n_frames(self) -> int:
        """Return the total frame count."""
        return int(self.lengths.sum())

    @property
    def time_unit(self) -> str:
        """Return the unit of every time in the study."""
        return get_time_unit(self.dt)

    @property
    def lag_time(self) -> float:
        """Return the lag in `time_unit`."""
        return self.lag * get_frame_duration(self.dt)

    @property
    def display_unit(self) -> str:
        """Return the time unit of the report's figures and tables, which suits the slowest timescale."""
        slowest = self.kinetics.timescales.estimate[0] / get_frame_duration(self.dt) if self.kinetics else self.lag
        return choose_time_unit(slowest, self.dt)

    @property
    def display_scale(self) -> float:
        """Return the factor that converts `time_unit` to `display_unit`."""
        return get_frame_duration(self.dt, self.display_unit) / get_frame_duration(self.dt)

    def format_time(self, value: float) -> str:
        """Format a time with the unit that suits its magnitude.

        Parameters
        ----------
        value : float
            The time in `time_unit`.

        Returns
        -------
        str
            The number and its unit.
        """
        return format_time(value, self.time_unit)

    def summary(self) -> Mapping[str, object]:
        """Return the entries that the study prints.

        Returns
        -------
        mapping of str to object
            The size of the data, the lag, and one entry per model.
        """
        entries: dict[str, object] = {
            "data": f"{format_count(len(self.lengths), 'trajectory')}, {format_frames(self.n_frames, self.dt)}",
            "lag": format_frames(self.lag, self.dt),
        }
        if self.kinetics is not None:
            entries["kinetics"] = f"{self.kinetics.model}; timescales {self.kinetics.summary()['timescales']}"
        if self.msm is not None and self.bootstrap is not None:
            timescales = ", ".join(map(self.format_time, self.bootstrap.timescales.estimate[:4]))
            entries["MSM"] = f"{len(self.msm.states):,} states; timescales {timescales}"
        if self.imd is not None:
            timescales = ", ".join(map(self.format_time, self.imd.timescales()[:4]))
            entries["subsystems"] = f"{len(self.imd.subsystems):,}; timescales of their product {timescales}"
        if self.latent is not None:
            entries["latent states"] = self.latent.n_latent
        return entries
