"""For a machine with a card: make test-gpu"""

import os

import pytest

import sparkml
from sparkml.slots import gpus
from tests.helpers import mlflow_runs, search, wait_until

pytestmark = [
    pytest.mark.skipif("SPARKML_TEST_GPU" not in os.environ, reason="needs a GPU; run make test-gpu"),
    pytest.mark.usefixtures("spark"),
]


def used_megabytes():
    return gpus.readings(gpus.workstation_addresses())[0][1]


def test_a_trial_sees_one_card_and_gives_its_memory_back():
    def train(trial):
        import tensorflow as tf

        held = tf.ones((256, 1024, 1024))
        return {"loss": len(tf.config.list_physical_devices("GPU")), "on_card": "GPU" in held.device}

    before = used_megabytes()
    assert search(train, gpus=1).best.metrics == {"loss": 1, "on_card": 1}
    assert wait_until(lambda: used_megabytes() < before + 100)


def test_halves_share_a_card_and_neither_can_take_more(tmp_path):
    whole = gpus.all_cards()[0].megabytes

    def train(trial):
        import tensorflow as tf

        (tmp_path / f"began-{trial.number}").touch()
        wait_until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
        return float(tf.ones((int(whole * (0.7 if trial.number else 0.1)), 512, 512))[0, 0, 0])

    table = search(train, gpus=0.5).trials
    assert table["state"].tolist() == ["complete", "failed"] and "Out of GPU memory" in table["error"][1]


def test_a_real_search_logs_the_cards_use(shapes):
    trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn)
    result = search(trainer, shapes, space={"lr": [1e-3, 3e-3]}, metric="val_loss", gpus=1, tracking_uri=None)
    assert mlflow_runs(result)[2]["trial-000"].data.metrics["system/gpu_0_memory_usage_megabytes"] > 0
    assert sparkml.evaluate(result, shapes, gpus=1).metrics["value"][0] > 0.9
