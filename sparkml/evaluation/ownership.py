"""The ledgers of an evaluation's folder and of a file of predictions.

The first release wrote no ledgers. Its files are known by how they begin, which is as sparkml alone begins them.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

import pyarrow as pa
from pyarrow import parquet

from sparkml.storage import Location
from sparkml.storage.ledger import File, Ledger

REPORT, METRICS = "evaluation.html", "metrics.csv"
_METRICS_HEADER = b"slice,metric,value,low,high,count,uncertain"
_REPORT_TITLE = b"<title>Evaluation of "
_ANSWER_COLUMNS = ["id", "prediction", "probabilities", "error"]


def evaluation_ledger(folder: Location) -> Ledger:
    """The ledger of an evaluation's folder.

    Raises:
        SparkMLError: If writing the evaluation would replace, or sit among, files that are not ours.
    """
    ledger = Ledger.read(folder, "evaluation")
    has_our_files = _head(folder / METRICS).startswith(_METRICS_HEADER) and _REPORT_TITLE in _head(folder / REPORT)
    if has_our_files and not ledger.is_stored:
        ledger.adopt([File.like(name, folder / name) for name in (REPORT, METRICS)])
    ledger.require_folder("an evaluation")
    ledger.require_free([REPORT, METRICS])
    return ledger


def predictions_ledger(target: Location) -> Ledger:
    """The ledger of a file of predictions. Many such files may share a folder, so each has its own.

    Raises:
        SparkMLError: If the file exists and is not ours.
    """
    ledger = Ledger.read(target.parent, f"predictions-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}")
    entry = target.stat()
    if entry and not entry.is_folder:
        # An empty file, such as `tempfile` makes to reserve a name, holds nothing that could be lost.
        is_empty = not entry.size
        if is_empty or (not ledger.is_stored and _columns(target)[:4] == _ANSWER_COLUMNS):
            ledger.adopt([File.like(target.name, target)])
    ledger.require_free([target.name])
    return ledger


def _head(path: Location) -> bytes:
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), path.open() as file:
        return file.read(4096)
    return b""


def _columns(path: Location) -> list[str]:
    if path.name.lower().endswith(".csv"):
        return _head(path).partition(b"\r\n")[0].decode(errors="replace").split(",")
    with suppress(pa.ArrowInvalid), path.open() as file:
        return parquet.read_schema(file).names
    return []
