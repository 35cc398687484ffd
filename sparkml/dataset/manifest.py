"""`manifest.json`, the only file that says what a dataset holds. docs/formats.md describes it."""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from sparkml.errors import SparkMLError, UsageError, check_format_version
from sparkml.storage import Location

FORMAT_VERSION = 1
NAME = "manifest.json"
TRANSFORM = "transform.pkl"  # the user's function, which only `predict` runs, from a model's copy


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    records: int
    bytes: int
    checksum: str  # XXH3-64 of the whole file


class Piece(NamedTuple):
    shard: Shard
    first: int
    records: int


def cut(shards: list[Shard], index: int, parts: int) -> list[Piece]:
    """One of several runs of records, which together hold each record once, however the shards fall."""
    if not 0 <= index < parts:
        raise UsageError(f"part should be (index, count), with an index from 0, but is {(index, parts)}.")
    total = sum(shard.records for shard in shards)
    start, end = total * index // parts, total * (index + 1) // parts
    pieces = []
    for shard in shards:
        if (count := min(end, shard.records) - max(start, 0)) > 0:
            pieces.append(Piece(shard, max(start, 0), count))
        start, end = start - shard.records, end - shard.records
    return pieces or [Piece(shards[0], 0, 0)]


@dataclass(frozen=True)
class Manifest:
    encoding: str
    shape: tuple[int, int, int]
    resize: str
    label_kind: str | None
    classes: list[str]
    class_counts: dict[str, list[int]]  # by split, in label order
    columns: dict[str, str]  # the source's other columns, and the type of each
    channel_means: list[float]
    shards: list[Shard]
    files: dict[str, Any]  # the other files of the dataset: name to size and checksum
    tables: dict[str, str]  # "rejected", "ignored" and "duplicates", each to its file
    fingerprint: str  # of the shards' content
    request: dict[str, Any]  # what was asked for, to recognise the same call again

    @property
    def schema(self) -> Any:
        """The features of a record, as Arrow's columns."""
        import pyarrow as pa

        from sparkml.tfrecord.columns import described_type

        columns = {"id": "text", "image": "bytes"}
        if self.label_kind:
            columns["label"] = {"class": "int", "number": "float"}.get(self.label_kind, "int[]")
        return pa.schema({name: described_type(kind) for name, kind in (columns | self.columns).items()})

    def write(self, folder: Location) -> None:
        (folder / NAME).write_json({"format_version": FORMAT_VERSION, **asdict(self)}, durable=True, indent=1)

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        path = folder / NAME
        try:
            stored = json.loads(path.read())
            check_format_version(str(path), stored.pop("format_version"), FORMAT_VERSION)
            stored["shape"] = tuple(stored["shape"])
            stored["shards"] = [Shard(**shard) for shard in stored["shards"]]
            for name in (*stored["files"], *(shard.name for shard in stored["shards"])):
                if "/" in name or name in ("", ".", ".."):
                    raise ValueError(f"it lists {name!r}, which is not in its folder")
            return cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        except (FileNotFoundError, NotADirectoryError):
            found = f"it has no {NAME}" if folder.exists() else "there is no such folder"
            raise SparkMLError(f"{folder} is not a dataset: {found}. Make one with `sparkml prepare`.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SparkMLError(
                f"{path} is damaged, or is not sparkml's ({type(error).__name__}: {error}). "
                "Restore it from a copy, or prepare the dataset again in a new folder."
            ) from None
