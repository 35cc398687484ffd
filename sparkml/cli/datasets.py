"""What the commands say of a dataset, and of pruning one."""

from __future__ import annotations

import json
import os
import shlex
import sys
from dataclasses import asdict
from typing import Any

import pyarrow.compute as pc
import typer

from sparkml.dataset import versions
from sparkml.dataset.dataset import Dataset
from sparkml.errors import some
from sparkml.handles import inside
from sparkml.logs import plural
from sparkml.preprocess.pruning import Pruning, prune
from sparkml.storage import locate

_PROBLEMS = 5  # the rejected and the ignored files that are shown


def near(path: str) -> str:
    """A path as it would be typed here."""
    return shlex.quote(path.removeprefix(os.getcwd() + os.sep))


def plain(data: Dataset) -> dict[str, Any]:
    """A dataset, for JSON."""
    stored, manifest = inside(data), inside(data).manifest
    fields = {key: getattr(data, key) for key in ("path", "version", "shape", "label_kind", "classes", "counts")}
    sizes = {key: stored.table_length(key) for key in ("rejected", "ignored", "duplicates")}
    history = {
        "changes": manifest.changes and asdict(manifest.changes),
        "earlier_versions": versions.earlier(stored.folder, manifest),
    }
    return {
        **fields,
        "encoding": manifest.encoding,
        "pixel_range": manifest.rendering and manifest.rendering.pixel_range,
        **sizes,
        **history,
    }


def lines_about(data: Dataset) -> list[str]:
    """A dataset, for a terminal."""
    stored, manifest = inside(data), inside(data).manifest
    size = sum(shard.bytes for shard in manifest.shards) / 1e6
    labels = f"{plural(len(data.classes), 'class')}: {some(data.classes, 12)}" if data.classes else data.label_kind
    lines = [
        f"Dataset {near(data.path)}",
        f"  images      {' x '.join(map(str, data.shape))}, {manifest.encoding}",
        f"  shards      {len(manifest.shards):,}, with {size:,.1f} MB in all",
        f"  splits      {', '.join(f'{name} {count:,}' for name, count in data.counts.items())}",
        f"  labels      {labels or 'none'}",
    ]
    if manifest.rendering and manifest.rendering.pixel_range:
        lines.append(f"  pixels      range {manifest.rendering.range_text}")
    if manifest.changes:
        lines.append(f"  version     {data.version}: {manifest.changes}")
    if earlier := versions.earlier(stored.folder, manifest):
        lines.append(f"  earlier     {some(earlier[::-1], 12)}")
    if manifest.columns:
        lines.append(f"  columns     {some(manifest.columns, 20)}")
    for title in ("rejected", "ignored"):
        if count := stored.table_length(title):
            first = next(stored.table_in_parts(title))[:_PROBLEMS].to_pylist()
            lines += [f"  {title:<11} {count:,}", *(f"    {row['id']}: {row['reason']}" for row in first)]
    if stored.table_length("duplicates"):
        sets, conflicts, last_conflict = 0, 0, -1
        for twins in stored.table_in_parts("duplicates"):  # in the order of their sets, which count from 0
            sets = twins["group"][-1].as_py() + 1
            found = (
                twins["group"].filter(pc.and_(twins["conflict"], pc.greater(twins["group"], last_conflict))).unique()
            )
            conflicts, last_conflict = conflicts + len(found), found[-1].as_py() if len(found) else last_conflict
        lines.append(f"  duplicates  {plural(sets, 'set')} of identical files, {conflicts:,} with conflicting labels")
    return lines


def run_prune(path: str, keep: int, *, dry_run: bool, yes: bool, as_json: bool) -> None:
    """`sparkml prune`. The arguments are its flags."""
    is_done = False

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    def agree(plan: Pruning) -> bool:
        nonlocal is_done
        if not plan.files:
            say(f"{near(plan.path)} has nothing to prune. Its versions are: {some(plan.kept, 12)}.")
            return False
        going = f"removes {'version' if len(plan.removed) == 1 else 'versions'} {some(plan.removed, 12)}, and "
        say(
            f"Pruning {near(plan.path)} {going if plan.removed else ''}frees {_size(plan.bytes)} in "
            f"{plural(plan.files, 'file')}. It keeps: {some(plan.kept, 12)}."
        )
        if plan.removed:
            say("A search that began on a removed version can no longer go on.")
        is_done = not dry_run and (yes or not sys.stdin.isatty() or typer.confirm("Go on?", err=True))
        return is_done

    plan = prune(locate(path), keep, agree)
    if plan.files:
        say("Done." if is_done else "Nothing was deleted.")
    if as_json:
        print(json.dumps({**asdict(plan), "done": is_done}, indent=1))


def _size(size: int) -> str:
    unit, name = next((each for each in ((10**9, "GB"), (10**6, "MB")) if size >= each[0]), (1000, "kB"))
    return f"{size / unit:,.1f} {name}"
