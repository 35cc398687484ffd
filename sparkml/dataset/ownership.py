"""Which of the files in a dataset's folder are sparkml's."""

from __future__ import annotations

import json

from sparkml.dataset import manifest as manifests
from sparkml.dataset import versions
from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError
from sparkml.storage import Location
from sparkml.storage.ledger import File, Ledger

LEDGER = "dataset"


def files_of(manifest: Manifest) -> list[File]:
    """Every file of one version of a dataset, and `manifest.json`.

    Shards, their indexes, the catalog and the tables are named for their content, so they stay ours when they are
    damaged, and `overwrite=True` can mend them. A name such as `report.html` is ours only while the content is.
    """
    files = [File(shard.name) for shard in manifest.shards]
    named_for_content = {*manifest.tables.values(), *(f"{shard.name}.idx" for shard in manifest.shards)}
    for name, known in manifest.files.items():
        is_named_for_content = name in named_for_content or name.startswith(manifests.CATALOG)
        files.append(File(name) if is_named_for_content else File(name, known["bytes"], known["checksum"]))
    return [*files, File(manifests.NAME)]


def files_of_earlier(manifest: Manifest) -> list[File]:
    """`files_of`, for a version that is not the newest, and so has a manifest of its own."""
    return [File(versions.kept_name(manifests.NAME, manifest.version)), *files_of(manifest)]


def ledger_of(folder: Location) -> Ledger:
    """The ledger of a dataset's folder, with all that its manifest lists.

    Raises:
        SparkMLError: If the folder has a `manifest.json` that cannot be shown to be sparkml's.
    """
    ledger, path = Ledger.read(folder, LEDGER), folder / manifests.NAME
    if path.exists():
        try:
            newest = Manifest.read(folder)
            ledger.adopt(files_of(newest))
            for version in () if ledger.is_stored else versions.earlier(folder, newest):  # a copy may have left it out
                ledger.adopt(files_of_earlier(versions.read_earlier(folder, version)))
        except SparkMLError:
            is_ours_but_damaged = File(manifests.NAME) in ledger.files and not _is_json(path)
            if not is_ours_but_damaged:
                raise
    return ledger


def _is_json(path: Location) -> bool:
    try:
        json.loads(path.read())
    except ValueError:
        return False
    return True
