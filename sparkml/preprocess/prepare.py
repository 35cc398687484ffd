"""The `prepare` verb."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sparkml.cluster import lease
from sparkml.cluster.session import find_session
from sparkml.dataset import manifest as manifests
from sparkml.dataset.dataset import Dataset
from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError, some
from sparkml.messages import log, plural
from sparkml.preprocess.items import REASONS, Listing, Reader
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.plan import Plan, make_plan
from sparkml.preprocess.publish import Outcome, publish, sweep
from sparkml.preprocess.shards import Receipt, ShardWriter
from sparkml.preprocess.sources import open_source
from sparkml.preprocess.workspace import SCRATCH, Workspace
from sparkml.reports.progress import duration
from sparkml.storage import PathLike, locate, require_vacant, stopping_plainly


def prepare(
    source: Any,
    output: PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    resize: str | None = None,
    encoding: str | None = None,
    splits: Mapping[str, float] | None = None,
    max_rejected: float = 0.05,
    seed: int = 0,
    overwrite: bool = False,
    spark: Any = None,
) -> Dataset:
    """Decodes and resizes the images of `source` on Spark, and writes them to `output` as shuffled TFRecord shards.

    The same call again does nothing, and a different one is refused without `overwrite`. docs/prepare.md
    describes the sources and the options.
    """
    given = {name: value for name, value in locals().items() if name in PrepareOptions.model_fields}
    options = PrepareOptions.check({name: value for name, value in given.items() if value is not None})
    folder = locate(output)
    workspace = Workspace(folder, find_session(spark))
    require_vacant(folder, {manifests.NAME, SCRATCH}, "a dataset")
    was_there = folder.exists()
    with stopping_plainly(folder, "Nothing was published. Run the same command again to go on."):
        try:
            with lease.Lease(folder):
                try:
                    return Dataset(folder, _prepare(source, options, workspace))
                finally:
                    with suppress(OSError):
                        (workspace.temporary if workspace.shards.names() else folder / SCRATCH).delete()
        finally:
            if not was_there and set(folder.names()) <= {lease.FOLDER} and not lease.is_live(folder):
                folder.delete()


def _prepare(given: Any, options: PrepareOptions, workspace: Workspace) -> Manifest:
    started, output = time.monotonic(), workspace.output
    request: dict[str, Any] = {"options": options.model_dump(mode="json", exclude={"overwrite", "max_rejected"})}
    old = Manifest.read(output) if (output / manifests.NAME).exists() and not options.overwrite else None
    if old:
        before = old.request["options"]
        changes = [
            f"{key} was {before.get(key)}, and is now {now}"
            for key, now in request["options"].items()
            if before.get(key) != now
        ]
        _refuse_if(changes, workspace)
    workspace.temporary.delete()

    source = open_source(given, options, workspace)
    request["stamp"] = source.stamp
    if old and source.stamp and source.stamp == old.request["stamp"]:
        return _unchanged(old, workspace)

    listing = source.read()
    bad = pc.is_valid(listing.items["problem"])
    rejected = pa.table(listing.items.filter(bad).select(["id", "problem"]).columns, schema=REASONS)
    total, ignored, label_kind = len(listing.items), listing.ignored.sort_by("id"), listing.label_kind
    _check_rejects(rejected, total, listing, options, given)
    reader = Reader(listing.root, workspace.temporary)
    plan = make_plan(listing.items.filter(pc.invert(bad)), label_kind, options, reader)
    listing = replace(listing, items=listing.items.slice(0, 0))  # the plan has its own copy

    writer = ShardWriter(reader, workspace.shards, plan.geometry, plan.encoding, label_kind, None)
    keys = [writer.key(plan.items.take(rows)) for _, rows in plan.shards]
    request["content"] = xxhash.xxh3_128_hexdigest(repr((keys, plan.classes)).encode())
    if old:
        _refuse_if(["the source's images or labels differ"] * (request["content"] != old.request["content"]), workspace)
        return _unchanged(old, workspace)

    receipts = _write_shards(plan, keys, writer, workspace)
    late = [{"id": name, "reason": reason} for receipt in receipts for name, reason in receipt.rejected]
    rejected = pa.concat_tables([rejected, pa.Table.from_pylist(late, REASONS)]).sort_by("id")
    _check_rejects(rejected, total, listing, options, given)
    outcome = Outcome(plan, label_kind, receipts, rejected, ignored)
    manifest = publish(outcome, request, workspace)
    _tell(Dataset(output, manifest), outcome, options, time.monotonic() - started)
    return manifest


def _refuse_if(changes: list[str], workspace: Workspace) -> None:
    if changes:
        raise SparkMLError(
            f"{workspace.output} already holds a different dataset: {'; '.join(changes)}. "
            "Pass overwrite=True (--overwrite) to replace it, or choose another output."
        )


def _unchanged(old: Manifest, workspace: Workspace) -> Manifest:
    from sparkml.dataset.arrays import require_whole

    for shard in old.shards:
        require_whole(workspace.output, shard)
    sweep(old, workspace)
    log.info(f"{workspace.output} is up to date.")
    return old


class _ShardInputs(Sequence[pa.Table]):
    """Makes each shard's table when it is asked for, so that the driver never holds the items twice."""

    def __init__(self, items: pa.Table, shards: list[tuple[str, Any]]) -> None:
        self._items, self._shards = items, shards

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: Any) -> Any:
        key, rows = self._shards[index]
        return self._items.take(rows).replace_schema_metadata({"key": key})


def _write_shards(plan: Plan, keys: list[str], writer: ShardWriter, workspace: Workspace) -> list[Receipt]:
    wanted = [(key, rows) for key, (_, rows) in zip(keys, plan.shards, strict=True)]
    missing = [(key, rows) for key, rows in wanted if not Receipt.find(workspace.shards, key)]
    if len(missing) < len(keys):
        log.info(f"Reusing {len(keys) - len(missing)} of {len(keys)} shards from an earlier call.")
    missing.sort(key=lambda shard: -len(shard[1]))  # so that the tasks get equal loads
    workspace.map("Writing shards", writer, _ShardInputs(plan.items, missing))
    receipts = [receipt for key in keys if (receipt := Receipt.find(workspace.shards, key))]
    if len(receipts) < len(keys):
        raise SparkMLError(f"Shards vanished from {workspace.shards} after they were written. Run it again.")
    return receipts


def _check_rejects(rejected: pa.Table, total: int, listing: Listing, options: PrepareOptions, source: Any) -> None:
    name = source if isinstance(source, str) or hasattr(source, "__fspath__") else None
    where = str(locate(name)) if name else "the source"
    if total == 0:
        others = listing.ignored["id"][:1000].to_pylist()
        found = f"It has only other files: {some(others, 3)}." if others else "It is empty."
        raise SparkMLError(
            f"There are no images in {where}. {found} Give a folder of class folders, such as cat/1.jpg."
        )
    if len(rejected) == total or len(rejected) > options.max_rejected * total + 1e-9:
        counts = Counter(rejected["reason"].to_pylist())
        first = dict(zip(rejected["reason"].to_pylist()[::-1], rejected["id"].to_pylist()[::-1], strict=True))
        lines = [f"  {count:,} like {first[reason]}: {reason}" for reason, count in counts.most_common(8)]
        way_out = (
            "Mend those files."
            if len(rejected) == total
            else f"Mend or remove them, or raise max_rejected from {options.max_rejected}."
        )
        raise SparkMLError(
            f"{len(rejected):,} of the {total:,} images in {where} were rejected, so nothing was published. {way_out}\n"
            + "\n".join(lines)
        )


def _tell(dataset: Dataset, outcome: Outcome, options: PrepareOptions, seconds: float) -> None:
    log.info(f"Wrote {plural(sum(dataset.counts.values()), 'image')} to {dataset.path} in {duration(seconds)}.")
    if len(rejected := outcome.rejected):
        first = rejected.slice(0, 1).to_pylist()[0]
        log.warning(f"Rejected {plural(len(rejected), 'image')}, such as {first['id']}: {first['reason']}.")
    if not options.channels and (lost := sum(receipt.colour_lost for receipt in outcome.receipts)):
        log.warning(
            f"The sample was all grey, so {plural(lost, 'colour image')} became grey. Set channels=3 to keep colour."
        )
