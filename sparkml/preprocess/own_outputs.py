"""Finds sparkml's own outputs among the files of a source, so that they are never read as its images."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset import manifest as manifests
from sparkml.dataset import ownership, petastorm
from sparkml.errors import SparkMLError, some
from sparkml.logs import log
from sparkml.preprocess.formats import IMAGE_ENDINGS, ends_with
from sparkml.preprocess.items import REASONS, as_id
from sparkml.preprocess.rows import Rows
from sparkml.search import journal
from sparkml.storage import Location, ledger
from sparkml.storage.ledger import Ledger
from sparkml.tfrecord import parts

_SIGNS = r"(^|/)(manifest\.json|_sparkml\.json|mlflow\.db|journal/[0-9]{10}\.jsonl|\.sparkml/[^/]+)$"
_LOOSE_ENDINGS = (*IMAGE_ENDINGS, ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".parquet")


class _Output(NamedTuple):
    path: str  # below the source. A folder's ends in `/`.
    what: str
    is_export: bool = False  # it was written to be read, and so may be the source itself


def without_own_outputs(root: Location, files: Rows) -> tuple[Rows, Rows]:
    """The files that are no part of an output, and a reason for each output that is left out.

    Raises:
        SparkMLError: If the source is itself a search.
    """
    signs = files.where(lambda table: pc.match_substring_regex(table["id"], _SIGNS)).collect()["path"].to_pylist()
    outputs = list(dict.fromkeys(output for path in signs for output in _shown_by(root, os.fsdecode(path))))
    if _Output("", "a search") in outputs:
        raise SparkMLError(f"{root} is a search, and not a source of images. Give the images that it was trained on.")
    outputs = [output for output in outputs if output.path]
    if outputs and not _without(files, outputs).count(lambda table: ends_with(table["id"], _LOOSE_ENDINGS)):
        outputs = [output for output in outputs if not output.is_export]
    names = [as_id(output.path) for output in outputs]
    if names:
        log.warning(f"Left out sparkml's own outputs inside {root}: {some(names)}.")
    left_out = pa.table([names, [f"it is {output.what}, written by sparkml" for output in outputs]], schema=REASONS)
    return _without(files, outputs) if outputs else files, Rows.of(files.workspace, left_out)


def _without(files: Rows, outputs: list[_Output]) -> Rows:
    def step(table: pa.Table) -> pa.Table:
        for output in outputs:
            matches = pc.starts_with if output.path.endswith("/") else pc.equal
            table = table.filter(pc.invert(matches(table["id"], as_id(output.path))))
        return table

    return files.map(step)


def _shown_by(root: Location, path: str) -> Iterator[_Output]:
    """The outputs that this file is the manifest, the journal or the ledger of. Its name alone shows nothing."""
    folder, _, name = path.rpartition("/")
    outer, _, folder_name = folder.rpartition("/")
    inside, beside = (f"{each}/" if each else "" for each in (folder, outer))
    with suppress(SparkMLError, OSError):
        if folder_name == ledger.FOLDER:
            if f"{ledger.FOLDER}/{name}" == journal.LENGTH:
                yield _Output(beside, "a search")
            else:
                yield from _listed_by(Ledger.read(root / beside, name.removesuffix(".json")), beside)
        elif name == manifests.NAME:
            manifests.Manifest.read(root / folder)
            yield _Output(inside, "a dataset")
        elif name == petastorm.MARK and petastorm.read_mark(root / folder):
            yield _Output(inside, "a folder of Petastorm stores", is_export=True)
        elif name == "mlflow.db" and (root / f"{inside}mlruns").exists():
            yield _Output(f"{inside}mlruns/", "MLflow's folder of artifacts")
        elif folder_name == journal.FOLDER and any(journal.sound_records(root / path)):
            yield _Output(beside, "a search")


def _listed_by(found: Ledger, folder: str) -> Iterator[_Output]:
    if found.name == ownership.LEDGER:
        yield _Output(folder, "a dataset")
    elif found.name == parts.LEDGER:
        yield _Output(folder, "a folder of TFRecords", is_export=True)
        yield from (_Output(folder + file.name, "left from an interrupted write") for file in found.spare)
    elif found.name.startswith("predictions-"):
        yield from (_Output(folder + file.name, "a file of predictions") for file in found.files)
