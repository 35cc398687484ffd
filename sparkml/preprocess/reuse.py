"""Finds the items whose pixels are already stored, in a dataset's shards or in the drafts of a call that failed."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.preprocess import loose
from sparkml.preprocess.drafts import DECODED
from sparkml.preprocess.items import Reader
from sparkml.preprocess.marks import ORDER
from sparkml.preprocess.regrouping import among, lookup, sorted_by
from sparkml.preprocess.rows import Rows, has, with_columns

_KNOWN_DIGEST = "sparkml:known digest"


def with_known_pixels(items: Rows, known: Rows, reader: Reader, *, read_all: bool) -> Rows:
    """Gives the columns DECODED to each item whose bytes are those of a known image.

    A file that is as it was is known by its signature, without being opened. One that was moved or touched is known by
    its digest. That takes reading it, which is only worth while if a known file of the same size is gone.

    Args:
        items: Good items.
        known: Images that have been decoded, with the columns `drafts.KNOWN`.
        reader: Reads the items.
        read_all: Reads every file that has another signature, and so also finds those that are no images.

    Returns:
        The items, in another order. Some may now have a `problem`.
    """
    by_signature = known.with_column(_KNOWN_DIGEST, lambda table: table["digest"]).drop("digest", "size")
    found = lookup(items, by_signature, "signature").map(_with_one_digest).stored()
    suspects = found.unless(has("pixels")).stored()
    if not suspects.count():
        return found
    others = []
    if not read_all:
        gone = among(known.select("signature", "size"), items, "signature", found=False).stored()
        others, suspects = [among(suspects, gone, "size", found=False)], among(suspects, gone, "size")
    read = lookup(loose.with_digests(suspects, reader), known.select("digest", *DECODED.names), "digest")
    return found.where(has("pixels")).plus(sorted_by(read.plus(*others), ORDER)).stored()


def _with_one_digest(items: pa.Table) -> pa.Table:
    digests = pc.coalesce(items["digest"], items[_KNOWN_DIGEST])
    return with_columns(items, {"digest": digests}).drop_columns([_KNOWN_DIGEST])
