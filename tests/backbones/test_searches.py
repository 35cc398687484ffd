"""Searches on tiny backbones, with real Spark and TensorFlow."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.backbones.features import PLAIN, VIEWS
from sparkml.card import Card
from sparkml.search.space import Space
from sparkml.serving import Predictor
from sparkml.storage import locate
from sparkml.tracking.packaging import packaged
from sparkml.tuning.backbones import views_to_cache
from sparkml.tuning.folder import verify
from tests.helpers import TINY_BACKBONES, search, write_classes, write_table_of

FINETUNE = sparkml.KerasTrainer(sparkml.models.keras_finetune)
DINO, RESNET = str(TINY_BACKBONES / "dinov2"), str(TINY_BACKBONES / "resnet-basic")
BY_ACCURACY = {"metric": "val_accuracy", "mode": "max", "sampler": "grid", "epochs": 2, "parallel": 1}


def features_of(data):
    return {path: path.stat().st_mtime_ns for path in Path(data.path).glob(".features/*/*.npz")}


def loss_from_pixels(model, data):
    images, labels = data.numpy("validation")
    return -np.log(np.asarray(model(images))[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize(
    ("space", "views"),
    [
        ({}, (PLAIN,)),
        ({"fit_flip": ["horizontal", None]}, (PLAIN, "mirrored")),
        ({"fit_flip": "both"}, tuple(VIEWS)),
        ({"fit_flip": "both", "fit_crop": 0.1}, (PLAIN,)),
        ({"fit_flip": "both", "unfreeze": 0.5}, (PLAIN,)),
        ({"fit_cache": False}, ()),
    ],
)
def test_only_features_that_some_trial_reads_are_computed(space, views):
    assert views_to_cache(Space(space)) == views


@pytest.mark.slow
def test_features_are_computed_once_and_every_kept_model_goes_from_pixels_to_classes(spark, said):
    data = sparkml.prepare(write_classes("photos", per_class=30), "data")
    folder = shutil.copytree(DINO, "dino")
    space = {
        "backbone": [folder, str(TINY_BACKBONES / "vit")],
        "unfreeze": [0, 0.5],
        "lr": 0.05,
        "fit_flip": "horizontal",
        "batch_size": 8,
    }
    result = search(FINETUNE, data, space=space, trials=4, **BY_ACCURACY)
    assert result.trials["state"].tolist() == ["complete"] * 4 and result.best.score == 1
    assert verify(locate("run"))[1] == []
    assert len(list(Path("run").rglob("model.safetensors"))) == 2

    shutil.rmtree(folder)  # the search has its own copy
    for trial in map(result.trial, range(4)):
        assert loss_from_pixels(trial.load_model(), data) == pytest.approx(trial.metrics["val_loss"], abs=1e-4)
        assert ("head was trained first" in trial.log) == bool(trial.params["unfreeze"])
    with packaged(result.best._inside.model_folder(), "run") as copy:
        moved = shutil.copytree(copy, "moved")
    assert sparkml.evaluate(moved, data, tracking_uri="none").metrics["value"][0] == 1

    cached = features_of(data)
    pin = Card.read(result.trial(1)._inside.model_folder()).backbone
    damaged = next(Path(data.path).glob(f".features/{pin.digest}*/{data._manifest.shards[0].checksum}*{PLAIN}.npz"))
    damaged.write_bytes(damaged.read_bytes()[:-200])
    said.clear()
    same = {"output": "long", "params": result.trial(1), "metric": "loss", "mode": "min", "tracking_uri": "none"}
    first = sparkml.train(FINETUNE, data, epochs=1, **same).score
    longer = sparkml.train(FINETUNE, data, epochs=2, **same)
    assert longer.score < first and longer.log.count("head was trained first") <= 1
    assert loss_from_pixels(longer.load_model(), data) == pytest.approx(longer.metrics["val_loss"], abs=1e-4)
    assert "Computing the features" not in said.text
    assert [path for path, written in features_of(data).items() if written != cached[path]] == [damaged]

    next(Path("run").rglob("model.safetensors")).write_bytes(b"")
    assert "model.safetensors" in " ".join(verify(locate("run"))[1])


@pytest.mark.slow
def test_the_cache_changes_nothing_that_is_learnt_and_skips_no_augmentation(shapes):
    def loss(**more):
        params = {"backbone": RESNET, "dropout": 0, "batch_size": 96, **more}
        return sparkml.debug_trial(FINETUNE, shapes, params=params, epochs=2)[-1]["loss"]

    assert loss() == pytest.approx(loss(fit_cache=False), abs=1e-5)
    assert loss(fit_flip="both") != pytest.approx(loss(), abs=1e-6)

    found = []
    for more in ({}, {"fit_crop": 0.2}, {"fit_randaugment": 0.2}):
        probe = sparkml.KerasTrainer(sparkml.models.keras_finetune, callbacks=lambda params: [note(found)])
        sparkml.debug_trial(probe, shapes, params={"backbone": RESNET, **more}, epochs=1)
    assert found == [(16,), (8, 8, 3), (8, 8, 3)]


def note(shapes):
    import keras

    class Note(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            shapes.append(self.model.input_shape[1:])

    return Note()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["keras_finetune", "keras_cnn"])
@pytest.mark.parametrize("kind", ["multilabel", "number"])
def test_the_built_in_keras_models_learn_tags_and_numbers(spark, kind, model):
    data = sparkml.prepare(write_table_of(kind, "photos"), "data", label_kind=kind)
    params = {"backbone": DINO, "lr": 0.1} if model == "keras_finetune" else {"lr": 0.01, "width": 4}
    trainer = sparkml.KerasTrainer(getattr(sparkml.models, model))
    epochs = sparkml.debug_trial(trainer, data, params=params | {"batch_size": 4, "dropout": 0}, epochs=4)
    best = min(epochs, key=lambda epoch: epoch["val_loss"])
    assert best["val_mae"] < 30 if kind == "number" else best["val_binary_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["multilabel", "number"])
def test_the_built_in_estimator_learns_tags_and_numbers(spark, kind):
    data = sparkml.prepare(write_table_of(kind, "photos"), "data", label_kind=kind)
    params = {"lr": 0.01, "width": 4, "batch_size": 2, "dropout": 0}
    trainer = sparkml.EstimatorTrainer(sparkml.models.estimator_cnn)
    best = search(trainer, data, space=params, metric="val_loss", trials=1, epochs=2).best
    assert best.metrics["val_mae"] < 30 if kind == "number" else best.metrics["val_binary_accuracy"] == 1


def head_fn(features, labels, mode, params):
    import tensorflow as tf

    v1 = tf.compat.v1
    logits = v1.layers.dense(features["backbone"], params["num_classes"], kernel_initializer="zeros")
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"logits": logits})
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    step = v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_global_step())
    accuracy = v1.metrics.accuracy(labels, tf.argmax(logits, 1))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops={"accuracy": accuracy})


@pytest.mark.slow
def test_an_estimator_trains_on_the_same_features_and_is_exported_whole(shapes):
    trainer = sparkml.EstimatorTrainer(head_fn, on_backbone=True)
    result = search(trainer, shapes, space={"backbone": DINO, "fit_crop": [0, 0.2], "batch_size": 4}, **BY_ACCURACY)
    assert result.trials["score"].tolist() == [1, 1]
    images, labels = shapes.numpy("validation")
    chances = np.array(Predictor(Path(result.best._inside.model_folder().path)).predict_all(images)["probabilities"])
    assert -np.log(chances[np.arange(12), labels]).mean() == pytest.approx(result.best.metrics["val_loss"], abs=1e-4)
    assert sparkml.export(result, "shipped").agreement == 1
    with pytest.raises(SparkMLError, match="stays frozen"):
        search(trainer, shapes, output="other", space={"backbone": DINO, "unfreeze": 0.2}, **BY_ACCURACY)


@pytest.mark.slow
def test_two_workers_and_a_sidecar_train_on_cached_features(shapes):
    params = {"backbone": DINO, "lr": 0.05, "batch_size": 8}
    same = {"params": params, "epochs": 2, "metric": "val_accuracy", "mode": "max", "tracking_uri": "none"}
    trial = sparkml.train(FINETUNE, shapes, output="run", workers=2, validation="sidecar", **same)
    assert loss_from_pixels(trial.load_model(), shapes) == pytest.approx(trial.metrics["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_an_application_with_a_file_of_weights_is_cached_too(spark):
    import keras

    original = keras.applications.MobileNet(include_top=False, weights=None, input_shape=(32, 32, 3), pooling="avg")
    original.save_weights("backbone.weights.h5")
    data = sparkml.prepare(write_classes("photos", size=(32, 32)), "data")
    with pytest.raises(SparkMLError, match="Did you mean 'MobileNet'"):
        search(FINETUNE, data, space={"backbone": "Mobilenet"}, **BY_ACCURACY)
    space = {"backbone": "MobileNet", "weights": "backbone.weights.h5"}
    model = search(FINETUNE, data, space=space, trials=1, **BY_ACCURACY).best.load_model()
    assert features_of(data) and np.array_equal(model.layers[1].layers[-1].get_weights()[0], original.get_weights()[0])
