"""How the settings of two calls of `tune` differ, in the ways that keep their scores from being compared.

Only the keys named here count. So a setting that a later sparkml adds never makes an older search look different.
"""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sparkml.errors import some
from sparkml.shipping.captured import changed_names

Settings = dict[str, Any]
_MOST_DIFF_LINES = 40


class Subject(Enum):
    """What has changed."""

    GOAL = auto()  # the metric or the mode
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
    for key in ("metric", "mode"):
        if old[key] != new[key]:
            changes.append(Change(Subject.GOAL, f"{key} was {old[key]!r}, and is now {new[key]!r}"))
    for name in {**old["space"], **new["space"]}:
        before, now = old["space"].get(name, "absent"), new["space"].get(name, "absent")
        if before != now:
            changes.append(Change(Subject.SPACE, f"space[{name!r}] was {before}, and is now {now}"))
    # A dataset is known by its content, so it may be moved or copied.
    if (old["data"] or {}).get("fingerprint") != (new["data"] or {}).get("fingerprint"):
        changes.append(Change(Subject.DATA, f"the dataset was {_dataset(old)}, and is now {_dataset(new)}"))
    if _code_lines(old) != _code_lines(new):
        changes.append(Change(Subject.TRAINER, "the trainer's code has changed", _diff(old, new)))
    for subject, keys in ((Subject.TRAINER, ["values"]), (Subject.INCIDENTAL, ["captured", "incidental"])):
        names = {name: None for key in keys for name in changed_names(old.get(key, {}), new.get(key, {}))}
        if subject is Subject.TRAINER:
            names |= dict.fromkeys([*_became_incidental(old, new), *_became_incidental(new, old)])
        if names:
            changes.append(Change(subject, f"the trainer uses other values of {some(names, 20)}"))
    return changes


def _became_incidental(old: Settings, new: Settings) -> list[str]:
    """The names of the values that were a list or an object, and are now a single number, text or None."""
    gone = old.get("values", {}).keys() - new.get("values", {}).keys()
    return sorted(gone & new.get("incidental", {}).keys())


def _dataset(settings: Settings) -> str:
    data = settings["data"]
    return f"{data['path']} (content {data['fingerprint'][:8]})" if data else "none"


def _code_lines(settings: Settings) -> list[str]:
    """Without the names of the modules, so that a file may be renamed."""
    return [settings["trainer"], *(line for text in sorted(settings["code"].values()) for line in text.splitlines())]


def _diff(old: Settings, new: Settings) -> tuple[str, ...]:
    lines = difflib.unified_diff(_code_lines(old), _code_lines(new), lineterm="", n=1)
    return tuple(line for line in lines if line[:2] not in ("--", "++", "@@"))[:_MOST_DIFF_LINES]
