"""Decides whether a call of `tune` goes on with the search that is in its folder."""

from __future__ import annotations

import difflib
from typing import Any

from sparkml.errors import SparkMLError, some
from sparkml.messages import log
from sparkml.search.state import SearchState, TrialState
from sparkml.storage import Location


def goes_on(old: SearchState, settings: dict[str, Any], force: bool, folder: Location) -> bool:
    """False where the search should start afresh, because it failed and has nothing to lose."""
    changes = differences(old.settings, settings)
    has_results = any(trial.score is not None for trial in old.trials)
    if old.outcome == "failed" and not has_results and all(trial.state != "diverged" for trial in old.trials):
        log.info(f"No trial in {folder} gave a result, so the search starts again.")
        return False
    if changes and not force:
        raise SparkMLError(
            f"{folder} holds a search that differs from this one, so their trials could not be compared.\n"
            + "\n".join(changes)
            + '\nChoose another output, pass resume="force" to go on anyway, or overwrite=True to start again.'
        )
    before = old.settings["captured"]
    if changed := [name for name, value in settings["captured"].items() if before.get(name, value) != value]:
        log.warning(f"The trainer uses variables whose values differ from last time: {', '.join(changed)}.")
    if old.settings["epochs"] != settings["epochs"] and not trials_to_extend(old, settings):
        log.warning(f"epochs was {old.settings['epochs']}. Trials that have ended are not trained further.")
    return True


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    lines = [f"  {key} was {old[key]!r}, and is now {new[key]!r}" for key in ("metric", "mode") if old[key] != new[key]]
    for name in {**old["space"], **new["space"]}:
        before, now = (each["space"].get(name, "absent") for each in (old, new))
        if before != now:
            lines.append(f"  space[{name!r}] was {before}, and is now {now}")
    # A dataset is known by its content, so it may be moved or copied.
    if (old["data"] or {}).get("fingerprint") != (new["data"] or {}).get("fingerprint"):
        lines.append(f"  the dataset was {_dataset(old['data'])}, and is now {_dataset(new['data'])}")
    before, now = (_code_lines(each) for each in (old, new))
    if before != now:
        diff = [
            line for line in difflib.unified_diff(before, now, lineterm="", n=1) if line[:2] not in ("--", "++", "@@")
        ]
        lines += ["  the trainer's code has changed:", *(f"    {line}" for line in diff[:40])]
    return lines


def _dataset(data: dict[str, Any] | None) -> str:
    return f"{data['path']} (content {data['fingerprint'][:8]})" if data else "none"


def _code_lines(settings: dict[str, Any]) -> list[str]:
    """Without the names of the modules, so that a file may be renamed."""
    return [settings["trainer"], *(line for text in sorted(settings["code"].values()) for line in text.splitlines())]


def trials_to_retry(old: SearchState, settings: dict[str, Any]) -> list[TrialState]:
    """One that ran out of memory would only do so again, unless something that bears on memory has changed."""
    failed = [trial for trial in old.everything if trial.state in ("failed", "timed_out")]
    if failed and all(old.settings[key] == settings[key] for key in ("code", "parallel", "gpus", "trial_memory")):
        hungry = [trial for trial in failed if (trial.error or "").startswith("Out of")]
        if hungry:
            names = some(trial.name for trial in hungry)
            log.warning(
                f"Not retrying {names}, which ran out of memory. Change parallel, gpus, trial_memory or the code."
            )
        return [trial for trial in failed if trial not in hungry]
    return failed


def trials_to_extend(old: SearchState, settings: dict[str, Any]) -> list[TrialState]:
    """A search's only trial has no others to be compared with, so it trains on from its last checkpoint."""
    if not settings["trials"] == len(old.trials) == 1:
        return []
    trial, is_longer = old.trials[0], settings["epochs"] > old.settings["epochs"]
    was_cut_off = trial.state == "stopped" and not trial.told_to_stop and trial.epochs < settings["epochs"]
    return [trial] if trial.is_usable and trial.checkpoints and (is_longer or was_cut_off) else []
