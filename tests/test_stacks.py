"""Petastorm, and what differs between the two stacks. `make test-classic` runs this file on the classic one."""

import json
import queue
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet
from scipy.special import softmax

import sparkml
from sparkml import SparkMLError
from sparkml.compat.estimator import is_native
from tests.helpers import mlflow_runs, records, search, shared

pytestmark = pytest.mark.usefixtures("spark")
classic = pytest.mark.skipif(not is_native(), reason="needs the classic stack; run make test-classic")
current = pytest.mark.skipif(is_native(), reason="for the current stack")


def test_a_petastorm_store_is_a_source_and_its_metadata_is_never_unpickled():
    store = shared("petastorm/0.7.6")
    options = {"image_column": "image_png", "label_column": "partition_key", "encoding": "raw"}
    data = sparkml.prepare(store, "data", **options)
    assert (sum(data.counts.values()), len(data.classes), data.shape) == (100, 10, (32, 16, 3))
    assert sorted(row["id2"][0] for row in records(data).values()) == [0] * 50 + [1] * 50


def test_stores_are_plain_parquet_with_row_groups_for_many_readers(shapes):
    shapes.to_petastorm("store")
    [path] = Path("store/train").glob("*.parquet")
    file = parquet.ParquetFile(path)
    assert file.num_row_groups >= 64 and file.read()["label"].to_pylist() == shapes.numpy("train")[1].tolist()
    again = sparkml.prepare("store/test", "again", splits={"test": 1})
    assert sorted(each.tobytes() for each in again.numpy("test")[0]) == sorted(
        each.tobytes() for each in shapes.numpy("test")[0]
    )


@current
@pytest.mark.slow
def test_petastorms_reader_says_which_stack_it_needs(shapes):
    with pytest.raises(SparkMLError, match=r"Petastorm cannot be imported.*pyarrow 14"):
        shapes.to_petastorm("store").tf("train")


@classic
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_petastorms_own_readers_read_the_stores(shapes):
    from petastorm import make_batch_reader, make_reader

    fed = shapes.to_petastorm("store").tf("train")
    for _ in range(5):
        assert len({image.tobytes() for images, _ in fed.as_numpy_iterator() for image in images}) == 96
    url, ids = Path("store/train").absolute().as_uri(), []
    for shard in range(8):
        with make_batch_reader(url, cur_shard=shard, shard_count=8, reader_pool_type="dummy") as reader:
            ids.append([name for batch in reader for name in batch.id])
    assert all(ids) and len({name for part in ids for name in part}) == sum(map(len, ids)) == 96
    with make_reader(url, shuffle_row_groups=False, reader_pool_type="dummy") as reader:
        assert np.array_equal([row.image for row in reader], shapes.numpy("train")[0])


@classic
def test_the_main_job_with_a_native_estimator_fed_by_petastorm(shapes):
    trainer, space = sparkml.EstimatorTrainer(sparkml.models.estimator_cnn), {"lr": [1e-2, 1e-8], "batch_size": 16}
    options = {"metric": "val_accuracy", "mode": "max", "epochs": 2, "parallel": 1, "tracking_uri": None}
    result = search(trainer, shapes.to_petastorm("store"), space=space, **options)
    assert (result.best.params["lr"], result.best.score, len(mlflow_runs(result)[2])) == (1e-2, 1, 2)
    assert sparkml.evaluate(result, shapes, slices=["label"]).metrics["value"][0] == 1


@pytest.mark.slow
def test_an_estimator_trains_on_two_workers(shapes):
    def model_fn(features, labels, mode, params):
        import tensorflow as tf

        v1 = tf.compat.v1
        logits = v1.layers.dense(
            v1.layers.flatten(tf.cast(features["image"], tf.float32) / 255), 3, kernel_initializer="zeros"
        )
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"logits": logits})
        if mode == "train":  # an autotuner, on the host or on the device, would stall the end of each epoch
            from tensorflow.core.framework.dataset_options_pb2 import Options

            def is_tuned(op):
                if op.type == "OptionsDataset":
                    tuning = Options.FromString(op.get_attr("serialized_options")).autotune_options
                    if tuning.HasField("enabled"):
                        return tuning.enabled
                return not op.inputs or is_tuned(op.inputs[0].op)

            operations = v1.get_default_graph().get_operations()
            starts = [op for op in operations if op.type in ("MakeIterator", "MultiDeviceIteratorInit")]
            assert list(map(is_tuned, starts)) == [False, False]
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        step = v1.train.GradientDescentOptimizer(0.02).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    trainer, params = sparkml.EstimatorTrainer(model_fn), {"batch_size": 96, "fit_memory": False}
    together = sparkml.train(
        trainer, shapes, output="run", params=params, epochs=3, workers=2, trial_timeout=200, tracking_uri="none"
    )
    (images, labels), weights = shapes.numpy("train"), np.zeros((193, 3))
    inputs = np.column_stack([images.reshape(96, -1) / 255, np.ones(96)])
    for _ in range(3):  # the same steps, on the whole batch
        weights -= 0.02 * inputs.T @ (softmax(inputs @ weights, 1) - np.eye(3)[labels]) / 96
    assert together.load_model().predict(images)["logits"] == pytest.approx(inputs @ weights, abs=1e-5)


@classic
def test_keras_2_trains_and_its_card_says_so(shapes):
    def train(trial):
        sparkml.KerasTrainer(sparkml.models.keras_cnn)(trial)
        card = json.loads(next(trial._inside.checkpoints.search.fetch(None).rglob("sparkml-model.json")).read_text())
        assert card["libraries"]["keras"].startswith("2.")

    params = {"lr": 0.01, "batch_size": 16, "fit_flip": "both", "fit_schedule": "cosine"}
    assert sparkml.debug_trial(train, shapes, params=params, epochs=3)[-1]["val_accuracy"] == 1


@pytest.mark.slow
def test_a_trial_leaves_the_wait_for_a_dropped_iterator_to_another_thread_unless_the_next_pass_needs_it_gone():
    def train(trial):
        import tensorflow as tf

        def generated(_=None):
            return tf.data.Dataset.from_generator(lambda: range(9), output_signature=tf.TensorSpec((), tf.int64))

        def is_dropped_aside(batches):
            iterator, threads = iter(batches.prefetch(tf.data.AUTOTUNE)), queue.SimpleQueue()
            assert next(iterator) == 0
            weakref.finalize(iterator._iterator_resource, lambda: threads.put(threading.get_ident()))
            del iterator
            return threads.get(timeout=120) != threading.get_ident()

        numbers = tf.data.Dataset.range(9)
        kinds = {
            "plain": numbers.map(lambda number: 2 * number),
            "cached": numbers.cache(str(trial.folder / "cache")),
            "generated": generated(),
            "generated_within": numbers.flat_map(generated),
        }
        assert tf.function(lambda: next(iter(numbers)))() == 0
        return {"loss": 0} | {name: is_dropped_aside(batches) for name, batches in kinds.items()}

    best = search(train, trials=1).best
    assert best.metrics == {"loss": 0, "plain": 1, "cached": 0, "generated": 0, "generated_within": 0}
    assert "Exception ignored" not in best.log
