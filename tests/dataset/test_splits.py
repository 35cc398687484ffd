import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkml
from sparkml.dataset.splits import FREE, Cells, assign, join_groups
from tests.helpers import encoded, picture, put, records, write_classes

SHARES = np.array([0.8, 0.1, 0.1])


def split(strata, groups=None, order=slice(None)):
    strata = np.array(strata)
    groups = np.arange(len(strata)) if groups is None else np.array(groups)
    hashes = np.random.default_rng(0).permutation(len(strata))
    strata, groups, hashes = strata[order], groups[order], hashes[order]
    chosen, singles = assign(SHARES, Cells(strata, groups, np.full(len(strata), FREE), np.ones(len(strata)), hashes))
    rows = np.flatnonzero(chosen == FREE)
    chosen[rows[np.lexsort((hashes[rows], strata[rows]))]] = np.repeat(np.arange(singles.size) % 3, singles.ravel())
    return chosen


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12))
def test_each_class_gets_its_share_and_is_in_train(sizes):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    chosen = split(strata)
    for stratum, size in enumerate(sizes):
        counts = np.bincount(chosen[strata == stratum], minlength=3)
        assert counts[0] >= 1 and np.abs(counts - size * SHARES).max() < 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=150), st.randoms())
def test_groups_stay_whole_in_any_row_order(rows, random):
    strata, groups = zip(*rows, strict=True)
    chosen = split(strata, groups)
    assert len(set(zip(groups, chosen, strict=True))) == len(set(groups))
    order = random.sample(range(len(rows)), len(rows))
    assert split(strata, groups, order).tolist() == chosen[order].tolist()


def test_tiny_classes_and_few_groups_still_fill_every_split():
    assert np.bincount(split(np.repeat(np.arange(100), 2))).tolist() == [160, 20, 20]
    assert np.bincount(split([0] * 90, np.repeat([0, 1, 2], 30))).tolist() == [30, 30, 30]
    assert np.bincount(split(np.arange(400) // 4 % 2, np.arange(400) // 4)).tolist() == [320, 40, 40]


def test_rows_that_share_either_key_are_one_group():
    groups = join_groups(np.array([0, 0, 1, 2]), np.array([0, 1, 1, 2]))
    assert groups[0] == groups[1] == groups[2] != groups[3]


def test_twins_are_kept_listed_and_never_straddle(spark, said):
    write_classes("in/train", ["a", "b"], per_class=20)
    write_classes("in/test", ["a", "b"], per_class=2, first=50)
    for number in range(10):
        put(f"in/train/{'b' if number == 0 else 'a'}/copy{number}.png", encoded(picture(0, number)))
    put("in/test/b/leak.png", encoded(picture(1, 3)))
    data = sparkml.prepare("in", "out", splits={"train": 0.4, "validation": 0.5, "test": 0.1})
    twins = data.duplicates
    assert (sum(data.counts.values()), len(twins)) == (55, 22)
    assert twins[twins["conflict"]]["id"].tolist() == ["train/a/0.png", "train/b/copy0.png"]
    straddling = twins.groupby("group").filter(lambda rows: rows["split"].nunique() > 1)
    assert dict(straddling[["id", "split"]].values) == {"test/b/leak.png": "test", "train/b/3.png": "train"}
    assert "own splits share 1 image" in said.text and "different labels" in said.text


@pytest.mark.slow
def test_group_by_keeps_each_patient_in_one_split(spark):
    rows = [(f"{'ab'[number % 2]}/p{number // 4}/{number}.png", number) for number in range(80)]
    for path, number in rows:
        put(f"in/{path}", encoded(picture(0, number)))
    frame = pd.DataFrame([(path, path[0], number // 4) for path, number in rows], columns=["file", "label", "patient"])
    for data in (
        sparkml.prepare(frame, "a", images="in", group_by="patient"),
        sparkml.prepare("in", "b", group_by="folder"),
    ):
        assert data.counts == {"train": 64, "validation": 8, "test": 8}
        assert len({(name.split("/")[1], row["split"]) for name, row in records(data).items()}) == 20
