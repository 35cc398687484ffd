"""Tables that have a log. Their folders also hold the files of rows that have been changed or deleted."""

from __future__ import annotations

import os
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.tree import Tree
from sparkml.storage import Local, Location

_FOLDERS_ABOVE = 4  # the source may be a partition of a table, or one of its files
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}  # these leave the files' rows as they are


def live_files(tree: Tree, files: pa.Table) -> pa.Table:
    """Those of a source's Parquet files that count. Of a Delta table, they are the ones that its log names.

    Raises:
        SparkMLError: If they belong to a table that only Spark can read rightly.
    """
    names = files["id"].to_pylist()
    # A partition's folder, such as `label=cat`, is never a table of its own.
    below = {"/".join(parts[:depth]) for parts in (name.split("/") for name in names) for depth in range(len(parts))}
    folders = [tree.root / name if name else tree.root for name in sorted(below) if "=" not in name]
    above = [tree.root]
    while len(above) <= _FOLDERS_ABOVE and above[-1].path != "/":
        above.append(above[-1].parent)
    is_live = [True] * len(names)
    for folder in (*folders, *above[1:]):
        kind = _kind_of_table(folder)
        if kind and kind != "delta":
            raise _refusal(folder, kind, "sparkml does not read that kind of log")
        if kind:
            live, start = _delta_files(folder), f"{folder.path.rstrip('/')}/"
            paths = [(tree.root / name).path for name in names]
            is_live = [
                was and (path in live or not path.startswith(start)) for was, path in zip(is_live, paths, strict=True)
            ]
            wanted = {path for path in live if path.startswith(f"{tree.root.path}/") or folder in folders}
            if not tree.is_file and not wanted <= set(paths):
                raise _refusal(folder, kind, f"its log names {min(wanted - set(paths))}, which is not among its files")
    if not any(is_live):
        raise SparkMLError(f"The table's log has removed every file in {tree.root}. Give the table's own folder.")
    return files.filter(pc.cast(pa.array(is_live), pa.bool_()))


def _kind_of_table(folder: Location) -> str | None:
    try:
        if (folder / "_delta_log").exists():
            return "delta"
        if (folder / ".hoodie").exists():
            return "hudi"
        return "iceberg" if any(".metadata.json" in name for name in (folder / "metadata").names()) else None
    except OSError:  # the user may not be allowed to look above the source
        return None


def _delta_files(folder: Location) -> set[str]:
    """The paths of the files of a Delta table's newest version."""
    if not isinstance(folder, Local):
        raise _refusal(folder, "delta", "sparkml reads such a log only on a disk")
    from deltalake import DeltaTable

    try:
        table = DeltaTable(folder.path)
        features = set(table.protocol().reader_features or ()) - _HARMLESS_FEATURES - {"columnMapping"}
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        names = [] if features else pa.table(table.get_add_actions())["path"].to_pylist()
    except Exception as error:
        raise _refusal(folder, "delta", f"its log cannot be read here ({str(error).splitlines()[0]})") from None
    if features:
        raise _refusal(folder, "delta", f"it uses {', '.join(sorted(features))}")
    paths = (os.path.join(folder.path, name) for name in names)
    return {path if os.path.exists(path) else unquote(path) for path in paths}


def _refusal(folder: Location, kind: str, cause: str) -> SparkMLError:
    return SparkMLError(
        f"{folder} is a table with a log ({kind.title()}), and {cause}. Its Parquet files alone may hold deleted rows. "
        f'Give a DataFrame as the source: spark.read.format("{kind}").load("{folder}").'
    )
