"""Recognises the source of a dataset in format version 1, which has no catalog to compare that with.

Its request has one digest of all that was to go in each shard. The formula here has to stay as it is.
"""

from __future__ import annotations

import pyarrow as pa
import xxhash

from sparkml.preprocess.drafts import Recipe
from sparkml.preprocess.items import EXTRA
from sparkml.preprocess.layout import SHARD, lay_out
from sparkml.preprocess.marks import ORDER, identity_of
from sparkml.preprocess.regrouping import for_each_group
from sparkml.preprocess.request import digest
from sparkml.preprocess.rows import Rows


def content_digest(items: Rows, recipe: Recipe, label_kind: str | None, classes: list[str]) -> str:
    """The request's `content`, for items that have their digests, their stored labels and their splits."""
    code = recipe.transform and (recipe.transform.code, recipe.transform.captured)
    settings = (recipe.geometry, recipe.encoding, label_kind, code)
    columns = ["id", "digest", *(name for name in items.names if name.startswith(EXTRA)), "label", "split"]

    def key_of(shard: pa.Table) -> pa.Table:
        shard = shard.sort_by([(ORDER, "ascending"), (identity_of(shard.column_names), "ascending")])
        key = xxhash.xxh3_128_hexdigest(repr((*settings, shard.select(columns).to_pydict())).encode())
        return pa.table({SHARD: shard[SHARD][:1], "key": [key]})

    items, places = lay_out(items, recipe, None)
    rows = for_each_group(items, "Comparing", SHARD, key_of).collect().to_pylist()
    keys = {row[SHARD]: row["key"] for row in rows}
    return digest([keys[place.number] for place in places], classes)
