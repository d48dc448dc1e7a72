"""The stored tag, schema version and keys of every result type.

Tags and keys are the storage format, and never change with a Python name. When a class moves or a field is renamed,
only its entry here changes. When the meaning or the set of stored keys changes, append a migration.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from distmarkov.errors import DistmarkovError
from distmarkov.results import migrations


@dataclass(frozen=True)
class ResultSchema:
    """Describe how one result type is stored.

    Attributes
    ----------
    type_name : str
        The class as ``"module:Class"``, relative to ``distmarkov``. It is imported when first needed.
    stored_keys : mapping of str to str
        The stored key of each field whose name differs from it.
    migrations : sequence of callable
        ``migrations[i]`` converts the stored members of version ``i + 1`` to those of the next version.
    """

    type_name: str
    stored_keys: Mapping[str, str] = field(default_factory=dict)
    migrations: Sequence[Callable[[dict[str, Any]], dict[str, Any]]] = ()

    @property
    def version(self) -> int:
        """Return the schema version that is written."""
        return len(self.migrations) + 1

    @property
    def result_type(self) -> type:
        """Return the class."""
        result_type: type = resolve_name(f"distmarkov.{self.type_name}")
        return result_type


SCHEMAS = {
    "clustering.Grid": ResultSchema("clustering:Grid"),
    "clustering.KMeans": ResultSchema("clustering:KMeans"),
    "hmm.HMM": ResultSchema("hmm:HMM"),
    "imd.Dependency": ResultSchema("imd:Dependency"),
    "imd.Discretization": ResultSchema("imd:Discretization"),
    "imd.IMD": ResultSchema("imd:IMD", {"interval_scale": "widening"}, migrations=[migrations.migrate_warnings]),
    "imd.IMDValidation": ResultSchema("imd:IMDValidation", migrations=[migrations.migrate_warnings]),
    "imd.JointComparison": ResultSchema(
        "imd:JointComparison", {"unseen_fraction": "unseen_share", "n_candidates": "n_tried"}
    ),
    "imd.JointStates": ResultSchema("imd:JointStates"),
    "imd.Lumped": ResultSchema("imd.product.lumping:LumpedChain"),
    "imd.Partition": ResultSchema(
        "imd:Partition", {"subsystem_indices": "subsystem_of"}, migrations=[migrations.migrate_partition_warnings]
    ),
    "imd.Processes": ResultSchema("imd:Processes"),
    "imd.Product": ResultSchema("imd:Product"),
    "imd.SiteBases": ResultSchema("imd:SiteBases"),
    "imd.SiteReduction": ResultSchema("imd:SiteReduction"),
    "imd.Sufficiency": ResultSchema("imd:Sufficiency", {"dropped_fraction": "dropped_share"}),
    "latent.LatentChoice": ResultSchema("latent:LatentChoice"),
    "latent.LatentModel": ResultSchema(
        "latent:LatentModel",
        {"trap_indices": "trap_numbers", "recurrent_latent_indices": "recurrent_latent"},
        migrations=[migrations.migrate_latent_warnings],
    ),
    "markov.Bootstrap": ResultSchema("markov:Bootstrap"),
    "markov.ChapmanKolmogorov": ResultSchema("markov:ChapmanKolmogorov"),
    "markov.Counts": ResultSchema("markov:Counts"),
    "markov.Evidence": ResultSchema("markov:SamplingDiagnostics"),
    "markov.Flux": ResultSchema("markov:Flux", {"left_factor": "leaving", "right_factor": "arriving"}),
    "markov.ImpliedTimescales": ResultSchema(
        "markov:ImpliedTimescales", {"interval_scale": "widening", "dropped_fractions": "dropped_shares"}
    ),
    "markov.Interval": ResultSchema("markov:Interval"),
    "markov.LagChoice": ResultSchema("markov:LagChoice"),
    "markov.MSM": ResultSchema("markov:MSM"),
    "markov.MetastableSets": ResultSchema("markov:MetastableSets"),
    "markov.Pathways": ResultSchema("markov:Pathways", {"fractions": "shares"}),
    "projection.Covariances": ResultSchema("projection:Covariances"),
    "projection.CrossValidation": ResultSchema("projection:CrossValidation"),
    "projection.TICA": ResultSchema("projection:TICA"),
    "projection.VAMP": ResultSchema("projection:VAMP"),
    "report.Landscape": ResultSchema("study.parts:Landscape"),
    "report.Restart": ResultSchema("study.parts:Restart"),
    "report.Snapshot": ResultSchema("study.parts:Snapshot"),
    "report.Study": ResultSchema("study.study:Study", migrations=[migrations.migrate_study_to_parts]),
    "report.Traces": ResultSchema("study.parts:Traces"),
    "structures.CommittorProfile": ResultSchema("structures:CommittorProfile"),
    "structures.StateMeans": ResultSchema("structures:StateMeans"),
    "study.Data": ResultSchema("study.parts:DataPart"),
    "study.Decomposition": ResultSchema("study.parts:DecompositionPart"),
    "study.FeatureRanking": ResultSchema("study.feature_ranking:FeatureRanking"),
    "study.Frames": ResultSchema("study.parts:FramesPart"),
    "study.GlobalModel": ResultSchema("study.parts:GlobalModelPart"),
    "study.Kinetics": ResultSchema("study.kinetics:Kinetics"),
    "study.ModelSelection": ResultSchema("study.model_selection:ModelSelection"),
    "study.LatentModel": ResultSchema("study.parts:LatentModelPart"),
    "study.StateSpace": ResultSchema("study.parts:StateSpacePart"),
}


def get_tag(result_type: type) -> str:
    """Return the stored tag of a result type."""
    for tag, schema in SCHEMAS.items():
        if schema.type_name.endswith(f":{result_type.__name__}") and schema.result_type is result_type:
            return tag
    raise DistmarkovError(f"{result_type.__name__} is not a registered result type, so it cannot be saved.")


def build_result(tag: str, members: dict[str, Any], version: int) -> Any:
    """Migrate the stored `members` of schema `version` and construct the result. No other class can be named."""
    schema = SCHEMAS.get(tag)
    if schema is None or not 1 <= version <= schema.version:
        raise DistmarkovError(f"The result type {tag!r}, version {version}, is unknown. Upgrade distmarkov.")
    for migrate in schema.migrations[version - 1 :]:
        members = migrate(members)
    members = {
        key: build_result(value.tag, value.members, 1) if isinstance(value, migrations.StoredResult) else value
        for key, value in members.items()
    }
    field_names = {key: name for name, key in schema.stored_keys.items()}
    return schema.result_type(**{field_names.get(key, key): value for key, value in members.items()})
