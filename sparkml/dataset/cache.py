"""Local copies of remote shards: fetched once for each machine, checked, and shared by all its trials."""

from __future__ import annotations

import fcntl
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import xxhash

from sparkml import resources
from sparkml.dataset.manifest import Manifest, Shard
from sparkml.errors import SparkMLError
from sparkml.storage import Local, Location
from sparkml.storage.ledger import File, Ledger

_CLAIM = "claim"  # holds a dataset's full size. Readers keep a shared lock on it, which the kernel drops when they die.


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _ledger_of(copy: Path) -> Ledger:
    return Ledger.read(Local(str(copy)), "cache")


def _make_room(root: Path, needed: int) -> bool:
    """Evicts the datasets that were used longest ago, and that nobody is reading."""
    claims = [claim for claim in root.glob(f"*/{_CLAIM}") if _ledger_of(claim.parent).is_stored]
    claims.sort(key=lambda claim: claim.stat().st_mtime)
    sizes = {claim: int(claim.read_text() or 0) for claim in claims}
    limit = resources.cache_limit()
    for claim in claims if needed <= limit else ():
        if sum(sizes.values()) + needed > limit:
            with claim.open() as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ledger = _ledger_of(claim.parent)
                ledger.remove()
                ledger.path.parent.delete_if_empty()
                ledger.folder.delete_if_empty()
                del sizes[claim]
    return sum(sizes.values()) + needed <= limit and needed < shutil.disk_usage(root).free * 0.9


class Staging:
    """One process's hold on a dataset's copy."""

    def __init__(self, source: Location, manifest: Manifest) -> None:
        self._source, self._size = source, sum(shard.bytes for shard in manifest.shards)
        self._fingerprint, self._shards = manifest.fingerprint, manifest.shards
        self._hold: IO[str] | None = None

    @cached_property
    def _copy(self) -> Path:
        return resources.cache_folder() / self._fingerprint

    def folder_with(self, shards: list[Shard]) -> Location:
        """The copy, with these shards in it. The source itself if that is local, or if there is no room."""
        if isinstance(self._source, Local) or not self._claim():
            return self._source
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._fetch, shards))
        return Local(str(self._copy))

    def _claim(self) -> bool:
        if self._hold is None:
            root, claim = self._copy.parent, self._copy / _CLAIM
            root.mkdir(0o700, parents=True, exist_ok=True)
            with _locked(root / "lock"):
                if not claim.exists() and not _make_room(root, self._size):
                    return False
                names = [shard.name + ending for shard in self._shards for ending in ("", ".lock")]
                _ledger_of(self._copy).commit([File(name) for name in (*names, _CLAIM)])
                claim.write_text(str(self._size))  # which also marks it as just used
                self._hold = claim.open()
                fcntl.flock(self._hold, fcntl.LOCK_SH)
        return True

    def _fetch(self, shard: Shard) -> None:
        path = self._copy / shard.name
        with _locked(self._copy / f"{shard.name}.lock"):
            if path.exists() and path.stat().st_size == shard.bytes:
                return
            for _ in range(2):
                data = (self._source / shard.name).read()
                if xxhash.xxh3_64_hexdigest(data) == shard.checksum:
                    path.write_bytes(data)  # one that is cut short fails the test of its size
                    return
        raise SparkMLError(f"{self._source / shard.name} fails its checksum. Copy the dataset there again.")
