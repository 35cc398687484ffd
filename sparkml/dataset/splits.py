"""Chooses each image's split: stratified, in whole groups, and by identity alone, never by row order or cluster."""

from __future__ import annotations

from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

FREE = -1  # this image's split is still open
ALONE = -1  # this image is in no group


def stable_hashes(ids: pa.ChunkedArray, seed: int, purpose: str) -> np.ndarray:
    """A random number for each id, which is the same on any machine. Each `purpose` has its own numbers."""
    # Part of the dataset format: another digest would move images between splits.
    salt = xxhash.xxh3_64_intdigest(purpose.encode(), seed)
    texts = ids.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts, repeat(salt)), np.uint64, len(ids))


def join_groups(*keys: np.ndarray) -> np.ndarray:
    """Numbers the groups that arise when rows that share a value in any of `keys` stay together."""
    if len(keys) == 1:
        return keys[0]
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = keys[0], join_groups(*keys[1:]) + keys[0].max() + 1
    size = int(second.max()) + 1
    return connected_components(coo_array((np.ones(len(first)), (first, second)), (size, size)), directed=False)[1][
        first
    ]


class Cells(NamedTuple):
    """The images to be split, in cells of those that are alike. Each attribute has a value for each cell.

    Attributes:
        strata: Their stratum.
        groups: The number of their group, or ALONE.
        fixed: FREE, or the index of the split that they have to get.
        counts: How many they are.
        hashes: The least of their hashes.
    """

    strata: np.ndarray
    groups: np.ndarray
    fixed: np.ndarray
    counts: np.ndarray
    hashes: np.ndarray


def assign(shares: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Places the groups, and then works out how the single images are to fill the splits up.

    Returns:
        For each cell, its index into `shares`, or FREE if its images are single. Then, for each stratum and split, how
        many single images go there. In the order of their hashes, those fill one split after another.
    """
    strata, groups, fixed, counts, hashes = cells
    chosen = fixed.copy()
    sizes = np.bincount(strata, counts).astype(np.int64)
    filled = np.zeros((len(sizes), len(shares)))
    np.add.at(filled, (strata[fixed != FREE], fixed[fixed != FREE]), counts[fixed != FREE])
    quotas = _quotas(sizes, shares)

    members = np.bincount(groups + 1, counts)[groups + 1]
    rows = np.flatnonzero((groups != ALONE) & (members > 1) & (fixed == FREE))
    rows = rows[np.lexsort((hashes[rows], groups[rows]))]
    large_groups = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []
    large_groups.sort(key=lambda group_rows: (-members[group_rows[0]], hashes[group_rows[0]]))
    ideal = np.outer(sizes, shares)
    for group_rows in large_groups:
        # It goes to the split that is furthest below its quota of the group's classes. Half of the group counts as
        # being there already, so that a large group does not overfill a small split.
        its_strata, places = np.unique(strata[group_rows], return_inverse=True)
        adds = np.bincount(places, counts[group_rows])
        split = (adds[:, None] * (filled[its_strata] + adds[:, None] / 2) / ideal[its_strata]).sum(axis=0).argmin()
        chosen[group_rows] = split
        filled[its_strata, split] += adds

    singles = np.zeros(filled.shape, np.int64)
    for stratum, count in enumerate(np.bincount(strata[chosen == FREE], counts[chosen == FREE]).astype(np.int64)):
        if count:
            room = np.maximum(quotas[stratum] - filled[stratum], 0)
            singles[stratum] = _apportion(room * count / room.sum(), count)

    _leave_none_empty(chosen, singles.sum(axis=0), large_groups)
    return chosen, singles


def assign_evenly(parts: int, strata: np.ndarray, groups: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The part of each row, for parts of one size. `assign` would favour the first, which it takes for `train`."""
    order = np.lexsort((hashes, groups))
    units = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    units.sort(key=lambda rows: (-len(rows), strata[rows[0]], hashes[rows[0]]))
    chosen, sizes, filled = np.zeros(len(strata), int), np.zeros(parts), np.zeros((strata.max() + 1, parts))
    for rows in units:  # each goes to the part that has least of its classes, and of those to the smallest
        part = np.lexsort((sizes, filled[strata[rows]].sum(axis=0)))[0]
        chosen[rows] = part
        sizes[part] += len(rows)
        np.add.at(filled[:, part], strata[rows], 1)
    return chosen


def _apportion(wanted: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers near `wanted` that add up to `total`."""
    counts = np.maximum(np.floor(wanted + 1e-9), 0).astype(int)
    while counts.sum() < total:
        counts[(wanted - counts).argmax()] += 1
    while counts.sum() > total:
        counts[np.where(counts > 0, wanted - counts, np.inf).argmin()] -= 1
    return counts


def _quotas(sizes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Rounding errors carry over to the next class, so that many tiny classes still fill the small splits."""
    quotas = np.zeros((len(sizes), len(shares)), int)
    owed, main = np.zeros(len(shares)), shares.argmax()
    for stratum, size in enumerate(sizes):
        exact = size * shares
        quota = np.floor(exact + 1e-9).astype(int)
        quota[main] = max(quota[main], min(size, 1))  # a model cannot learn a class that it never sees
        priority = np.where(exact - quota > 1e-9, owed + exact - quota, -np.inf)
        quota[np.argsort(-priority, kind="stable")[: size - quota.sum()]] += 1
        owed += exact - quota
        quotas[stratum] = quota
    return quotas


def _leave_none_empty(chosen: np.ndarray, singles: np.ndarray, large_groups: list[np.ndarray]) -> None:
    """With a few large groups, such as three cameras, each split still gets one."""
    for split, has_singles in enumerate(singles):
        if large_groups and not has_singles and not (chosen == split).any():
            homes = np.array([chosen[group_rows[0]] for group_rows in large_groups])
            spare = np.flatnonzero(np.bincount(homes)[homes] > 1)
            if len(spare):
                chosen[large_groups[spare[-1]]] = split
