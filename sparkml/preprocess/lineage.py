"""Works out which of a source's images are which of a dataset's, so that each keeps its split and its shard.

The first of these that is true of an image decides:

1. An old image has its id and its pixels. It is that one.
2. An old image that is gone has its pixels. It is that one, renamed.
3. Any image that the dataset has ever had has its pixels. It is new, and joins that one's split.
4. An old image that is gone has its id. It is that one, changed.
5. A removed image had its id, or was in its group. It is new, and takes that one's split.

`splitting` places the rest, and joins them to the groups that are still there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset.manifest import Changes
from sparkml.preprocess import hashing
from sparkml.preprocess.catalog import DEPARTED, HOME
from sparkml.preprocess.items import IDENTITY
from sparkml.preprocess.marks import FACTS, GROUP_HASH, LABEL_HASH
from sparkml.preprocess.parts import joined
from sparkml.preprocess.regrouping import lookup, side_by_side
from sparkml.preprocess.rows import Rows, has, with_columns
from sparkml.preprocess.splitting import KEPT

IS_STALE = "is_stale"  # whether an image's record or its entry in the catalog may have to be written again
_WAS = "was:"  # starts the name of each column of the old image
_COMPARED = ("id", "pixels", LABEL_HASH, FACTS, "signature", "digest")
_OLD = [_WAS + name for name in (*_COMPARED, GROUP_HASH, "split", HOME)]
_KINDS = {"changed": "pixels", "relabelled": LABEL_HASH, "renamed": "id", "edited": FACTS}  # and what differs
_Key = Callable[[pa.Table, str], np.ndarray]  # of a table, and of what its columns' names start with


@dataclass(frozen=True)
class Lineage:
    """What an update has found.

    Attributes:
        items: The source's images, with KEPT, HOME and IS_STALE. The first two are null where nothing decides them.
        departures: The images that are removed or replaced now, with the columns DEPARTED.
        changes: The summary.
    """

    items: Rows
    departures: Rows
    changes: Changes


def trace(items: Rows, entries: Rows, departed: Rows, new_classes: list[str]) -> Lineage:
    """Compares a source with a dataset.

    Args:
        items: The source's decoded images, with their marks.
        entries: The dataset's catalog.
        departed: The images that earlier updates took out of it.
        new_classes: For the summary.
    """
    old = entries.select(*(name.removeprefix(_WAS) for name in _OLD)).map(lambda table: table.rename_columns(_OLD))
    same, strangers, missing = _paired(items, old, _id_and_pixels)
    renamed, strangers, missing = _paired(strangers, missing, _pixels)
    ever_had = entries.select("pixels", "split").plus(departed.select("pixels", "split"))
    new, paired = _with_kept(strangers, ever_had, "pixels"), same.plus(renamed)
    if IDENTITY not in items.names:  # else an id only says where a row stood
        twins = new.where(has(KEPT))
        changed, strangers, missing = _paired(new.unless(has(KEPT)), missing, _id)
        new, paired = twins.plus(_with_kept(strangers, departed, "id")), paired.plus(changed.drop(KEPT))
    replaced = paired.where(lambda table: pc.not_equal(table["pixels"], table[_WAS + "pixels"]))
    departures = missing.plus(replaced.select(*_OLD)).map(_as_departed).stored()
    new = _with_kept(new, departures.plus(departed), GROUP_HASH).stored()

    counts = sum(map(Counter, paired.ask(_count_changes)), Counter())
    kinds = {kind: counts[kind] for kind in _KINDS}
    changes = Changes(new.count(), missing.count(), **kinds, new_classes=new_classes)
    new = new.with_column(IS_STALE, lambda table: np.ones(len(table), bool))
    return Lineage(paired.map(_as_successors).plus(new), departures, changes)


def _id(table: pa.Table, prefix: str) -> np.ndarray:
    return hashing.of_text(table[prefix + "id"])


def _pixels(table: pa.Table, prefix: str) -> np.ndarray:
    return table[prefix + "pixels"].to_numpy()


def _id_and_pixels(table: pa.Table, prefix: str) -> np.ndarray:
    return hashing.mixed(_id(table, prefix), _pixels(table, prefix))


def _paired(new: Rows, old: Rows, key: _Key) -> tuple[Rows, Rows, Rows]:
    """Pairs images that have the same key, one to one. It returns the pairs, and the new and old ones left."""

    def column(prefix: str, table: pa.Table) -> pa.ChunkedArray:
        return pa.chunked_array([key(table, prefix)])

    def step(news: pa.Table, olds: pa.Table) -> pa.Table:
        places = pc.index_in(_told_apart(key, news, ""), _told_apart(key, olds, _WAS))
        is_left = np.ones(len(olds), bool)
        is_left[places.drop_null().to_numpy()] = False
        partners = {name: olds[name].combine_chunks().take(places) for name in _OLD}
        return joined([with_columns(news, partners), olds.filter(pa.array(is_left))])

    both = side_by_side(new, old, (partial(column, ""), partial(column, _WAS)), step).stored()
    is_old, is_new = has(_WAS + "id"), has("id")
    pairs = both.where(is_old).where(is_new)
    return pairs, both.unless(is_old).drop(*_OLD).stored(), both.unless(is_new).select(*_OLD).stored()


def _told_apart(key: _Key, table: pa.Table, prefix: str) -> pa.Array:
    """The keys, changed so that the second image with a key matches only the second, and so on."""
    keys = key(table, prefix)
    order = np.argsort(keys)
    if (np.diff(keys[order]) == 0).any():
        order = pc.sort_indices(
            pa.table({"key": keys, "id": table[prefix + "id"]}), [("key", "ascending"), ("id", "ascending")]
        ).to_numpy()
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return pa.array(hashing.mixed(keys, repeats))


def _with_kept(new: Rows, earlier: Rows, key: str) -> Rows:
    """An image that has no KEPT yet takes the split of an earlier one that has the same value in the column `key`."""

    def step(table: pa.Table) -> pa.Table:
        kept = pc.coalesce(table[KEPT], table["split"]) if KEPT in table.column_names else table["split"]
        return with_columns(table.drop_columns(["split"]), {KEPT: kept})

    return lookup(new.stored(), earlier.select(key, "split"), key).map(step)


def _as_departed(old: pa.Table) -> pa.Table:
    return pa.table([old[_WAS + name] for name in DEPARTED.names], schema=DEPARTED)


def _differs(pairs: pa.Table, name: str, *, if_unknown: bool) -> np.ndarray:
    return pc.not_equal(pairs[name], pairs[_WAS + name]).fill_null(if_unknown).to_numpy(zero_copy_only=False)


def _count_changes(pairs: pa.Table) -> dict[str, int]:
    counts, is_counted = {}, np.zeros(len(pairs), bool)
    for kind, name in _KINDS.items():
        differs = _differs(pairs, name, if_unknown=False)
        counts[kind] = int((differs & ~is_counted).sum())
        is_counted |= differs
    return counts


def _as_successors(pairs: pa.Table) -> pa.Table:
    is_stale = np.any([_differs(pairs, name, if_unknown=True) for name in _COMPARED], axis=0)
    inherited = {KEPT: pairs[_WAS + "split"], HOME: pairs[_WAS + HOME], IS_STALE: is_stale}
    return with_columns(pairs.drop_columns(_OLD), inherited)
