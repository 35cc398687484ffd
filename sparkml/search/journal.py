"""The journal: a search's whole history, as numbered records. docs/formats.md describes it.

Storage has no append, so each write is a new file, named for its first record. Now and then the recent files are
merged into the first of them.
"""

from __future__ import annotations

import json
import re
import time
from typing import Any

from sparkml.errors import SparkMLError
from sparkml.storage import Location

FOLDER = "journal"
Record = dict[str, Any]
_MERGE_AT = 100


def _name(first: int) -> str:
    return f"{first:010}.jsonl"


class JournalReader:
    """Safe beside a writer. Each `read` gives the records that are new since the last."""

    def __init__(self, search: Location) -> None:
        self.folder = search / FOLDER
        self.count = 0

    def _firsts(self) -> list[int]:
        return [int(name[:-6]) for name in self.folder.names() if re.fullmatch(r"\d+\.jsonl", name)]

    def read(self) -> list[Record]:
        records: list[Record] = []
        stuck = 0
        while True:
            before = self.count
            firsts = self._firsts()
            start = max((first for first in firsts if first <= self.count), default=0)
            for first in firsts:
                if start <= first <= self.count:
                    records += self._read_file(first)
            if not firsts or firsts[-1] <= self.count:
                return records
            # Records are missing before a later file. A merge may have moved them meanwhile, so look again.
            stuck = stuck + 1 if self.count == before else 0
            if stuck == 3:
                raise SparkMLError(
                    f"{self.folder} is damaged: record {self.count} is missing or unreadable, and later ones are "
                    f"there. Restore it from a copy, or delete the files after {_name(start)} to resume from there."
                )

    def _read_file(self, first: int) -> list[Record]:
        try:
            lines = (self.folder / _name(first)).read().split(b"\n")
        except FileNotFoundError:
            return []
        records = []
        for line in lines[self.count - first :]:
            try:
                record = json.loads(line)
            except ValueError:
                break  # the end of the file, or a write that was torn
            if not isinstance(record, dict) or record.get("n") != self.count:
                break
            records.append(record)
            self.count += 1
        return records


class Journal:
    """The writer. Only the holder of the search's lease makes one."""

    def __init__(self, search: Location, count: int) -> None:
        self._folder = search / FOLDER
        self._count = count
        self._pending: list[bytes] = []
        self._recent: list[tuple[int, bytes]] = []

    def add(self, kind: str, **fields: Any) -> Record:
        record = {"n": self._count, "time": round(time.time(), 3), "type": kind, **fields}
        self._pending.append(json.dumps(record, allow_nan=False).encode() + b"\n")
        self._count += 1
        return record

    def flush(self) -> None:
        if self._pending:
            first, data = self._count - len(self._pending), b"".join(self._pending)
            (self._folder / _name(first)).write(data, durable=True)
            self._pending = []
            self._recent.append((first, data))
            if len(self._recent) >= _MERGE_AT:
                self.merge()

    def merge(self) -> None:
        recent, self._recent = self._recent, []
        if len(recent) > 1:
            (self._folder / _name(recent[0][0])).write(b"".join(data for _, data in recent), durable=True)
            for first, _ in reversed(recent[1:]):
                (self._folder / _name(first)).delete()
