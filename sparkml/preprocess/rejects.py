"""Gathers the images that cannot be used, and refuses a source that has too many."""

from __future__ import annotations

import pyarrow as pa

from sparkml.errors import SparkMLError, some
from sparkml.preprocess.items import REASONS
from sparkml.preprocess.regrouping import COUNT, sorted_by, tally
from sparkml.preprocess.rows import Rows, has

_REASONS_SHOWN = 8


class Rejects:
    """The rejected images of one source.

    Args:
        total: How many items the source has.
        ignored: Its other files.
        most: The share of the items that may be rejected.
        where: Its name, for errors.

    Attributes:
        rows: The id and the reason of each, in no order.
        count: How many they are.

    Raises:
        SparkMLError: If the source has no items.
    """

    def __init__(self, total: int, ignored: Rows, most: float, where: str) -> None:
        if total == 0:
            others = sorted_by(ignored, "id").head(1000)["id"].to_pylist()
            found = f"It has only other files: {some(others, 3)}." if others else "It is empty."
            raise SparkMLError(
                f"There are no images in {where}. {found} Give a folder of class folders, such as cat/1.jpg."
            )
        self._total, self._most, self._where = total, most, where
        self.rows = Rows.of(ignored.workspace, REASONS.empty_table())
        self.count = 0

    def sift(self, items: Rows) -> Rows:
        """Notes the items that have a `problem`, and returns the others. It raises a SparkMLError if too many have."""
        bad = items.where(has("problem")).map(lambda table: pa.table([table["id"], table["problem"]], schema=REASONS))
        bad = bad.stored()
        if not bad.count():
            return items
        self.rows, self.count = self.rows.plus(bad), self.count + bad.count()
        if self.count == self._total or self.count > self._most * self._total + 1e-9:
            raise SparkMLError(self._refusal())
        return items.unless(has("problem"))

    def _refusal(self) -> str:
        by_reason = tally(sorted_by(self.rows, "id"), "reason")
        commonest = by_reason.map(_commonest).whole(lambda table: (_commonest(table), None))[0].collect().to_pylist()
        lines = [f"  {row[COUNT]:,} like {row['id']}: {row['reason']}" for row in commonest]
        way_out = f"Mend or remove them, or raise max_rejected from {self._most}."
        if self.count == self._total:
            way_out = "Mend those files."
        if all(row["reason"].startswith("transform") for row in commonest):
            way_out = "Mend the transform."
        return (
            f"{self.count:,} of the {self._total:,} images in {self._where} were rejected, so nothing was published. "
            f"{way_out}\n" + "\n".join(lines)
        )


def _commonest(by_reason: pa.Table) -> pa.Table:
    return by_reason.sort_by([(COUNT, "descending"), ("id", "ascending")]).slice(0, _REASONS_SHOWN)
