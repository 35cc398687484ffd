"""The seam between `prepare` and the many ways in which people keep images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from sparkml.preprocess.items import Listing, with_ignored
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.sources import folders, idx
from sparkml.preprocess.tree import Tree, list_tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import locate

# Each looks at the listed files, and returns None unless they are its kind of source. The first that answers wins.
_FILE_READERS: list[Callable[[Tree, PrepareOptions, Workspace], Listing | None]] = [idx.read]


@dataclass(frozen=True)
class Source:
    """`read` accounts for every file, as an item or as ignored, and gives the same items on any cluster.

    `stamp` is cheap, and changes whenever the files do. It is None where only reading can tell.
    """

    stamp: str | None
    read: Callable[[], Listing]


def open_source(source: Any, options: PrepareOptions, workspace: Workspace) -> Source:
    tree = list_tree(locate(source), workspace)

    def read() -> Listing:
        found = next(filter(None, (reader(tree, options, workspace) for reader in _FILE_READERS)), None)
        return with_ignored(found or folders.read(tree, options, workspace), tree.ignored)

    return Source(_stamp(tree), read)


def _stamp(*trees: Tree) -> str:
    digest = xxhash.xxh3_128()
    for tree in trees:
        for batch in tree.files.to_batches(50_000):
            for row in zip(*(batch[name].to_pylist() for name in ("path", "size", "modified")), strict=True):
                digest.update(b"%b\0%d\0%d\0" % row)
    return digest.hexdigest()
