import os
import runpy
import time

import pytest

import sparkml
from tests.helpers import PROJECT, helpers_left, search, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def test_a_slow_evaluator_skips_to_the_latest_is_restarted_and_its_scores_stop_trials(shapes, tmp_path, said):
    def build(params, data):
        import keras

        class Watched(keras.Sequential):
            def evaluate(self, *arguments, **options):
                assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
                if not (tmp_path / "crashed").exists():
                    (tmp_path / "crashed").touch()
                    os.abort()
                wait_until((tmp_path / "epoch-4").exists)  # so training cannot have waited for it
                return super().evaluate(*arguments, **options)

        model = Watched(
            [keras.Input(data.shape), keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)]
        )
        model.compile(keras.optimizers.SGD(params["lr"]), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    def callbacks(params):
        import keras

        def begin(epoch, logs):
            (tmp_path / f"epoch-{epoch}").touch()
            time.sleep(0.6 if params["lr"] < 0.01 else 0)

        return [keras.callbacks.LambdaCallback(on_epoch_begin=begin), keras.callbacks.EarlyStopping()]

    trainer = sparkml.KerasTrainer(build, callbacks=callbacks)
    options = {"sampler": "grid", "metric": "val_loss", "validation": "sidecar", "parallel": 1, "scheduler": "asha"}
    result = search(trainer, shapes, space={"lr": [0.05, 1e-9]}, epochs=24, **options)
    assert result.trials["state"].tolist() == ["complete", "stopped"]
    for trial in result._inside.state.trials:
        assert trial.epochs in trial.costs()
    assert len(result.best._inside.state.costs()) < 24 and "The evaluator crashed, and is being restarted" in said.text
    assert said.text.count("EarlyStopping does nothing") == 1
    images, labels = shapes.numpy("validation")
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(True)(labels, result.best.load_model()(images.astype("float32")))
    assert float(loss) == pytest.approx(result.best.score, rel=1e-4) and helpers_left() == []


def test_the_ctc_example_reads_digits_as_an_estimator():
    trial, evaluation = runpy.run_path(str(PROJECT / "examples/digit_strings.py"))["main"](images=3000, epochs=3)
    assert trial.score < 0.5 and 3 in trial._inside.state.costs()
    values = evaluation.metrics.set_index("metric")["value"]
    assert values["edit_distance"] < 1 and values["exact_match"] > 0.4
