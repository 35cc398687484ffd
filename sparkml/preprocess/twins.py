"""Finds the files that are identical."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.preprocess.marks import LABEL_HASH, identity_of
from sparkml.preprocess.regrouping import COUNT, by_key, lookup, sorted_by, tally
from sparkml.preprocess.rows import Rows, has, with_columns

TWINS = "twins"  # how many items have this one's digest. It is null if only this one has.


def with_twins(items: Rows) -> Rows:
    """The items, with the column TWINS."""
    repeated = tally(items.select("digest"), "digest").where(lambda table: pc.greater(table[COUNT], 1))
    return lookup(items, repeated.map(lambda table: table.rename_columns(["digest", TWINS])), "digest")


def duplicates(items: Rows, classes: list[str]) -> Rows:
    """The table `Dataset.duplicates`, of items that have TWINS and a `split`."""
    identity = identity_of(items.names)
    twins = (
        items.where(has(TWINS))
        .select(*dict.fromkeys(["digest", "id", identity, "label", LABEL_HASH, "split"]))
        .stored()
    )

    def one_for_each_set(table: pa.Table) -> pa.Table:
        table = table.sort_by(identity)
        sets = pc.index_in(table["digest"], table["digest"].unique()).to_numpy()
        firsts, labels = np.unique(sets, return_index=True)[1], table[LABEL_HASH].to_numpy()
        conflicts = np.isin(np.arange(len(firsts)), sets[labels != labels[firsts][sets]])
        return with_columns(table.select(["digest", identity]).take(firsts), {"conflict": conflicts})

    def text(label: object) -> str | None:
        if isinstance(label, list):
            return ", ".join(classes[index] for index in label)
        return None if label is None else classes[label] if classes and isinstance(label, int) else str(label)

    sets = sorted_by(by_key(twins, "digest", one_for_each_set), identity).numbered("group").drop(identity)
    table = sorted_by(lookup(twins, sets, "digest"), "group", identity)
    table = table.with_column("label", lambda rows: pa.array(list(map(text, rows["label"].to_pylist())), pa.string()))
    return table.select("group", "id", "label", "split", "conflict").stored()
