"""The records of a search's journal. They are a stored format, which docs/formats.md describes.

A new field needs a default, so that older records still read. Paths are below the search's folder.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from sparkml.card import BackbonePin
from sparkml.param_values import flattened, from_tagged, to_tagged
from sparkml.search.dimension import Dimension
from sparkml.search.goal import Gate, Goal, Mode, Objective
from sparkml.slots.messages import Cause, Metrics, Place

EDITION = 3
EXACT_PARAMS_EDITION = 3  # the first under which params reach a trial as they were written
FinalState = Literal["complete", "stopped", "diverged", "failed", "timed_out"]
CallOutcome = Literal["finished", "interrupted", "failed"]
StoredMetrics = dict[str, float | str]  # JSON has no NaN and no infinity, so those are stored as text


def stored_metrics(metrics: Mapping[str, float]) -> StoredMetrics:
    """Metrics as a record holds them."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def read_metrics(stored: StoredMetrics) -> Metrics:
    """The reverse of `stored_metrics`."""
    return {name: float(value) for name, value in stored.items()}


class DataSummary(Struct, frozen=True):
    """A search's dataset: where it was, a digest of its content, the size of each split, and its version."""

    path: str
    fingerprint: str
    counts: dict[str, int]
    version: int = 1


class Settings(Struct, frozen=True, kw_only=True):
    """What one call of `tune` was given. Fields that are not listed here are the options of the same names.

    Attributes:
        name: The name of the search's folder.
        trainer: The kind of trainer, with the name of a built-in model.
        trials: How many trials are planned. A grid may have fewer than were asked for.
        space: Each param's values, as text.
        dimensions: Each param's kind, and its choices or its two ends.
        logarithmic: The integer params that are on a log scale.
        steps: The step of each param that has one.
        conditions: The `when` of each param that has one. It is None in a call that could not widen a space.
        metric: The first metric, and `mode` is its mode.
        others: The further metrics, each with its mode.
        learn_from: The folders of the searches that guide this one.
        varying: The params that have more than one value.
        source: The version of sparkml, the git commit and the config's text.
        code: The text of the trainer's code, by the name of each part.
        captured: The single numbers and texts that the trainer was given at run time.
        incidental: Digests of those, and of paths and times.
        values: Digests of all else that the trainer captures.
        enclosing_run: The id of the MLflow run that was active when it was called.
        backbones: The pretrained backbones that its trials use, by the text of their choice.
        edition: The rules under which the search began, and goes on. Under edition 1, the first of two equal scores
            wins, and a model of `keras.applications` is built and stored whole by each trial. Under editions 1 and 2,
            params are plain JSON values, as `Space.as_begun` describes.
    """

    name: str
    trainer: str = "function"
    metric: str
    mode: Mode
    trials: int
    epochs: int
    scheduler: str = "none"
    seed: int = 0
    confirm: int = 0
    parallel: int | None = None
    gpus: float | None = None
    workers: int = 1
    validation: str = "inline"
    trial_memory: int | None = None
    sampler: str = "random"
    space: dict[str, str] = field(default_factory=dict)
    dimensions: dict[str, tuple[str, list[Any]]] = field(default_factory=dict)
    logarithmic: list[str] = field(default_factory=list)
    steps: dict[str, int | float] = field(default_factory=dict)
    conditions: dict[str, dict[str, list[Any]]] | None = None
    others: tuple[Objective, ...] = ()
    gates: tuple[Gate, ...] = ()
    folds: int | None = None
    learn_from: list[str] = field(default_factory=list)
    source: dict[str, str] = field(default_factory=dict)
    varying: list[str] = field(default_factory=list)
    data: DataSummary | None = None
    code: dict[str, str] = field(default_factory=dict)
    captured: dict[str, str] = field(default_factory=dict)
    incidental: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    experiment: str | None = None
    tracking_uri: str = "none"
    enclosing_run: str | None = None
    backbones: dict[str, BackbonePin] = field(default_factory=dict)
    edition: int = 1

    @property
    def goal(self) -> Goal:
        """What the call was after."""
        return Goal(self.metric, self.mode, self.edition > 1, self.others, self.gates)

    @property
    def metrics(self) -> str | list[str]:
        """The option `metric`: one name, or a list of several."""
        return [self.metric, *(each.metric for each in self.others)] if self.others else self.metric

    @property
    def modes(self) -> str | list[str]:
        """The option `mode`, in the same way."""
        return [self.mode, *(each.mode for each in self.others)] if self.others else self.mode

    def read_dimensions(self) -> dict[str, Dimension]:
        """Those of the call's space."""
        conditions = self.conditions or {}
        return {
            name: Dimension(
                kind, tuple(values), conditions.get(name, {}), name in self.logarithmic, self.steps.get(name)
            )
            for name, (kind, values) in self.dimensions.items()
        }

    def with_dimensions(self, dimensions: Mapping[str, Dimension]) -> Settings:
        """These settings, with all that they say of the space taken from these dimensions."""
        return replace(
            self,
            space={name: repr(each) for name, each in dimensions.items()},
            dimensions={name: (each.kind, list(each.values)) for name, each in dimensions.items()},
            logarithmic=[name for name, each in dimensions.items() if each.log],
            steps={name: each.step for name, each in dimensions.items() if each.step},
            conditions={name: flattened(each.when) for name, each in dimensions.items() if each.when},
            varying=[name for name, each in dimensions.items() if each.varies],
        )


class _Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The journal fills these fields in. A record of format version 1 has no checksum."""

    n: int = -1
    time: float = 0
    checksum: str | None = None


class SearchCreated(_Record, frozen=True, tag="search"):
    """The first record. `id` is random."""

    format_version: int
    id: str


class CallOpened(_Record, frozen=True, tag="opened"):
    """A call of `tune` begins. `call_id` is random, and names its mailbox."""

    settings: Settings
    call_id: str | None = field(default=None, name="turn")


class CallClosed(_Record, frozen=True, tag="closed"):
    """A call ends. `slot_seconds` says how long its slots were busy, starting and idle."""

    outcome: CallOutcome
    reason: str | None
    slot_seconds: dict[str, float] = field(default_factory=dict)


class Salvaged(_Record, frozen=True, tag="salvaged"):
    """The journal was cut back to the record before this one."""


class TrialCreated(_Record, frozen=True, tag="created"):
    """A new trial. A rerun has the trial that it `repeats`, for the last round or to train that one's `fold`."""

    trial: int
    params: dict[str, Any]
    seed: int
    repeats: int | None = None
    fold: int | None = None


class AttemptStarted(_Record, frozen=True, tag="started"):
    """An attempt begins. Whatever the trial reported after `after_epoch` no longer counts."""

    trial: int
    attempt: int
    after_epoch: int
    place: Place


class EpochReported(_Record, frozen=True, tag="reported"):
    """A trial reports. A second report of an epoch adds to the first."""

    trial: int
    epoch: int
    metrics: StoredMetrics
    checkpoint: str | None
    usage: Metrics = field(default_factory=dict)


class TrialStopping(_Record, frozen=True, tag="stopping"):
    """The scheduler has stopped a trial, it has reached the target, or it cannot meet a gate."""

    trial: int


class CheckpointAdopted(_Record, frozen=True, tag="adopted"):
    """A trial goes on from the checkpoint that `donor` had at this epoch, with new params."""

    trial: int
    epoch: int
    donor: int
    checkpoint: str
    params: dict[str, Any]


class AttemptLost(_Record, frozen=True, tag="lost"):
    """An attempt was lost with its slot."""

    trial: int
    reason: str


class TrialEnded(_Record, frozen=True, tag="ended"):
    """A trial ends. `lacks_only_the_metric` marks one that trained to its end, but never gave the search's metric."""

    trial: int
    state: FinalState
    error: str | None = None
    cause: Cause | None = None
    traceback: str | None = None
    returned: StoredMetrics = field(default_factory=dict)
    model: str | None = None
    usage: Metrics = field(default_factory=dict)
    lacks_only_the_metric: bool = False


class TrialRetried(_Record, frozen=True, tag="retried"):
    """A failed trial waits to run again. `pinned` are checkpoints that it cannot go on from, and that stay."""

    trial: int
    after_epoch: int = 0
    pinned: tuple[str, ...] = field(default=(), name="set_by")


class TrialExtended(_Record, frozen=True, tag="extended"):
    """A trial that had ended well waits to train on."""

    trial: int


class CheckpointsDropped(_Record, frozen=True, tag="dropped"):
    """A salvage found these checkpoints missing or damaged."""

    trial: int
    checkpoints: list[str]


TrialRecord = (
    AttemptStarted
    | EpochReported
    | TrialStopping
    | CheckpointAdopted
    | AttemptLost
    | TrialEnded
    | TrialRetried
    | TrialExtended
    | CheckpointsDropped
)
Record = SearchCreated | CallOpened | CallClosed | Salvaged | TrialCreated | TrialRecord


def _param_values(record: Record) -> dict[str, Any]:
    """What a record holds of each param: its value in a trial, or the list of its values in a space."""
    if isinstance(record, CallOpened):
        return {name: values for name, (_, values) in record.settings.dimensions.items()}
    return record.params if isinstance(record, TrialCreated | CheckpointAdopted) else {}


def _with_param_values(record: Record, values: dict[str, Any]) -> Record:
    """The record, with these in place of its `_param_values`."""
    if isinstance(record, CallOpened):
        dimensions = {name: (kind, values[name]) for name, (kind, _) in record.settings.dimensions.items()}
        return replace(record, settings=replace(record.settings, dimensions=dimensions))
    return replace(record, params=values) if isinstance(record, TrialCreated | CheckpointAdopted) else record


def encode(record: Record) -> dict[str, Any]:
    """A record as JSON values, without its checksum.

    Params are written as plain JSON, which any reader understands. Where that loses something, the key `exact` has
    them again, tagged.
    """
    values = _param_values(record)
    plain = flattened(values)
    fields = msgspec.to_builtins(_with_param_values(record, plain))
    fields.pop("checksum", None)
    if plain != values:
        fields["exact"] = to_tagged(values)
    return {"n": record.n, "time": record.time, **fields}


def decode(fields: Any) -> Record:
    """The record that these JSON values stand for.

    Raises:
        ValueError: If they are no record.
    """
    record: Record = msgspec.convert(fields, Record)
    if "exact" in fields:
        exact = from_tagged(fields["exact"])
        if flattened(exact) != _param_values(record):
            raise ValueError("its exact params are not its plain ones")
        record = _with_param_values(record, exact)
    # Format version 1 has a failure's cause in its words alone.
    if isinstance(record, TrialEnded) and record.checksum is None and (record.error or "").startswith("Out of"):
        return replace(record, cause=Cause.OUT_OF_MEMORY)
    return record
