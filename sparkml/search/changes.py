"""How the settings of two calls of `tune` differ, in the ways that keep their scores from being compared.

Only the keys named here count. So a setting that a later sparkml adds never makes an older search look different.
"""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from enum import Enum, auto

from sparkml.errors import some
from sparkml.search.records import DataSummary, Settings
from sparkml.search.widening import narrowed
from sparkml.shipping.captured import changed_names

_MOST_DIFF_LINES = 40


class Subject(Enum):
    """What has changed."""

    GOAL = auto()  # the metric or the mode
    GATES = auto()  # scores stay comparable, but earlier trials were stopped by other limits
    SPACE = auto()
    DATA = auto()
    TRAINER = auto()  # its code, or a value that it captures
    INCIDENTAL = auto()  # a single number, text, path or time that the program works out as it runs


@dataclass(frozen=True)
class Change:
    """One difference between two calls.

    Attributes:
        subject: What has changed.
        summary: That, in a line.
        details: The lines of a diff, for a change of code.
    """

    subject: Subject
    summary: str
    details: tuple[str, ...] = ()


def changes_between(old: Settings, new: Settings) -> list[Change]:
    """All that differs between the settings of an earlier call and a later one."""
    changes = []
    for option, before, now in (("metric", old.metrics, new.metrics), ("mode", old.modes, new.modes)):
        if before != now:
            changes.append(Change(Subject.GOAL, f"{option} was {before!r}, and is now {now!r}"))
    if set(old.gates) != set(new.gates):
        changes.append(Change(Subject.GATES, "the gates have changed"))
    changes += _changes_of_space(old, new)
    # A dataset is known by its content, so it may be moved or copied.
    if (old.data and old.data.fingerprint) != (new.data and new.data.fingerprint):
        changes.append(Change(Subject.DATA, f"the dataset was {_dataset(old.data)}, and is now {_dataset(new.data)}"))
    for name in old.backbones.keys() & new.backbones.keys():
        if old.backbones[name].digest != new.backbones[name].digest:
            changes.append(Change(Subject.TRAINER, f"the files of the backbone {name} have changed"))
    if _code_lines(old) != _code_lines(new):
        changes.append(Change(Subject.TRAINER, "the trainer's code has changed", _diff(old, new)))

    values = [*changed_names(old.values, new.values), *_became_incidental(old, new), *_became_incidental(new, old)]
    incidental = [*changed_names(old.captured, new.captured), *changed_names(old.incidental, new.incidental)]
    for subject, names in ((Subject.TRAINER, values), (Subject.INCIDENTAL, incidental)):
        if names:
            changes.append(Change(subject, f"the trainer uses other values of {some(dict.fromkeys(names), 20)}"))
    return changes


def _changes_of_space(old: Settings, new: Settings) -> list[Change]:
    """A range that is wider, or a choice that is added, leaves all earlier trials comparable, and so is no change."""
    compared = new.space
    if old.space != new.space and new.conditions is not None:
        compared = {name: repr(each) for name, each in narrowed(new.read_dimensions(), old.read_dimensions()).items()}
    changes = []
    for name in old.space | new.space:
        before, now = old.space.get(name, "absent"), new.space.get(name, "absent")
        if before != now and before != compared.get(name, "absent"):
            changes.append(Change(Subject.SPACE, f"space[{name!r}] was {before}, and is now {now}"))
    return changes


def _became_incidental(old: Settings, new: Settings) -> list[str]:
    """The names of the values that were a list or an object, and are now a single number, text or None."""
    return sorted((old.values.keys() - new.values.keys()) & new.incidental.keys())


def _dataset(data: DataSummary | None) -> str:
    return f"{data.path} (version {data.version}, content {data.fingerprint[:8]})" if data else "none"


def _code_lines(settings: Settings) -> list[str]:
    """Without the names of the modules, so that a file may be renamed."""
    return [settings.trainer, *(line for text in sorted(settings.code.values()) for line in text.splitlines())]


def _diff(old: Settings, new: Settings) -> tuple[str, ...]:
    lines = difflib.unified_diff(_code_lines(old), _code_lines(new), lineterm="", n=1)
    return tuple(line for line in lines if line[:2] not in ("--", "++", "@@"))[:_MOST_DIFF_LINES]
