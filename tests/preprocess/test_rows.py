"""Whatever the size of its parts, `Rows` gives what the same operation gives on a list."""

import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkml.preprocess import regrouping
from sparkml.preprocess.parts import PartSize
from sparkml.preprocess.rows import Rows
from sparkml.storage import locate
from tests.preprocess.helpers import Here

keys = st.lists(st.sampled_from(["", "a", "b", "c", "é", "a/b", "zz"]), max_size=30)
sizes = st.sampled_from([3, 8, 100])


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory):
    def make(texts, size, name="at"):
        workspace = Here(locate(tmp_path_factory.getbasetemp() / "rows"))
        workspace.part_size = PartSize(size)
        return Rows.of(workspace, pa.table({"key": pa.array(texts, pa.string())})).numbered(name)

    return make


def as_tuples(rows):
    return [tuple(row.values()) for row in rows.collect().to_pylist()]


@settings(max_examples=25)
@given(keys, sizes)
def test_sorting_and_counting(rows_of, texts, size):
    rows, pairs = rows_of(texts, size), [(text, at) for at, text in enumerate(texts)]
    assert as_tuples(rows) == pairs and rows.head(5)["key"].to_pylist() == texts[:5]
    assert as_tuples(regrouping.sorted_by(rows, "key")) == sorted(pairs)
    counted = {(text, texts.index(text), count) for text, count in Counter(texts).items()}
    assert set(as_tuples(regrouping.tally(rows, "key"))) == counted
    assert regrouping.is_unique(rows, lambda table: table["key"]) == (len(set(texts)) == len(texts))


@settings(max_examples=25)
@given(keys, keys, sizes)
def test_a_lookup_finds_the_first_row_with_the_key_and_never_a_null(rows_of, left, right, size):
    left, right = [*left, None], [None, *right]
    found = regrouping.lookup(rows_of(left, size), rows_of(right, size, "other"), "key")
    expected = [(text, at, right.index(text) if text in right[1:] else None) for at, text in enumerate(left)]
    assert sorted(as_tuples(found), key=lambda row: row[1]) == expected


@settings(max_examples=25)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), sizes, st.randoms())
def test_runs_have_their_lengths(rows_of, lengths, size, random):
    texts = [f"{number:03}" for number in range(sum(lengths))]
    rows = rows_of(random.sample(texts, len(texts)), size)
    run_of = regrouping.runs(rows, ["key"], lengths)
    placed = run_of(pa.table({"key": pa.array(texts, pa.string())}))
    assert placed.tolist() == np.repeat(np.arange(len(lengths)), lengths).tolist()


def test_a_part_is_bounded_in_bytes_too_and_its_files_go_with_it():
    workspace = Here(locate("out"))
    workspace.part_size = PartSize(bytes=10_000)
    rows = Rows.of(workspace, pa.table({"key": [f"{number:01000}" for number in range(100)][::-1]}))
    rows = regrouping.sorted_by(rows, "key").stored()
    assert rows.count() == 100 and max(part.read().nbytes for part in rows.parts) <= 11_000
    del rows
    assert os.listdir(workspace.temporary.path) == []
