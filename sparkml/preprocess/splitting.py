"""Gives every item its split. `dataset.splits` has the rule, and this applies it to more rows than one machine holds.

1. Each part counts its items in cells of those that are alike: in stratum, in group, and in what is settled for them.
2. One task sees all cells. It places the groups, and works out how many single images of a stratum each split gets.
3. The single images are sorted by their hashes, to find the hash at which each of those runs begins.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset import splits
from sparkml.dataset.splits import ALONE, FREE
from sparkml.errors import SparkMLError
from sparkml.labels import LabelKind
from sparkml.logs import log, plural
from sparkml.preprocess import hashing
from sparkml.preprocess.items import GROUP
from sparkml.preprocess.marks import GIVEN, GROUP_HASH, identity_of
from sparkml.preprocess.options import DatasetOptions, in_split_order
from sparkml.preprocess.regrouping import COUNT, distinct, lookup, runs
from sparkml.preprocess.rows import Rows, with_columns
from sparkml.preprocess.twins import TWINS

KEPT = "kept"  # in an update, the split that an image has to get because of an earlier version

# The columns of a cell. Splits are indices into `_Splits.names` here, or FREE.
_STRATUM, _HASH = "stratum", "hash"
_NODE, _LINK = "node", "link"  # its group, or else its set of twins; and its set of twins. Null where it has none.
_GIVEN, _KEPT, _CHOSEN = "given index", "kept index", "chosen index"
_CELL = [_NODE, _LINK, _STRATUM, _GIVEN, _KEPT]
_JOINS, _IS_BOUND = "joins", "is bound"  # the split of a node, and whether that overrules the source


@dataclass(frozen=True)
class _Splits:
    """The names of all splits, and the shares of those that are ours to fill."""

    names: list[str]
    shares: dict[str, float]

    @classmethod
    def of(cls, given: list[str], kept: list[str], options: DatasetOptions) -> _Splits:
        for name in given:
            if not (name.isascii() and name.replace("_", "").isalnum()):
                raise SparkMLError(f"The source has a split {name!r}. A name may only have letters, digits and `_`.")
        # The splits that the source lacks are cut from its train split, and from its images that name no split.
        shares = {name: share for name, share in options.splits.items() if name not in given and name != "train"}
        rest = 1 - sum(shares.values())
        if rest > 1e-6:
            shares = {"train": rest, **shares}
        return cls(in_split_order({*given, *kept, *options.splits, "train"}), shares)

    @property
    def of_shares(self) -> np.ndarray:
        """For each share, the index of its split."""
        return np.array([self.names.index(name) for name in self.shares])

    def indices(self, names: pa.ChunkedArray) -> np.ndarray:
        return pc.index_in(names, pa.array(self.names)).fill_null(FREE).to_numpy().astype(np.int64)


class _Solution(NamedTuple):
    singles: list[int]  # for each stratum, and in that for each share, how many single images go there
    empty: list[str]  # the splits that were asked for and got nothing
    leaks: int  # the groups that are in several splits


def with_splits(items: Rows, kind: LabelKind | None, options: DatasetOptions) -> Rows:
    """Adds the column `split` to items that have their marks, their stored labels and TWINS, and perhaps KEPT."""
    is_update = KEPT in items.names
    items = items.stored()
    kept = distinct(items, lambda table: table[KEPT]) if is_update else []
    plan = _Splits.of(distinct(items, lambda table: table[GIVEN]), kept, options)
    own_columns = items.names
    items = items.map(partial(_with_cell, plan, kind, _landmarks(items, kind), options.seed)).stored()

    nodes, answer = items.map(_cells).whole(partial(_solve, plan))
    solution = _Solution(*answer)
    items = lookup(items, nodes, _NODE).with_column(_CHOSEN, _settled).stored()
    run_of = runs(items.where(lambda table: pc.equal(table[_CHOSEN], FREE)), [_STRATUM, _HASH], solution.singles)

    def split_of(table: pa.Table) -> pa.Array:
        chosen = table[_CHOSEN].to_numpy().copy()
        singles = table.select([_STRATUM, _HASH]).filter(pa.array(chosen == FREE))
        chosen[chosen == FREE] = plan.of_shares[run_of(singles) % len(plan.shares)]
        return pa.array(plan.names).take(chosen)

    items = items.with_column("split", split_of).select(*own_columns, "split").stored()
    _warn(items, plan, solution, is_update)
    return items


def _landmarks(items: Rows, kind: LabelKind | None) -> np.ndarray:
    if kind is None:
        return np.zeros(0)

    def counted(table: pa.Table) -> pa.Table:
        values, counts = np.unique(kind.flattened(table["label"].combine_chunks()).to_numpy(), return_counts=True)
        return pa.table({"value": values, COUNT: counts})

    def of_all(table: pa.Table) -> tuple[pa.Table, list[float]]:
        return table.slice(0, 0), kind.landmarks(table["value"].to_numpy(), table[COUNT].to_numpy()).tolist()

    return np.array(items.map(counted).whole(of_all)[1])


def _with_cell(plan: _Splits, kind: LabelKind | None, landmarks: np.ndarray, seed: int, items: pa.Table) -> pa.Table:
    given = plan.indices(items[GIVEN])
    given[given == plan.names.index("train")] = FREE
    is_twin = items[TWINS].is_valid().to_numpy(zero_copy_only=False)
    links = np.zeros(len(items), np.uint64)
    links[is_twin] = hashing.of_text(items["digest"].filter(pa.array(is_twin)))
    link = pa.array(links, mask=~is_twin)
    strata = kind.strata(items["label"].combine_chunks(), landmarks) if kind else np.zeros(len(items))
    columns = {
        _NODE: pc.coalesce(items[GROUP_HASH], link),
        _LINK: link,
        _STRATUM: strata.astype(np.int64),
        _GIVEN: given,
        _KEPT: plan.indices(items[KEPT]) if KEPT in items.column_names else np.full(len(items), FREE),
        _HASH: splits.stable_hashes(items[identity_of(items.column_names)], seed, "split"),
    }
    return with_columns(items, columns)


def _cells(items: pa.Table) -> pa.Table:
    """A row for each cell, with its COUNT and its least hash."""
    cells = items.select([*_CELL, _HASH])
    cells = cells.take(np.argsort(cells[_HASH].to_numpy()))
    keys = hashing.mixed(*(cells[name].fill_null(0).to_numpy() for name in _CELL))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    return with_columns(cells.take(firsts), {COUNT: counts})


def _codes(column: pa.ChunkedArray) -> np.ndarray:
    """A number for each distinct value. A null is like no other."""
    codes = pc.index_in(column, column.unique(), skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def _solve(plan: _Splits, cells: pa.Table) -> tuple[pa.Table, _Solution]:
    """The split of each node that has one as a whole, and what is to become of the single images."""
    are_bridged = pc.any(pc.not_equal(cells[_NODE], cells[_LINK])).as_py()  # by twins that are in two groups
    groups = splits.join_groups(*(_codes(cells[name]) for name in ([_NODE, _LINK] if are_bridged else [_NODE])))
    has_node = cells[_NODE].is_valid().to_numpy(zero_copy_only=False)
    chosen, is_bound = _predetermined(plan, cells, groups)
    chosen, singles, empty = _fill_shares(plan, cells, np.where(has_node, groups, ALONE), chosen)

    pairs = np.unique((groups * len(plan.names) + chosen)[chosen != FREE])  # one for each group and split that meet
    leaks = int((np.bincount(pairs // len(plan.names)) > 1).sum())
    follows_node = (cells[_KEPT].to_numpy() == FREE) & (is_bound | (cells[_GIVEN].to_numpy() == FREE))
    nodes = pa.table({_NODE: cells[_NODE], _JOINS: chosen, _IS_BOUND: is_bound})
    return nodes.filter(pa.array(has_node & follows_node & (chosen != FREE))), _Solution(singles, empty, leaks)


def _predetermined(plan: _Splits, cells: pa.Table, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The split that each cell has to get, or FREE; and whether an earlier version has a part of its group."""
    given, kept = cells[_GIVEN].to_numpy(), cells[_KEPT].to_numpy()
    nowhere = len(plan.names)
    homes = np.full(groups.max() + 1, nowhere)
    np.minimum.at(homes, groups[kept != FREE], kept[kept != FREE])
    is_bound = homes[groups] != nowhere
    chosen = np.where(kept != FREE, kept, np.where(is_bound, homes[groups], given))
    # A group with a foot in one of the source's other splits stays in train, so that no choice of ours adds a leak.
    if "train" in plan.shares:
        chosen[(chosen == FREE) & np.isin(groups, groups[given != FREE])] = plan.names.index("train")
    return chosen, is_bound


def _fill_shares(
    plan: _Splits, cells: pa.Table, groups: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, list[int], list[str]]:
    """`chosen` with the free groups placed, and then `singles` and `empty` as `_Solution` has them."""
    shares = np.full(len(chosen), FREE)  # `splits.assign` numbers only the splits that are ours to fill
    for share, split in enumerate(plan.of_shares):
        shares[chosen == split] = share
    rows = np.flatnonzero((chosen == FREE) | (shares != FREE))
    if not len(rows):
        return chosen, [], []
    strata, counts, hashes = (cells[name].to_numpy()[rows] for name in (_STRATUM, COUNT, _HASH))
    picks, singles = splits.assign(
        np.array(list(plan.shares.values())), splits.Cells(strata, groups[rows], shares[rows], counts, hashes)
    )
    placed = chosen.copy()
    placed[rows] = np.where(picks == FREE, FREE, plan.of_shares[picks])
    empty = [name for at, name in enumerate(plan.shares) if at not in picks and not singles[:, at].any()]
    return placed, singles.ravel().tolist(), empty


def _settled(items: pa.Table) -> np.ndarray:
    """The index of each item's split, or FREE for a single image that goes by its hash."""
    given, kept, joins = (items[name].fill_null(FREE).to_numpy() for name in (_GIVEN, _KEPT, _JOINS))
    is_bound = items[_IS_BOUND].fill_null(False).to_numpy(zero_copy_only=False)
    return np.where(kept != FREE, kept, np.where(is_bound | (given == FREE), joins, given))


def _warn(items: Rows, plan: _Splits, solution: _Solution, is_update: bool) -> None:
    for name in solution.empty:
        log.warning(f"There are too few images or groups to give the {name} split any.")
    if solution.leaks:
        shared = plural(solution.leaks, "group" if GROUP in items.names else "image")
        whose = "The splits" if is_update else "The source's own splits"
        log.warning(f"{whose} share {shared}, which flatters any score on them.")
    if not is_update:
        return
    ours = pa.array(list(plan.shares))

    def is_overruled(table: pa.Table) -> pa.ChunkedArray:
        is_cut_from_train = pc.and_(pc.equal(table[GIVEN], "train"), pc.is_in(table["split"], ours))
        return pc.and_(pc.not_equal(table[GIVEN], table["split"]), pc.invert(is_cut_from_train))

    overruled = items.where(is_overruled).select("id", GIVEN, "split").stored()
    for row in overruled.head(1).to_pylist():
        log.warning(
            f"An update moves no image, twin or group to another split, so {plural(overruled.count(), 'image')} did "
            f"not get the split that the source names. One is {row['id']}, which is in {row['split']} and not in "
            f"{row[GIVEN]}. To follow the source, prepare it with overwrite=True."
        )
