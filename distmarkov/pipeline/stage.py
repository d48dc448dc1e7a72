"""Stages, and the context through which a stage reads its inputs.

A stage's *key* is the hash of the settings that it declares and of the *tokens* of the stages that it declares. Its
own token follows from its key, so a change invalidates exactly the stages downstream. A stage can read only what its
key covers, since any other read could leave a stale value in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, cast

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.pipeline.schema import AUTO, Pipeline
from distmarkov.storage.directory import StorageDirectory
from distmarkov.study.parameter_selection import Choice
from distmarkov.study.study import Study

type Input = Stage[Any] | str
type Condition = Callable[[StageContext], bool]
type Status = Literal["absent", "given", "kept", "reused", "done", "to run"]


class UndeclaredInputError(RuntimeError):
    """A stage read a stage or a setting that its key does not cover. This is a bug in the stage."""


@dataclass(frozen=True)
class Codec:
    """Store the fields of the dataclass `value_type` under fixed `keys`, which are in the order of the fields."""

    value_type: type
    keys: tuple[str, ...]

    def encode(self, value: Any) -> dict[str, Any]:
        """Convert a value to its stored form."""
        return {key: getattr(value, spec.name) for key, spec in zip(self.keys, fields(value), strict=True)}

    def decode(self, stored: dict[str, Any]) -> Any:
        """Convert the stored form to a value."""
        return self.value_type(*(stored[key] for key in self.keys))


@dataclass(frozen=True, eq=False)
class Stage[T]:
    """Define one step of a study. ``context[stage]`` is its value, of type `T`.

    Attributes
    ----------
    name : str
        The name of its cache directory. It is part of the key.
    compute : callable
        Computes the value from a context that is restricted to `inputs`.
    inputs : tuple of Stage or str
        The stages and dotted settings in its key. It may also read what the tokens of those stages cover. Changing
        them invalidates existing caches, and with those the labels of every ``keep_states`` study downstream.
    is_applicable : callable or None
        Returns whether a study has this stage. It runs every time, so it may read anything.
    frame_source : Stage, "ensemble" or None
        The ensemble that `compute` reads. It is the study's ensemble if that stage is absent.
    freezable : bool
        With ``keep_states``, new data does not invalidate it. Its token includes the data that it was fitted to.
    store : str or None
        The path of a store. The value is then a lazy ensemble over `frame_source`, written there incrementally.
    codec : Codec or None
        The stored form of a value that is a plain dataclass.
    get_override : callable or None
        Returns the value if it is known without `compute`, and otherwise None.
    get_fingerprint : callable or None
        Returns the part of the value that matters downstream. The token then covers that, instead of `inputs`.
    """

    name: str
    compute: Callable[[StageContext], T]
    inputs: tuple[Input, ...] = ()
    is_applicable: Condition | None = None
    frame_source: Stage[Ensemble] | Literal["ensemble"] | None = None
    freezable: bool = False
    store: str | None = None
    codec: Codec | None = None
    get_override: Callable[[StageContext], T | None] | None = None
    get_fingerprint: Callable[[StageContext, T], object] | None = None

    @property
    def label(self) -> str:
        """Return the name in logs and tables."""
        return self.name.replace("_", " ")


@dataclass(frozen=True)
class StageResult:
    """Hold the outcome of a stage. In a dry run, a stage "to run" has no value, and possibly no token."""

    status: Status
    token: str | None = None
    value: Any = None
    diagnostics: Sequence[Diagnostic] = ()


@dataclass(frozen=True)
class _SettingsView:
    """Expose the tables of a pipeline, and validate the read of each key."""

    _table: object
    _validate_read: Callable[[str], None]
    _prefix: str = ""

    def __getattr__(self, name: str) -> object:
        if not self._prefix:
            return _SettingsView(getattr(self._table, name), self._validate_read, f"{name}.")
        self._validate_read(self._prefix + name)
        return getattr(self._table, name)


@dataclass(frozen=True)
class StageContext:
    """Provide the ensemble, the settings, the previous study and the values of the stages that have run."""

    ens: Ensemble
    _pipeline: Pipeline
    _stores: StorageDirectory
    previous_study: Study | None = None
    _results: dict[Stage[Any], StageResult] = field(default_factory=dict)
    _reader: Stage[Any] | None = None
    _previous_value: Any = None

    def restrict[T](self, stage: Stage[T], previous_value: T | None = None) -> Self:
        """Return the context in which `stage` is computed."""
        return replace(self, _reader=stage, _previous_value=previous_value)

    def _covers(self, stage: Stage[Any], target: Input) -> bool:
        """Return whether a change of `target` changes the key of `stage`."""
        return target in stage.inputs or any(
            isinstance(upstream, Stage)
            and upstream.get_fingerprint is None
            and self._results[upstream].status != "absent"
            and self._covers(upstream, target)
            for upstream in stage.inputs
        )

    def _validate_read(self, target: Input) -> None:
        reader = self._reader
        if reader and not self._covers(reader, target):
            name = target if isinstance(target, str) else target.name
            raise UndeclaredInputError(f"The stage {reader.name!r} reads {name!r}. Add it to Stage.inputs.")

    def get_result(self, stage: Stage[Any]) -> StageResult:
        """Return the result of `stage`. An absent stage needs no declaration, since it has no value to go stale."""
        result = self._results.get(stage)
        if result is None or result.status != "absent":
            self._validate_read(stage)
        return self._results[stage]

    def set_result(self, stage: Stage[Any], result: StageResult) -> None:
        """Record the result of `stage` for the stages that follow."""
        self._results[stage] = result

    def get[T](self, stage: Stage[T]) -> T | None:
        """Return the value of `stage`, or None if it is absent or, in a dry run, unknown."""
        return cast("T | None", self.get_result(stage).value)

    def __getitem__[T](self, stage: Stage[T]) -> T:
        if (result := self.get_result(stage)).status in ("absent", "to run"):
            raise LookupError(f"The stage {stage.name!r} has no value: its status is {result.status!r}.")
        return cast("T", result.value)

    def has(self, stage: Stage[Any]) -> bool:
        """Return whether `stage` has a value or, in a dry run, may get one."""
        return self.get(stage) is not None or self.get_result(stage).status == "to run"

    def get_frames(self, stage: Stage[Ensemble] | Literal["ensemble"] | None) -> Ensemble:
        """Return the ensemble that `stage` derives, or the study's ensemble if it is absent."""
        derived = self.get(stage) if isinstance(stage, Stage) else None
        return self.ens if derived is None else derived

    def get_previous[T](self, stage: Stage[T]) -> T | None:
        """Return the last value of the running `stage`, if only the data has changed since."""
        return cast("T | None", self._previous_value if stage is self._reader else None)

    def get_cache_directory(self, name: str) -> StorageDirectory:
        """Return the directory for the records of the stage `name`, or for a checkpoint."""
        return self._stores / "cache" / name

    @property
    def settings(self) -> Pipeline:
        """Return the pipeline file, of which a running stage sees only the declared keys."""
        return cast("Pipeline", _SettingsView(self._pipeline, self._validate_read)) if self._reader else self._pipeline


def require_stages(*stages: Stage[Any]) -> Condition:
    """Return the condition that all of `stages` have a value."""
    return lambda context: all(map(context.has, stages))


def create_choice_stage[V](
    name: str, choose: Callable[[StageContext], Choice[V]], inputs: tuple[Input, ...], **options: Any
) -> Stage[Choice[V]]:
    """Create the stage that resolves ``[model] name = "auto"``. `options` are further attributes of `Stage`."""

    def get_override(context: StageContext) -> Choice[V] | None:
        value = getattr(context.settings.model, name)
        return None if value == AUTO else Choice(value, "Set in the pipeline file.")

    options = {"freezable": True, "get_fingerprint": lambda _, choice: choice.value, **options}
    codec = Codec(Choice, ("value", "reason"))
    return Stage(name, choose, inputs, codec=codec, get_override=get_override, **options)
