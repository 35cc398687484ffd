"""Numbers that stand for the values in a column. They are the same on any machine, and a dataset's catalog has some."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sparkml.dataset.splits import stable_hashes

DIGEST = pa.binary(16)


def of_text(column: pa.ChunkedArray) -> np.ndarray:
    """64 bits for each text or string of bytes. A null counts as empty."""
    return stable_hashes(column, 0, "key")


def of_values(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """64 bits for each value of any type, which also depend on the column's name. A null gives 0."""
    places = None
    if pa.types.is_string(column.type) or pa.types.is_integer(column.type):  # these mostly repeat
        distinct = column.unique()
        column, places = distinct, pc.index_in(column, distinct).to_numpy()
    seed = xxhash.xxh3_64_intdigest(name.encode())
    values = (0 if each is None else xxhash.xxh3_64_intdigest(repr(each).encode(), seed) for each in column.to_pylist())
    hashes = np.fromiter(values, np.uint64, len(column))
    return hashes if places is None else hashes[places]


def mixed(*hashes: np.ndarray) -> np.ndarray:
    """One hash for each row, of all of these in their order. The constants are those of SplitMix64."""
    result = np.zeros(len(hashes[0]), np.uint64)
    for each in hashes:
        result = result + each.astype(np.uint64)
        result = (result ^ (result >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        result = (result ^ (result >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        result ^= result >> np.uint64(31)
    return result


def of_rows(table: pa.Table) -> pa.Array:
    """A digest of each row, long enough to be trusted as its key among billions."""
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return pa.array([xxhash.xxh3_128_digest(repr(row).encode()) for row in rows], DIGEST)


def lines_of(table: pa.Table) -> pa.Array:
    """Each row of bytes and whole numbers as one string of bytes, with a NUL after each value."""
    texts = [each.cast(pa.string()) if pa.types.is_integer(each.type) else each for each in table.columns]
    empty, nul = pa.scalar(b"", pa.large_binary()), pa.scalar(b"\0", pa.large_binary())
    return pc.binary_join_element_wise(*(each.cast(pa.large_binary()) for each in texts), empty, nul).combine_chunks()
