import os
import re
import signal
import time

import pytest

import sparkml
from tests.helpers import search

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def test_the_best_epochs_model_loads_with_its_custom_layer(shapes):
    import keras

    @keras.saving.register_keras_serializable("cell")
    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.top = self.add_weight(shape=(), initializer=keras.initializers.Constant(255), trainable=False)

        def call(self, images):
            return keras.ops.cast(images, "float32") / self.top

    def build(params, data):
        import tensorflow as tf

        assert tf.config.threading.get_intra_op_parallelism_threads() == int(os.environ["OMP_NUM_THREADS"])
        model = keras.Sequential([keras.Input(data.shape), Scale(), keras.layers.Flatten(), keras.layers.Dense(3)])
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([11], [params["lr"], -1.0])  # epoch 3 wrecks it
        model.compile(
            keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"]
        )
        return model

    space = {"lr": [0.05, 1e38], "batch_size": 16}
    result = search(
        sparkml.KerasTrainer(build), shapes, space=space, sampler="grid", metric="val_loss", epochs=3, parallel=1
    )
    assert result.trials["state"].tolist() == ["complete", "diverged"]
    assert set(result.best.metrics) == {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert result.best.metrics["val_accuracy"] > 0.9
    loss, _ = result.best.load_model().evaluate(*shapes.numpy("validation"), verbose=0)
    assert loss == pytest.approx(result.best.score, rel=1e-4)


def test_the_callback_reports_stops_and_resumes_with_the_optimizer(shapes, tmp_path):
    def train(trial):
        import keras
        import psutil

        model = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))

        class Witness(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs):
                if epoch == 2 and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)  # Spark's Python worker
                    signal.pause()

            def on_epoch_end(self, epoch, logs):
                logs["steps"] = int(model.optimizer.iterations)

        return model.fit(
            trial.data.tf("train", batch_size=48), epochs=99, callbacks=[Witness(), trial.callback()], verbose=0
        )

    result = search(train, shapes, metric="steps", mode="max", trials=1, epochs=4)
    assert result.trials[["state", "epochs", "attempts", "score"]].values.tolist() == [["complete", 4, 2, 8]]
    assert result.best.load_model().predict(shapes.numpy("test")[0], verbose=0).shape == (12, 3)


def test_grouped_steps_and_mirrored_devices_train_as_single_steps_on_one_device_do(shapes):
    def build(params, data):
        import keras

        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)]
        model = keras.Sequential([keras.Input(data.shape), *layers])
        model.compile(keras.optimizers.SGD(0.02), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    def train(trial):
        import tensorflow as tf

        from sparkml.training import feed

        if trial.params.get("mirrored"):  # two devices on the CPU stand in for a slot's two cards
            [cpu] = tf.config.list_physical_devices("CPU")
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
            feed.local_cards = lambda: ["/CPU:0", "/CPU:1"]
        trial.seed = 1
        sparkml.KerasTrainer(build)(trial)

    assert shapes.counts["train"] // 8 % 8  # so the last group of steps is short
    ways = [{"fit_steps_per_execution": 1}, {"fit_steps_per_execution": None}, {"mirrored": True}]
    space = {"fit_steps_per_execution": [1, None], "mirrored": [False, True], "batch_size": 8}
    points = [{"fit_steps_per_execution": 1, "mirrored": False} | way for way in ways]
    # One epoch, because `fit` starts more passes than it uses, and so shuffles later epochs in another way.
    result = search(train, shapes, space=space, start_points=points, metric="val_loss", trials=3, epochs=1)
    single, grouped, mirrored = (result.trial(number).metrics for number in range(3))
    assert [grouped, mirrored] == [pytest.approx(single, rel=1e-5)] * 2


def test_a_search_warns_once_of_trials_that_are_starved_of_input(shapes, said):
    def input_fn(mode, params, data):
        import tensorflow as tf

        def late(images, labels):
            with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(params["pause"]) or 0, [], tf.int64)]):
                return tf.identity(images), labels

        return data.tf("train").map(late) if mode == "train" else data.tf("validation")

    trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn, input_fn=input_fn)
    result = search(trainer, shapes, space={"pause": [0.01, 0.4]}, sampler="grid", metric="val_loss", epochs=4)
    assert re.findall(r"(trial-\d+): It spends much of its time waiting", said.text) == ["trial-001"]
    assert result.trial(1)._inside.state.usage[4]["input_wait_share"] > 0.5
