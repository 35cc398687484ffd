"""Decides which shard each image goes in. An old image stays in its shard, and new ones get shards of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset.manifest import Manifest, Shard
from sparkml.preprocess.catalog import HOME
from sparkml.preprocess.drafts import Recipe
from sparkml.preprocess.marks import ORDER
from sparkml.preprocess.options import in_split_order
from sparkml.preprocess.regrouping import COUNT, runs, tally
from sparkml.preprocess.rows import Rows, has

SHARD = "shard"  # the `Place.number` of an image's shard
_SHARD_BYTES, _MOST_RECORDS = 64 * 2**20, 10_000
# Small datasets still get several shards, so that several cores write them and streaming can mix them.
_SOME_SHARDS, _FEWEST_RECORDS = 16, 200
MOST_SMALL_SHARDS = 8  # that updates leave in a split. The next one merges them.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Place:
    """A shard that the dataset is to have.

    Attributes:
        number: Its value in the column SHARD.
        split: Its split.
        since: As in `Shard`.
        old: The shard of the version before whose images it has, if there is one.
    """

    number: int
    split: str
    since: int
    old: Shard | None = None


def lay_out(items: Rows, recipe: Recipe, old: Manifest | None) -> tuple[Rows, list[Place]]:
    """The items with the column SHARD, and the shards in the manifest's order. An old one may be left with no item."""
    geometry = recipe.geometry
    record_bytes = (
        geometry.height * geometry.width * geometry.channels / {"raw": 1, "png": 2, "jpeg": 8}[recipe.encoding]
    )
    version, staying, settled = old.version + 1 if old else 1, [], []
    if old:
        merged = _to_merge(items, old.shards, min(_MOST_RECORDS, _SHARD_BYTES / record_bytes))
        staying = [Place(at, each.split, each.since, each) for at, each in enumerate(old.shards) if at not in merged]
        numbers = pa.array([place.number for place in staying], pa.int64())

        def stays(table: pa.Table) -> pa.ChunkedArray:
            return pc.is_in(table[HOME], numbers)

        settled = [items.where(stays).with_column(SHARD, lambda table: table[HOME])]
        items = items.unless(stays).stored()

    first, new = len(old.shards) if old else 0, []
    lengths: list[int] = []
    for split, count in sorted(_counts(items, "split").items()):
        shards = max(math.ceil(count * record_bytes / _SHARD_BYTES), math.ceil(count / _MOST_RECORDS))
        shards = min(count, shards if old else max(shards, min(_SOME_SHARDS, math.ceil(count / _FEWEST_RECORDS))))
        new += [Place(first + len(lengths) + at, split, version) for at in range(shards)]
        lengths += [count // shards + (at < count % shards) for at in range(shards)]
    run_of = runs(items, ["split", ORDER], lengths)
    placed = items.with_column(SHARD, lambda table: first + run_of(table).astype(np.int64)).plus(*settled)

    names = in_split_order({place.split for place in (*staying, *new)})
    return placed, [place for name in names for place in _spread(name, staying, new, version)]


def _counts(items: Rows, column: str) -> dict[Any, int]:
    counted = tally(items.select(column), column).collect()
    return dict(zip(counted[column].to_pylist(), counted[COUNT].to_pylist(), strict=True))


def _to_merge(items: Rows, shards: Sequence[Shard], capacity: float) -> set[int]:
    """The indices of the small shards of earlier updates whose images are to join the new ones."""
    counts, merged = _counts(items.where(has(HOME)), HOME), set()
    for split in _counts(items.unless(has(HOME)), "split"):
        of_updates = [at for at in counts if shards[at].split == split and shards[at].since > 1]
        small = [at for at in of_updates if counts[at] < capacity / 2]
        if len(small) >= MOST_SMALL_SHARDS:
            merged.update(small)
    return merged


def _spread(split: str, old: list[Place], new: list[Place], version: int) -> list[Place]:
    """A split's shards, with the new ones spaced evenly among the old. Workers take runs of them, in this order."""
    olds, news = ([place for place in places if place.split == split] for places in (old, new))
    shift = version * _GOLDEN_RATIO % 1  # so that one update after another finds other gaps
    spots = [(at / len(olds), place) for at, place in enumerate(olds)]
    spots += [((at + shift) / len(news), place) for at, place in enumerate(news)]
    return [place for _, place in sorted(spots, key=lambda spot: spot[0])]
