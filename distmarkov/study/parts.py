"""The parts of a `Study`. A member that a study does not have is None."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import DistmarkovError
from distmarkov.results.base import Result, declare_dimensions

if TYPE_CHECKING:
    from distmarkov.clustering import KMeans
    from distmarkov.ensemble.ensemble import Ensemble
    from distmarkov.imd import IMD, Dependency, IMDValidation, JointStates, Partition, SiteReduction
    from distmarkov.latent import LatentModel
    from distmarkov.markov import MSM, Bootstrap, ChapmanKolmogorov, Flux, ImpliedTimescales, MetastableSets
    from distmarkov.projection.linear import Projection
    from distmarkov.structures import CommittorProfile


@dataclass(frozen=True, eq=False, repr=False)
class Landscape(Result):
    """Hold the equilibrium histogram over the first one or two slow components.

    Attributes
    ----------
    density : ndarray of shape (n_bins,) or (n_bins, n_bins)
        The probability of each bin.
    edges : list of ndarray of shape (n_bins + 1,)
        The bin edges along each component.
    columns : list of str
        The names of the components.
    """

    density: Array
    edges: list[Array]
    columns: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Traces(Result):
    """Hold the states of evenly spaced frames of a few concatenated trajectories.

    Attributes
    ----------
    rows, labels : ndarray of shape (n_points,)
        The index of each frame in the concatenation, and its state.
    edges : ndarray of shape (n_trajectories + 1,)
        The offset of each trajectory, and the total frame count.
    names : list of str
        The names of the trajectories.
    """

    rows: Array = field(metadata=declare_dimensions("row"))
    labels: Array = field(metadata=declare_dimensions("row"))
    edges: Array
    names: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Restart(Result):
    """Identify a frame that new simulations should start from.

    Attributes
    ----------
    name, reason : str
        The state or subsystem that needs sampling, and why.
    trajectory, frame : int
        The indices of the frame in the ensemble.
    file : str
        The source file.
    file_frame : int
        The index of the frame in `file`.
    """

    name: str
    reason: str
    trajectory: int
    frame: int
    file: str
    file_frame: int


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot(Result):
    """Record the slowest timescales of one run of a growing study.

    Attributes
    ----------
    n_frames : int
        The frame count at that run.
    timescales, lower, upper : ndarray of shape (n_processes,)
        The estimates and their 95% intervals, in the study's time unit.
    """

    n_frames: int
    timescales: Array = field(metadata=declare_dimensions("process"))
    lower: Array = field(metadata=declare_dimensions("process"))
    upper: Array = field(metadata=declare_dimensions("process"))


@dataclass(frozen=True, eq=False, repr=False)
class DataPart(Result):
    """Describe the input of a study.

    Attributes
    ----------
    kind : {"features", "states"}
        What the columns hold.
    n_columns, n_sites, n_files : int
        The size of the input.
    notes : list of str
        The choices that the ingest made.
    skipped : list of [str, str]
        Each file that ``skip_bad`` left out, with the reason.
    diagnostics : list of Diagnostic
        The problems that the ingest found.
    """

    kind: str
    n_columns: int
    n_sites: int
    n_files: int
    notes: list[str] = field(default_factory=list)
    skipped: list[list[str]] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class StateSpacePart(Result):
    """Hold the map from features to states.

    Attributes
    ----------
    reduction : SiteReduction or None
        Present only if the features were too many to project.
    projection : TICA or VAMP or None
        The slow components.
    kmeans : KMeans or None
        The clustering of the components.
    drift : list of Diagnostic
        How the models that ``keep_states`` retained no longer fit the data.
    joint_states : JointStates or None
        For input with a column of states for each site, the label of each combination.
    """

    reduction: SiteReduction | None = None
    projection: Projection | None = None
    kmeans: KMeans | None = None
    drift: list[Diagnostic] = field(default_factory=list)
    joint_states: JointStates | None = None

    def assign_states(self, ens: Ensemble) -> Ensemble | None:
        """Assign the study's global states to any frames, lazily.

        Parameters
        ----------
        ens : Ensemble
            Frames with the columns of the study's input.

        Returns
        -------
        Ensemble or None
            One column of states, or None if `ens` has other columns.
        """
        from distmarkov.study.parameter_selection import select_slowest_columns

        try:
            if self.projection and self.kmeans:
                reduced = select_slowest_columns(ens, self.reduction) if self.reduction else ens
                return self.kmeans.assign(self.projection.transform(reduced))
            if self.joint_states:
                return self.joint_states.assign_lazily(ens)
        except DistmarkovError:
            return None
        return ens if (ens.kind, ens.n_columns) == ("states", 1) else None


@dataclass(frozen=True, eq=False, repr=False)
class GlobalModelPart(Result):
    """Hold the global MSM, its validation, its metastable sets and the flux of the slowest process between those."""

    msm: MSM | None = None
    implied_timescales: ImpliedTimescales | None = None
    sets: MetastableSets | None = None
    bootstrap: Bootstrap | None = None
    ck_test: ChapmanKolmogorov | None = None
    flux: Flux | None = None


@dataclass(frozen=True, eq=False, repr=False)
class LatentModelPart(Result):
    """Hold the latent model, with its intervals and its test on the global model's metastable sets."""

    model: LatentModel | None = None
    bootstrap: Bootstrap | None = None
    ck_test: ChapmanKolmogorov | None = None


@dataclass(frozen=True, eq=False, repr=False)
class DecompositionPart(Result):
    """Hold the dependency scores, the partition into subsystems, their product model and its validation."""

    dependency: Dependency | None = None
    partition: Partition | None = None
    imd: IMD | None = None
    validation: IMDValidation | None = None


@dataclass(frozen=True, eq=False, repr=False)
class FramesPart(Result):
    """Hold the data that figures and structures need from the frames. Its size does not grow with them.

    `set_frames` has, for each metastable set, its central frame and then a sample, as rows of (trajectory, frame).
    """

    landscape: Landscape | None = None
    traces: Traces | None = None
    secondary_structure: CommittorProfile | None = None
    set_frames: dict[str, Array] | None = None
    restarts: list[Restart] = field(default_factory=list)
