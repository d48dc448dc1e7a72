"""The schema of a pipeline file."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from distmarkov.engine.clusters.settings import ClusterSettings
from distmarkov.ensemble.time import Duration, to_frames
from distmarkov.errors import DistmarkovError, format_value, require_count

AUTO: Literal["auto"] = "auto"


def _create_validator(check: Callable[[Any], object]) -> BeforeValidator:
    """Wrap `check` so that a value of a union type gets one error, instead of one per member of the union."""

    def validate(value: Any) -> Any:
        try:
            check(value)
        except DistmarkovError as error:
            raise ValueError(str(error)) from None
        return value

    return BeforeValidator(validate)


def _validate_frames_or_time(value: Any, name: str, minimum: int) -> None:
    if isinstance(value, str):
        Duration.parse(value)
    else:
        to_frames(value, None, name=name, minimum=minimum)


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _validate_source(value: Any) -> None:
    if not all(isinstance(item, str) for item in _wrap_in_list(value)):
        raise DistmarkovError(f"{format_value(value)} is not a path, a glob, or a list of one trajectory's segments.")


def _validate_feature(value: Any) -> None:
    if not isinstance(value, str | dict):
        raise DistmarkovError(f"{format_value(value)} is not a feature's name, or a table with a name and options.")


def _validate_sites(value: Any) -> None:
    if not isinstance(value, dict | list) and value not in ("residues", "chains"):
        raise DistmarkovError(f"{format_value(value)} is not 'residues', 'chains', a table of selections, or a list.")


def _validate_periods(value: Any) -> None:
    is_table = isinstance(value, dict) and all(isinstance(period, int | float) for period in value.values())
    if not (is_table or isinstance(value, list)):
        raise DistmarkovError(f"{format_value(value)} is not a list of columns, or a table of their periods.")


def _validate_discard(value: object) -> None:
    _validate_frames_or_time(value, "discard", 0)


def _validate_lag(value: object) -> None:
    if value != AUTO:
        _validate_frames_or_time(value, "lag", 1)


def _validate_reversible(value: object) -> None:
    if value != AUTO and not isinstance(value, bool):
        raise DistmarkovError(f"{format_value(value)} is not true, false or 'auto'.")


type Count = Annotated[int, Field(ge=1)]
type CountOrAuto = Annotated[
    int | Literal["auto"], _create_validator(lambda value: value == AUTO or require_count("value", value))
]
type FeatureList = Annotated[
    list[Annotated[str | dict[str, Any], _create_validator(_validate_feature)]],
    BeforeValidator(_wrap_in_list),
    Field(min_length=1),
]


class SettingsTable(BaseModel):
    """The base of every table of the file. An unknown key, or a value of another type, is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class DataSettings(SettingsTable):
    """``[data]``: the arguments of `distmarkov.ingest`."""

    sources: Annotated[
        list[Annotated[str | list[str], _create_validator(_validate_source)]],
        BeforeValidator(_wrap_in_list),
        Field(min_length=1),
    ]
    topology: str | None = None
    features: Annotated[
        list[Annotated[str | dict[str, Any], _create_validator(_validate_feature)]] | None,
        BeforeValidator(_wrap_in_list),
    ] = None
    candidates: Annotated[list[FeatureList], Field(min_length=1)] | None = None
    kind: Literal["features", "states"] | None = None
    dt: Annotated[str | None, _create_validator(Duration.parse)] = None
    stride: Count = 1
    discard: Annotated[int | str, _create_validator(_validate_discard)] = 0
    selection: str | None = None
    sites: Annotated[str | dict[str, str] | list[str | int], _create_validator(_validate_sites)] = "residues"
    skip_bad: bool = False
    drop_missing: bool | None = None
    join: Literal["layouts", "folders", "none"] = "layouts"
    rows: Literal["frames", "trajectories"] | None = None
    header: bool | None = None
    time_column: bool | int | str | None = None
    columns: list[str | int] | None = None
    periodic_columns: Annotated[list[str | int] | dict[str, float] | None, _create_validator(_validate_periods)] = None

    @property
    def has_automatic_features(self) -> bool:
        """Return whether the pipeline selects the features among `candidates`."""
        return self.features == [AUTO]

    @model_validator(mode="after")
    def _validate_candidates(self) -> Self:
        if not self.has_automatic_features and (self.candidates or AUTO in (self.features or ())):
            raise ValueError(
                f'features is {format_value(self.features)}; to rank candidates, expected features = "auto" alone.'
            )
        return self


class ModelSettings(SettingsTable):
    """``[model]``: the global Markov state model, and the settings common to all models."""

    lag: Annotated[int | str, _create_validator(_validate_lag)] = AUTO
    projection: Literal["auto", "tica", "vamp"] = AUTO
    n_components: CountOrAuto = AUTO
    n_clusters: CountOrAuto = AUTO
    n_metastable: CountOrAuto = AUTO
    reversible: Annotated[bool | Literal["auto"], _create_validator(_validate_reversible)] = AUTO
    unassigned: Literal["milestone", "split"] = "milestone"
    n_samples: Annotated[int, Field(ge=20, le=100_000)] = 100
    seed: Annotated[int, Field(ge=0)] = 0
    keep_states: bool = False

    @property
    def is_lag_fixed(self) -> bool:
        """Return whether the file sets the lag."""
        return self.lag != AUTO

    @property
    def allows_reversible(self) -> bool:
        """Return whether the estimators that do not test detailed balance impose it."""
        return self.reversible is not False


class DecompositionSettings(SettingsTable):
    """``[imd]``: independent Markov decomposition."""

    enabled: bool = True
    score: Literal["vamp1", "vamp2", "trace", "frobenius"] = "vamp2"
    subsystems: Annotated[list[list[str | int]], Field(min_length=1)] | None = None
    n_subsystems: Count | None = None
    threshold: Annotated[float, Field(ge=0)] | None = None


class LatentSettings(SettingsTable):
    """``[latent]``: the latent Markov model."""

    enabled: bool = True
    method: Literal["dbmr", "plsa"] = "dbmr"
    n_latent: CountOrAuto = AUTO


class OutputSettings(SettingsTable):
    """``[output]``: the location of the stores, and the content of the report."""

    stores: str = "."
    title: str | None = None
    note: str | None = None
    n_structures: Annotated[int, Field(ge=0, le=10_000)] = 10


class Pipeline(SettingsTable):
    """A study, from its files to its report."""

    data: DataSettings
    model: ModelSettings = ModelSettings()
    imd: DecompositionSettings = DecompositionSettings()
    latent: LatentSettings = LatentSettings()
    output: OutputSettings = OutputSettings()
    cluster: ClusterSettings = ClusterSettings.model_validate({})
