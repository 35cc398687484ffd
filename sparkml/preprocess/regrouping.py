"""What has to bring rows of different parts together: grouping, joining and sorting.

Each task writes its part as one file with a batch for each bucket, and a bucket's batches make a part of the result.
The order of the rows is lost, except among those with the same key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.preprocess import hashing
from sparkml.preprocess.parts import Files, Part, Step, Written, write_buckets
from sparkml.preprocess.rows import BOOKKEEPING, Rows, has, with_columns
from sparkml.preprocess.workspace import TASKS_PER_CORE

Key = str | Callable[[pa.Table], pa.ChunkedArray]  # a column's name, or a function that makes a column
Placing = Callable[[pa.Table], np.ndarray]  # gives a whole number for each row
COUNT = "sparkml:count"
_PLACE, _FOUND = "sparkml:place", "sparkml:found"
_MOST_BUCKETS = 2048  # each part of the result opens every file, so the work grows with the square of this
_SAMPLES_PER_PART = 64


def _bucket_count(*all_rows: Rows) -> int:
    return min(_MOST_BUCKETS, 2 * sum(rows.parts_needed for rows in all_rows))  # half full, since they vary


def _shuffled(rows: Rows, bucket_of: Placing, count: int) -> Rows:
    folder = rows.workspace.folder_for_parts()
    results = rows.workspace.run(
        BOOKKEEPING, lambda table: write_buckets(folder.path, table, bucket_of(table), count), rows.parts
    )
    written = [Written(*result) for result in results]
    names = tuple(file.name for file in written if file.rows)
    length, size = (-(-sum(each) // count) for each in ([f.rows for f in written], [f.size for f in written]))
    parts = (Part(Files(folder, names, rows.schema, bucket), length, size) for bucket in range(count))
    return Rows(rows.workspace, rows.schema, tuple(parts))


def _bucket_by_key(key: Key, count: int, table: pa.Table) -> np.ndarray:
    """Rows without a key belong with no others, so they are dealt out evenly."""
    column = table[key] if isinstance(key, str) else key(table)
    numbers = column.fill_null(0).to_numpy() if pa.types.is_integer(column.type) else hashing.of_text(column)
    buckets = (numbers.astype(np.uint64) % np.uint64(count)).astype(np.int64)
    return np.where(column.is_null().to_numpy(zero_copy_only=False), np.arange(len(table)) % count, buckets)


def by_key(rows: Rows, key: Key, step: Step) -> Rows:
    """`Rows.map`, for a step that has to see all rows of one key together."""
    if rows.held is None:
        count = _bucket_count(rows)
        rows = _shuffled(rows, partial(_bucket_by_key, key, count), count)
    return rows.map(step)


def for_each_group(rows: Rows, title: str, column: str, step: Step) -> Rows:
    """Runs `step` in tasks, once for the rows of each whole number in a column. `title` is shown meanwhile."""

    def groups(table: pa.Table) -> Iterator[pa.Table]:
        table = table.sort_by(column)
        _, starts, lengths = np.unique(table[column].to_numpy(), return_index=True, return_counts=True)
        return map(table.slice, starts, lengths)

    if rows.held is not None:
        parts = sorted(map(Part.holding, groups(rows.held)), key=lambda part: -part.rows)  # for equal loads
    else:
        count = max(_bucket_count(rows), min(_MOST_BUCKETS, rows.workspace.cores * TASKS_PER_CORE))
        parts = list(_shuffled(rows, partial(_bucket_by_key, column, count), count).parts)
    tasks_per_core = 1 if rows.held is not None else TASKS_PER_CORE
    return Rows.made(rows.workspace, title, lambda table: map(step, groups(table)), parts, tasks_per_core)


def side_by_side(
    left: Rows, right: Rows, keys: tuple[Key, Key], step: Callable[[pa.Table, pa.Table], pa.Table]
) -> Rows:
    """The rows that `step` makes of a part of each table. Rows with the same key come in the same call."""
    if left.held is not None and right.held is not None:
        return Rows.of(left.workspace, step(left.held, right.held))
    count = _bucket_count(left, right)
    lefts = _shuffled(left, partial(_bucket_by_key, keys[0], count), count).parts
    rights = _shuffled(right, partial(_bucket_by_key, keys[1], count), count).parts

    def beside(other: Part, table: pa.Table) -> pa.Table:
        return step(table, other.read())

    parts = (
        Part(one.source, max(one.rows, other.rows), one.size + other.size, (partial(beside, other),))
        for one, other in zip(lefts, rights, strict=True)
    )
    return Rows(left.workspace, step(left.schema.empty_table(), right.schema.empty_table()).schema, tuple(parts))


def lookup(rows: Rows, other: Rows, key: str) -> Rows:
    """Gives each row the columns of the first row of `other` with its key. They are null where there is none."""

    def step(table: pa.Table, known: pa.Table) -> pa.Table:
        places = pc.index_in(table[key], known[key].combine_chunks(), skip_nulls=True).combine_chunks()
        names = [name for name in known.column_names if name != key]
        return with_columns(table, {name: known[name].combine_chunks().take(places) for name in names})

    if rows.held is not None and other.held is None:  # few of the other's rows can matter
        wanted = rows.held[key].unique()
        other = other.where(lambda table: pc.is_in(table[key], wanted, skip_nulls=True))
    other = other.stored()
    if other.held is not None:
        return rows.map(partial(step, known=other.held))
    return side_by_side(rows, other, (key, key), step)


def among(rows: Rows, other: Rows, key: str, *, found: bool = True) -> Rows:
    """The rows whose key is among those of `other`. With `found=False`, the others."""
    marks = tally(other.select(key), key).map(lambda table: table.rename_columns([key, _FOUND]))
    marked = lookup(rows, marks, key)
    return (marked.where(has(_FOUND)) if found else marked.unless(has(_FOUND))).drop(_FOUND)


def tally(rows: Rows, key: str, sums: Sequence[str] = ()) -> Rows:
    """The first row of each key, with the number of its rows as COUNT. The columns `sums` are added up.

    The key may not be null.
    """

    def step(table: pa.Table) -> pa.Table:
        codes = pc.index_in(table[key], table[key].unique()).to_numpy()
        firsts = np.unique(codes, return_index=True)[1]
        totals = {}
        for name in (*sums, COUNT):
            values = table[name].to_numpy()
            totals[name] = np.zeros(len(firsts), values.dtype)
            np.add.at(totals[name], codes, values)
        return with_columns(table.take(firsts), totals)

    within_parts = rows.with_column(COUNT, lambda table: np.ones(len(table), np.int64)).map(step).stored()
    return within_parts if rows.held is not None else by_key(within_parts, key, step).stored()


def distinct(rows: Rows, values: Callable[[pa.Table], pa.ChunkedArray]) -> list[str]:
    """Each text that `values` gives for any row, on the driver. Use it only where they are few, as classes are."""
    found = rows.map(lambda table: pa.table({"value": values(table).drop_null().unique()}))
    return tally(found, "value").collect()["value"].to_pylist()


def is_unique(rows: Rows, values: Callable[[pa.Table], pa.ChunkedArray]) -> bool:
    """Whether `values` gives every row a text of its own, and none a null."""
    column = rows.map(lambda table: pa.table({"value": values(table)}))
    checks = by_key(column, "value", lambda table: table).ask(
        lambda table: not table["value"].null_count and len(table["value"].unique()) == len(table)
    )
    return all(checks)


def _ranges(bounds: pa.Table, table: pa.Table) -> np.ndarray:
    """For each row, how many of the sorted `bounds` are not above it."""
    both = pa.concat_tables([bounds, table.select(bounds.column_names)])
    order = pc.sort_indices(both, [(name, "ascending") for name in bounds.column_names]).to_numpy()
    passed = np.empty(len(both), np.int64)
    passed[order] = np.cumsum(order < len(bounds))
    return passed[len(bounds) :]


def sorted_by(rows: Rows, *columns: str) -> Rows:
    """The rows in the rising order of these columns."""
    order = [(name, "ascending") for name in columns]
    rows = rows.stored()
    if rows.held is None:
        count = _bucket_count(rows)
        stride = max(1, rows.count() // (count * _SAMPLES_PER_PART))
        sample = rows.select(*columns).map(lambda table: table.take(np.arange(0, len(table), stride))).collect()
        bounds = sample.sort_by(order).take(np.arange(1, count) * len(sample) // count) if len(sample) else sample
        rows = _shuffled(rows, partial(_ranges, bounds), count)
    return rows.map(lambda table: table.sort_by(order))


def runs(rows: Rows, columns: Sequence[str], lengths: Sequence[int]) -> Placing:
    """Thinks of the rows as sorted by some columns, and cut into runs of these lengths, which may be 0.

    Returns:
        A function that gives the number of each row's run. It is cheap to send to tasks.
    """
    sizes = np.asarray(lengths, np.int64)
    numbers = np.flatnonzero(sizes)
    starts = pa.array((sizes.cumsum() - sizes)[numbers][1:])
    placed = sorted_by(rows.select(*columns), *columns).numbered(_PLACE)
    bounds = placed.where(lambda table: pc.is_in(table[_PLACE], starts)).select(*columns).collect()
    return lambda table: numbers[_ranges(bounds, table)] if len(numbers) else np.zeros(len(table), np.int64)
