"""`Rows`: a table that may have more rows than the driver can hold.

While a table is no larger than one part, the driver holds it and does each step at once, which is much sooner than a
Spark job starts. A larger one lies in the scratch folder, and tasks do the same steps to each of its parts. So code
that is written against `Rows` serves 500 images and 500 million.

A step is a function from an Arrow table to another. It has to work on an empty table, give the same columns for any
rows, and refer to nothing that cannot be pickled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.parts import Part, ScratchFolder, Step, Written, fetched, joined, parts_of, write_parts
from sparkml.preprocess.workspace import TASKS_PER_CORE, Workspace

Test = Callable[[pa.Table], Any]  # gives a boolean for each row. A null counts as false.
Work = Callable[[pa.Table], Iterable[pa.Table]]
BOOKKEEPING = "Organising the images"  # the title of all jobs that touch no pixels
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Rows:
    """A table, in parts. Its rows keep their order unless a function says otherwise."""

    workspace: Workspace
    schema: pa.Schema
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, workspace: Workspace, table: pa.Table) -> Rows:
        """The rows of a table that is in memory."""
        if workspace.part_size.parts_for(len(table), table.nbytes) == 1:
            return cls(workspace, table.schema, (Part.holding(table),))
        folder = workspace.folder_for_parts()
        return cls.in_folder(workspace, folder, write_parts(folder.path, [table], workspace.part_size))

    @classmethod
    def in_folder(cls, workspace: Workspace, folder: ScratchFolder, files: Iterable[Sequence[Any]]) -> Rows:
        """The rows that `write_parts` has stored. `files` is what it returned, which may have been through JSON."""
        written = [Written(*file) for file in files]
        schemas = [pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text))) for text in {f.schema: 0 for f in written}]
        schema = _unified(schemas)
        parts = parts_of(folder, written, schema, workspace.part_size)
        rows = cls(workspace, schema, tuple(parts))
        return rows if rows.parts_needed > 1 else cls(workspace, schema, (Part.holding(rows._read(parts)),))

    @classmethod
    def made(
        cls, workspace: Workspace, title: str, work: Work, inputs: Sequence[Part], tasks_per_core: int = 1
    ) -> Rows:
        """The rows that `work` yields for each of the inputs, in tasks. The rest is as for `Workspace.run`."""
        folder, most = workspace.folder_for_parts(), workspace.part_size
        results = workspace.run(
            title, lambda table: write_parts(folder.path, work(table), most), inputs, tasks_per_core
        )
        return cls.in_folder(workspace, folder, (file for result in results for file in result))

    @classmethod
    def made_at_once(cls, workspace: Workspace, make: Callable[[], tuple[pa.Table, _Answer]]) -> tuple[Rows, _Answer]:
        """The rows that one task makes, and the small JSON value that it gives with them."""
        folder, most = workspace.folder_for_parts(), workspace.part_size

        def work() -> tuple[list[Written], _Answer]:
            table, answer = make()
            return write_parts(folder.path, [table], most), answer

        files, answer = workspace.run_one(BOOKKEEPING, work)
        return cls.in_folder(workspace, folder, files), answer

    @classmethod
    def loaded(cls, workspace: Workspace, title: str, read: Callable[[int], pa.Table], sizes: Sequence[int]) -> Rows:
        """The rows of `read(0)`, `read(1)` and so on, which have about `sizes` rows. Tasks read them if many."""
        if sum(sizes) <= workspace.part_size.rows:
            return cls.of(workspace, joined(fetched(workspace.output, read, range(len(sizes)))))
        part_of = (np.cumsum(sizes) - sizes) // max(1, workspace.part_size.rows // 2)
        runs = np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(part_of)) + 1)
        inputs = [Part.holding(pa.table({"index": run})) for run in runs]
        return cls.made(workspace, title, lambda run: [joined(map(read, run["index"].to_pylist()))], inputs)

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return self.schema.names

    @property
    def held(self) -> pa.Table | None:
        """The whole table, if the driver holds it."""
        source = self.parts[0].source if len(self.parts) == 1 else None
        return source if isinstance(source, pa.Table) else None

    @property
    def parts_needed(self) -> int:
        """About how many full parts its rows would make."""
        rows, size = sum(part.rows for part in self.parts), sum(part.size for part in self.parts)
        return self.workspace.part_size.parts_for(rows, size)

    # Steps. Where the table is in files, these start no job.

    def map(self, step: Step) -> Rows:
        """The rows that `step` makes of each part."""
        if self.held is not None:
            table = step(self.held)
            return Rows(self.workspace, table.schema, (Part.holding(table),))
        schema = step(self.schema.empty_table()).schema
        return Rows(self.workspace, schema, tuple(part.then(step) for part in self.parts))

    def where(self, test: Test) -> Rows:
        """The rows that pass a test."""
        return self.map(lambda table: table.filter(test(table)))

    def unless(self, test: Test) -> Rows:
        """The rows that do not pass a test."""
        return self.map(lambda table: table.filter(pc.invert(pc.fill_null(test(table), False))))

    def select(self, *names: str) -> Rows:
        """Only these columns."""
        return self.map(lambda table: table.select(list(names)))

    def drop(self, *names: str) -> Rows:
        """Without these columns, which it need not have."""
        return self.select(*(name for name in self.names if name not in names))

    def with_column(self, name: str, values: Callable[[pa.Table], Any]) -> Rows:
        """With a new column, or with other values in one that it has."""
        return self.map(lambda table: with_columns(table, {name: values(table)}))

    def plus(self, *others: Rows) -> Rows:
        """These rows, and then those of the others. A column that one of them lacks is null there."""
        all_rows = (self, *others)
        tables = [rows.held for rows in all_rows if rows.held is not None]
        if len(tables) == len(all_rows):
            return Rows.of(self.workspace, joined(tables))
        schema = _unified([rows.schema for rows in all_rows])
        alike = [rows if rows.schema == schema else rows.map(partial(_with_schema, schema)) for rows in all_rows]
        parts = [part for rows in alike for part in rows.parts if part.rows or part.steps]
        return Rows(self.workspace, schema, tuple(self.workspace.in_files(parts)))

    # What needs the rows themselves, and so may run a job.

    def stored(self) -> Rows:
        """The same rows, with all steps done. It pays where they are used several times, or few of them are left."""
        if not any(part.steps for part in self.parts):
            return self
        return Rows.made(self.workspace, BOOKKEEPING, lambda table: [table], self.parts)

    def ask(self, question: Callable[[pa.Table], _Answer]) -> list[_Answer]:
        """The answer of each part. It has to be a small JSON value."""
        if self.held is not None:
            return [question(self.held)]
        return self.workspace.run(BOOKKEEPING, question, self.parts)

    def count(self, test: Test | None = None) -> int:
        """The number of rows, or of those that pass a test."""
        if test:
            return sum(self.ask(lambda table: pc.sum(test(table)).as_py() or 0))
        return sum(self.ask(len) if any(part.steps for part in self.parts) else (part.rows for part in self.parts))

    def head(self, count: int) -> pa.Table:
        """The first rows."""
        first = self._read(self.parts[:1])
        if len(first) < count and len(self.parts) > 1:
            for part in replace(self, parts=self.parts[1:]).map(lambda table: table.slice(0, count)).stored().parts:
                if len(first) < count:
                    first = joined([first, part.read()])
        return first.slice(0, count)

    def collect(self) -> pa.Table:
        """All rows, on the driver. Use it only for a table that does not grow with the number of images."""
        return self._read(self.stored().parts)

    def _read(self, parts: Sequence[Part]) -> pa.Table:
        tables = fetched(self.workspace.temporary, Part.read, parts)
        return joined(tables) if tables else self.schema.empty_table()

    def numbered(self, name: str) -> Rows:
        """With a column that counts the rows from 0."""
        rows = self.stored()
        if rows.held is not None:
            return rows.map(partial(_numbered, name, 0))
        firsts = np.cumsum([0, *(part.rows for part in rows.parts)]).tolist()
        parts = (part.then(partial(_numbered, name, first)) for part, first in zip(rows.parts, firsts, strict=False))
        return Rows(self.workspace, rows.schema.append(pa.field(name, pa.int64())), tuple(parts))

    def chunks(self, fewest: int, most: int) -> list[Part]:
        """Cuts the table into a few parts for each core, of about `fewest` to `most` rows each."""
        rows = self.stored()
        length = min(most, max(fewest, math.ceil(rows.count() / (self.workspace.cores * TASKS_PER_CORE))))
        chunks = []
        for part in (part for part in rows.parts if part.rows):
            ends = np.linspace(0, part.rows, math.ceil(part.rows / length) + 1).astype(int).tolist()
            for start, end in zip(ends, ends[1:], strict=False):  # noqa: RUF007
                cut = partial(_sliced, start, end - start)
                is_held = isinstance(part.source, pa.Table)
                chunks.append(Part.holding(cut(part.source)) if is_held else replace(part.then(cut), rows=end - start))
        return self.workspace.in_files(chunks)

    def in_tasks(self, title: str, step: Step, *, fewest: int, most: int) -> Rows:
        """`map`, for a step that is worth a job however small the table is. The limits are those of `chunks`."""
        rows = self.stored()
        if not rows.count():
            return rows.map(step)
        tasks_per_core = self.workspace.tasks_per_core(rows.count())
        return Rows.made(self.workspace, title, lambda table: [step(table)], rows.chunks(fewest, most), tasks_per_core)

    def streamed(self, read: Callable[[Iterator[pa.Table]], _Answer]) -> _Answer:
        """What one task answers, having been given all parts in turn. It has to be a small JSON value."""
        rows = self.stored()
        if rows.held is not None:
            return read(iter([rows.held]))
        parts = rows.parts
        return self.workspace.run_one(BOOKKEEPING, lambda: read(map(Part.read, parts)))

    def whole(self, step: Callable[[pa.Table], tuple[pa.Table, _Answer]]) -> tuple[Rows, _Answer]:
        """Gives one task the whole table, which should be a summary. It returns rows, and a small JSON value."""
        rows = self.stored()
        if rows.held is not None:
            table, answer = step(rows.held)
            return Rows.of(self.workspace, table), answer
        parts, empty = rows.parts, rows.schema.empty_table()
        return Rows.made_at_once(self.workspace, lambda: step(joined([empty, *map(Part.read, parts)])))


def with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """The table with these columns. Each takes the place of one of its name, or else goes at the end."""
    for name, values in columns.items():
        array = pa.array(values) if isinstance(values, np.ndarray) else values
        at = table.schema.get_field_index(name)
        table = table.append_column(name, array) if at < 0 else table.set_column(at, name, array)
    return table


def has(name: str) -> Test:
    """The test of whether a row has a value in this column."""
    return lambda table: pc.is_valid(table[name])


def _unified(schemas: list[pa.Schema]) -> pa.Schema:
    try:
        return pa.unify_schemas([pa.schema([]), *schemas], promote_options="permissive")
    except pa.ArrowException as error:
        raise SparkMLError(
            f"The parts of the source have columns of different types ({error}). Write them alike."
        ) from None


def _with_schema(schema: pa.Schema, table: pa.Table) -> pa.Table:
    return joined([schema.empty_table(), table])


def _numbered(name: str, first: int, table: pa.Table) -> pa.Table:
    return table.append_column(name, pa.array(np.arange(first, first + len(table), dtype=np.int64)))


def _sliced(start: int, length: int, table: pa.Table) -> pa.Table:
    return table.slice(start, length)
