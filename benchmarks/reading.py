"""Reading Fashion-MNIST through `Dataset.tf`, beside parsing and decoding PNGs one by one."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

import sparkml
from benchmarks.common import FASHION, local_spark, scratch, timed

BATCH = 128


def one_by_one(data: sparkml.Dataset) -> Any:
    wanted = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(record: Any) -> Any:
        parsed = tf.io.parse_single_example(record, wanted)
        return tf.io.decode_png(parsed["image"], 1), parsed["label"]

    records = tf.data.TFRecordDataset(data.shards("train")).shuffle(10_000)
    return records.map(parse, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def rate(batches: Any) -> float:
    """Images a second in the best of three passes. The batches are taken inside a graph, as training takes them."""
    count = tf.function(lambda: batches.reduce(0, lambda total, batch: total + tf.shape(batch[0])[0]))
    return int(count()) / min(timed(count) for _ in range(3))


def main() -> None:
    local_spark()
    raw, png = (sparkml.prepare(FASHION, encoding, encoding=encoding) for encoding in ("raw", "png"))
    usual = rate(one_by_one(png))
    print(f"one by one {usual:,.0f}/s")
    for name, memory in (("streamed", False), ("from memory", True)):
        ours = rate(raw.tf("train", batch_size=BATCH, memory=memory))
        print(f"{name} {ours:,.0f}/s: {ours / usual:.1f}x")


if __name__ == "__main__":
    with scratch():
        main()
