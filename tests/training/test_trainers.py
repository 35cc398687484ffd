"""What every `Trainer` promises, whatever it trains with."""

import os
import signal
import sys

import psutil
import pytest

import sparkml
from sparkml.training.trainer import Trainer, trainer_of
from tests.helpers import PROJECT, run, search, wait_until


def halving(trial):
    loss = float((trial.checkpoint / "loss").read_text()) if trial.checkpoint else 1.0
    for _ in trial.epochs():
        loss /= 2
        (trial.folder / "loss").write_text(str(loss))
        trial.report(val_loss=loss, checkpoint=trial.folder / "loss")


TRAINERS = {
    "function": halving,
    "KerasTrainer(keras_cnn)": sparkml.KerasTrainer(sparkml.models.keras_cnn),
    "EstimatorTrainer(estimator_cnn)": sparkml.EstimatorTrainer(sparkml.models.estimator_cnn),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_it_describes_itself_under_the_name_that_journals_hold(name):
    trainer = trainer_of(TRAINERS[name])
    assert isinstance(trainer, Trainer) and trainer.name == name
    has_model = name != "function"
    assert (trainer.needs_data, bool(trainer.framework), bool(trainer.default_space)) == (has_model,) * 3


def test_describing_one_loads_no_tensorflow():
    check = f"""
import sys
from {__name__} import TRAINERS, trainer_of
for trainer in map(trainer_of, TRAINERS.values()):
    trainer.framework, trainer.needs_data, trainer.default_space
print("tensorflow" in sys.modules)
"""
    assert run(sys.executable, "-c", check, cwd=PROJECT).stdout == "False\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_it_reports_each_epoch_and_goes_on_from_its_checkpoint_when_its_process_is_lost(name, shapes, tmp_path):
    trainer, marker = TRAINERS[name], tmp_path / "lost"

    def lost_after_an_epoch(trial):
        report = trial._inside.report

        def report_and_die(*arguments):
            report(*arguments)
            if not marker.exists():
                marker.touch()
                wait_until(lambda: sparkml.open_search(tmp_path / "run").trials["epochs"][0])
                os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)  # Spark's Python worker
                signal.pause()

        trial._inside.report = report_and_die
        trainer(trial)

    result = search(lost_after_an_epoch, shapes, space={"lr": 0.003}, metric="val_loss", trials=1, epochs=2)
    assert result.trials[["state", "epochs", "attempts"]].values.tolist() == [["complete", 2, 2]]
    first, second = (result.best._inside.state.history[epoch]["val_loss"] for epoch in (1, 2))
    assert result.best.score == second < first
