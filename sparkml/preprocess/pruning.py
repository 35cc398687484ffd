"""Removes a dataset's earlier versions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sparkml.backbones import features
from sparkml.dataset import ownership, versions
from sparkml.dataset.manifest import CATALOG, NAME, Manifest, Shard
from sparkml.preprocess.publish import settle
from sparkml.preprocess.workspace import Workspace
from sparkml.slots.lease import Lease
from sparkml.storage import Location
from sparkml.storage.causes import stopping_plainly


@dataclass(frozen=True)
class Pruning:
    """What pruning a dataset does.

    Attributes:
        path: The dataset's folder.
        removed: The versions that go.
        kept: The versions that stay.
        files: How many files go. Cached features of their shards go too, and are not counted.
        bytes: Their size.
    """

    path: str
    removed: list[int]
    kept: list[int]
    files: int
    bytes: int


def prune(folder: Location, keep: int, agree: Callable[[Pruning], bool]) -> Pruning:
    """Deletes all but the newest `keep` versions, and every file of ours that those do not need.

    Args:
        folder: The dataset's folder.
        keep: How many versions stay, at least 1.
        agree: Is told what would go, before anything does. Nothing is deleted unless it returns True.

    Raises:
        SparkMLError: If the folder holds no dataset, or is being updated.
    """
    Manifest.read(folder)  # before the lease writes into a folder that may not be ours
    with stopping_plainly(folder, "Run the same command again to go on."), Lease(folder) as lease:
        newest = Manifest.read(folder)
        settle(newest, Workspace(folder, None))
        earlier = versions.earlier(folder, newest)
        removed, ledger = earlier[: max(0, len(earlier) + 1 - keep)], ownership.ledger_of(folder)
        needed = dict.fromkeys(ownership.files_of(newest))
        shards: set[Shard] = set(newest.shards)
        for manifest in (versions.read_earlier(folder, version) for version in earlier[len(removed) :]):
            needed |= dict.fromkeys(ownership.files_of_earlier(manifest))
            shards.update(manifest.shards)

        sizes = {entry.name: entry.size for entry in folder.entries()}
        sizes |= {CATALOG + entry.name: entry.size for entry in (folder / CATALOG.rstrip("/")).entries()}
        going = {file.name for file in ledger.files} - {file.name for file in needed}
        freed = [sizes[name] for name in going if name in sizes]
        plan = Pruning(str(folder), removed, [*earlier[len(removed) :], newest.version], len(freed), sum(freed))
        if agree(plan):
            lease.check()
            for version in removed:  # first, so that no version opens with some of its files gone
                (folder / versions.kept_name(NAME, version)).delete_file()
            ledger.commit(list(needed))
            features.delete_outdated(folder, list(shards))
    return plan
