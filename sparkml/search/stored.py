"""The checkpoints and models in a search's folder. Each is a folder with a ledger, kept in its trial's folder."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress
from pathlib import Path

from sparkml.errors import SparkMLError
from sparkml.storage import Local, Location
from sparkml.storage.ledger import File, Ledger

TRIALS, CHECKPOINTS, MODEL = "trials", "checkpoints", "model"
WAY_ON = (
    'Restore it from a copy, or run the same tune or train with resume="salvage", and the trial goes on from its '
    "last sound checkpoint."
)
_PLACEHOLDER = ".empty"  # object stores have no empty folders


def _parts(path: str) -> tuple[str, str]:
    """Splits `trials/trial-007/checkpoints/x` into the trial's folder and the rest."""
    top, trial, rest = path.split("/", 2)
    return f"{top}/{trial}", rest


def new_checkpoint_path(trial_folder: str, epoch: int, attempt: int) -> str:
    """A path that nothing else can have taken."""
    return f"{trial_folder}/{CHECKPOINTS}/epoch-{epoch}-attempt-{attempt}-{uuid.uuid4().hex[:8]}"


def ledger_of(search: Location, path: str, *, is_version_1: bool = False) -> Ledger:
    """The ledger of a checkpoint or a model. It is empty once that has been deleted.

    Args:
        search: The search's folder.
        path: As the journal has it.
        is_version_1: Whether format version 1 stored it. That has no ledgers: its journal vouches for whole folders.
    """
    trial_folder, below = _parts(path)
    ledger = Ledger.read(search / trial_folder, below.rpartition("/")[2])
    if is_version_1 and not ledger.is_stored:
        ledger.adopt(File(f"{below}/{name}") for name in (search / path).files_below())
    return ledger


def paths_with_ledgers(search: Location, trial_folder: str) -> list[str]:
    """All that a trial has stored, with any checkpoint that a killed attempt never got to report."""
    names = Ledger.names_in(search / trial_folder)
    return [f"{trial_folder}/{name if name.startswith(MODEL) else f'{CHECKPOINTS}/{name}'}" for name in names]


def store_checkpoint(source: Path, search: Location, path: str) -> None:
    """Copies a local file or folder to a path from `new_checkpoint_path`."""
    trial_folder, below = _parts(path)
    _copy_in(_sources(source), Ledger(search / trial_folder, below.rpartition("/")[2]), below)


def store_model(source: Path, search: Location, trial_folder: str, *, replaces_version_1: bool) -> str:
    """Copies a local folder in as a trial's model, in place of any earlier one. Returns its path.

    Where a file that is not ours is in the way, the model gets a folder of another name.
    """
    sources, name = _sources(source), MODEL
    names = [f"{MODEL}/{each}" for each in sources]
    ledger = ledger_of(search, f"{trial_folder}/{MODEL}")
    if replaces_version_1 and not ledger.is_stored:
        ledger.adopt(map(File, names))
    if ledger.foreign(names):
        name = f"{MODEL}-{uuid.uuid4().hex[:8]}"
        ledger = Ledger(search / trial_folder, name)
    elif ledger.files:
        ledger.remove()
    _copy_in(sources, ledger, name)
    return f"{trial_folder}/{name}"


def _sources(source: Path) -> dict[str, Local | None]:
    """The files to copy, by their names in the copy."""
    if not source.is_dir():
        return {source.name: Local(str(source))}
    folder = Local(os.fspath(source))
    return {name: folder / name for name in folder.files_below()} or {_PLACEHOLDER: None}


def _copy_in(sources: dict[str, Local | None], ledger: Ledger, below: str) -> None:
    files = [
        File.like(f"{below}/{name}", source) if source else File.holding(f"{below}/{name}", b"")
        for name, source in sources.items()
    ]
    ledger.commit(files)  # the journal says when the copy is whole
    try:
        for file, source in zip(files, sources.values(), strict=True):
            if source:
                source.copy_to(ledger.folder / file.name)
            else:
                (ledger.folder / file.name).write(b"")
    except OSError:
        with suppress(OSError):  # on a full disk, half a copy takes room that the journal needs
            ledger.remove(check=False)
        raise


def fault_in_copy(search: Location, path: str, copy: Path) -> str | None:
    """A sentence on the first file of a checkpoint whose local copy is not what was stored."""
    ledger, below = ledger_of(search, path), _parts(path)[1]
    for file in ledger.files:
        if fault := file.fault(Local(str(copy)) / file.name.removeprefix(f"{below}/")):
            return f"{ledger.folder / file.name} {fault}."
    return None


def faults(search: Location, path: str, *, read: bool) -> list[str]:
    """A sentence on each missing or damaged file of a checkpoint or a model. Without `read`, only sizes count."""
    try:
        ledger = ledger_of(search, path)
    except SparkMLError as damaged:
        return [str(damaged)]
    if ledger.is_stored:
        return ledger.faults(read=read)
    return [] if (search / path).names() else [f"{search / path} is missing."]
