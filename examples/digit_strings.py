"""Reads strings of digits with CTC loss, as an Estimator: python examples/digit_strings.py

Its metric needs a beam search and an edit distance, which run serially on a CPU. So a sidecar does the scoring.
The images are composed of scikit-learn's handwritten digits.
"""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import sparkml

WIDTH = 48


def compose(count: int) -> pd.DataFrame:
    digits, rng = load_digits(), np.random.default_rng(0)
    rows = []
    for _ in range(count):
        image, picks = np.zeros((8, WIDTH), np.uint8), rng.integers(0, len(digits.target), rng.integers(1, 5))
        for place, pick in enumerate(picks):
            left = 12 * place + rng.integers(0, 4)
            image[:, left : left + 8] = digits.images[pick] * 15
        rows.append({"image": image, "text": [str(digit) for digit in digits.target[picks]]})
    return pd.DataFrame(rows)


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    import tensorflow as tf

    v1 = tf.compat.v1
    columns = tf.transpose(tf.cast(features["image"][..., 0], tf.float32) / 255, (0, 2, 1))
    x = v1.layers.conv1d(columns, 64, 9, strides=2, padding="same", activation=tf.nn.relu)
    x = v1.layers.conv1d(x, 64, 3, padding="same", activation=tf.nn.relu)
    logits = tf.transpose(v1.layers.dense(x, params["num_classes"] + 1), (1, 0, 2))  # the last class is the blank
    lengths = tf.fill(tf.shape(x)[:1], WIDTH // 2)
    [decoded], _ = tf.nn.ctc_beam_search_decoder(logits, lengths, beam_width=8)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"decoded": tf.sparse.to_dense(decoded, -1)})
    places = tf.where(labels >= 0)  # labels are padded with -1
    truth = tf.SparseTensor(places, tf.gather_nd(labels, places), tf.shape(labels, tf.int64))
    loss = tf.reduce_mean(v1.nn.ctc_loss(tf.cast(truth, tf.int32), logits, lengths))
    step = v1.train.AdamOptimizer(params["lr"]).minimize(loss, v1.train.get_global_step())
    metrics = {"edit_distance": v1.metrics.mean(tf.edit_distance(decoded, truth, normalize=False))}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


def main(images: int = 6000, epochs: int = 10) -> tuple[sparkml.TrialResult, sparkml.Evaluation]:
    data = sparkml.prepare(compose(images), "data/digit-strings", label_column="text", label_kind="sequence")
    trial = sparkml.train(
        sparkml.EstimatorTrainer(model_fn),
        data,
        output="runs/digit-strings",
        params={"lr": 0.01, "batch_size": 16, "fit_schedule": "cosine"},
        metric="val_edit_distance",
        mode="min",
        epochs=epochs,
        validation="sidecar",
    )
    return trial, sparkml.evaluate(trial, data)


if __name__ == "__main__":
    print(main()[1].metrics)
