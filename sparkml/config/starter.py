"""`sparkml init`: looks at the user's images, and writes a config and a model that suit them."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2
import pyarrow as pa

from sparkml.config.schema import schema_text
from sparkml.errors import SparkMLError, some
from sparkml.labels import CLASS, MULTILABEL, NUMBER
from sparkml.logs import plural, quietly
from sparkml.preprocess.items import Reader
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.plan import make_plan
from sparkml.preprocess.sources import open_source
from sparkml.preprocess.workspace import Step, Workspace
from sparkml.storage import locate

_CONFIG, _MODEL, _SCHEMA = "sparkml.yaml", "model.py", "sparkml.schema.json"
# The kinds of label that the templates have a model for.
_KERAS_KINDS, _ESTIMATOR_KINDS = (CLASS, MULTILABEL, NUMBER), (CLASS,)
_LARGEST_SIDE = 96  # a first search should end in minutes, even without a GPU


class _InProcess(Workspace):
    """Only reading is needed, and for most sources that is over before Spark would have started."""

    def chunks(self, table: pa.Table, fewest: int = 0, most: int = 0) -> list[pa.Table]:
        return [table]

    def map(self, title: str, step: Step, inputs: Sequence[pa.Table]) -> list[pa.Table]:
        return [step(each) for each in inputs]


def write_starter(source: str, estimator: bool) -> str:
    """Writes a config and a model file for a source into the working folder. Returns what to tell the user."""
    if taken := [name for name in (_CONFIG, _MODEL) if os.path.lexists(name)]:
        raise SparkMLError(
            f"This folder already has {' and '.join(taken)}. Move that away, or run init in another folder."
        )
    with tempfile.TemporaryDirectory(prefix="sparkml-init-") as scratch:
        workspace, options = _InProcess(locate(scratch), None), DatasetOptions.check({})
        listing = open_source(source, options, workspace).read()
        if not listing.items["problem"].null_count:
            raise SparkMLError(f"There are no images in {source}. Give a folder of class folders, such as cat/1.jpg.")
        kind = listing.label_kind
        if kind is None or kind not in (_ESTIMATOR_KINDS if estimator else _KERAS_KINDS):
            found = f"{kind.name} labels" if kind else "no labels"
            raise SparkMLError(
                f"{source} has {found}, and init has no such model. Put each class in a folder, or write your own."
            )
        with quietly(warnings_too=True):
            plan = make_plan(listing, options, Reader(listing.root, workspace.temporary), None, None)
    count, geometry = len(plan.items), plan.geometry
    sizes = Counter(plan.items["label"].to_pylist()).values() if kind is CLASS else [1]
    seen = plural(count, "image") + (f" in {plural(len(plan.classes), 'class')}" if plan.classes else "")
    values = {
        "source": json.dumps(source, ensure_ascii=False),
        "name": re.sub(r"[^\w-]+", "_", Path(locate(source).name).stem) or "images",
        "seen": seen,
        "size": _LARGEST_SIDE
        if max(geometry.height, geometry.width) > _LARGEST_SIDE
        else f"{geometry.height}x{geometry.width}",
        "kind": kind.name,
        "is_unbalanced": max(sizes) > 3 * min(sizes),
        "is_photo": geometry.channels == 3 and geometry.height > 32,
        "batch_size": 32 if count < 5000 else 64,
        "estimator": estimator,
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("sparkml"), trim_blocks=True, keep_trailing_newline=True)
    for name, template in ((_CONFIG, "config"), (_MODEL, "estimator" if estimator else "keras")):
        Path(name).write_text(templates.get_template(f"starter_{template}.txt").render(values), "utf-8")
    written = f"{_CONFIG} and {_MODEL}"
    if not os.path.lexists(_SCHEMA):
        Path(_SCHEMA).write_text(schema_text())
        written = f"{_CONFIG}, {_MODEL} and {_SCHEMA}"
    names = f": {some(plan.classes, 8)}" if plan.classes else ""
    return f"Found {seen}{names}.\nWrote {written}. Next, run: sparkml run {_CONFIG}"
