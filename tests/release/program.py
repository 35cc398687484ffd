"""A user's program, written against the first release. The tests run it with that release and then with today's code.

Each argument names a step. `LONGER=1` in the environment asks every step for more of the same work.
"""

import os
import signal
import sys
import time
from pathlib import Path

import pandas
from PIL import ImageOps

import sparkml

BORDERS = [1, 0, 1, 0]
WEIGHTS = {"x": 2}
MORE = int(os.environ.get("LONGER", "0"))


def framed(image):
    return ImageOps.expand(image, tuple(BORDERS))


def count_up(trial):
    """Notes each epoch that it begins. Trial 1 stalls in its third epoch for as long as a file says so."""
    here = Path(trial.params["here"])
    total = int((trial.checkpoint / "total").read_text()) if trial.checkpoint else 0
    for epoch in trial.epochs():
        with open(here / f"{trial.params['name']}.epochs", "a") as notes:
            print(trial.number, epoch, file=notes)
        if (trial.number, epoch) == (1, 3) and (here / "stall").exists():
            time.sleep(600)
        total += WEIGHTS["x"] * trial.params["x"]
        (trial.folder / "total").write_text(str(total))
        trial.report(total=total, checkpoint=trial.folder / "total")


def dataset():
    return sparkml.prepare("photos", "data", size=8, transform=framed)


def search(name, **more):
    space = {"x": [1, 2, 3], "here": str(Path.cwd()), "name": name}
    options = {"metric": "total", "mode": "max", "sampler": "grid", "scheduler": "none", "epochs": 3, "parallel": 1}
    return sparkml.tune(count_up, "data", output=name, space=space, trials=2 + MORE, **options, **more)


def finished():
    search("finished", tracking_uri="sqlite:///mlflow.db")


def unfinished():
    search("unfinished", tracking_uri="none")


def killed():
    """Ends this process in the middle of `unfinished`, with no chance to tidy up."""
    import threading

    def kill_when_stalled():
        while not Path("unfinished/trials/trial-001").exists() or list(
            sparkml.open_search("unfinished").trials["epochs"]
        ) != [3, 2]:
            time.sleep(0.05)
        Path("stall").rename("stalled")
        os.kill(os.getpid(), signal.SIGKILL)

    Path("stall").touch()
    threading.Thread(target=kill_when_stalled, daemon=True).start()
    unfinished()


def train(trainer, output):
    params = {"width": 4, "depth": 1, "dense": 8, "lr": 0.02, "dropout": 0, "batch_size": 8}
    sparkml.train(trainer, "data", output=output, params=params, epochs=2 + MORE, tracking_uri="none")


def keras():
    train(sparkml.KerasTrainer(sparkml.models.keras_cnn), "keras")


def estimator():
    train(sparkml.EstimatorTrainer(sparkml.models.estimator_cnn), "estimator")


def outputs():
    """The outputs that a program replaces each time it runs."""
    rows = pandas.DataFrame({"label": ["cat", "dog"] * (5 + MORE), "prediction": ["cat", "dog"] * (5 + MORE)})
    sparkml.evaluate(rows, output="evaluation", tracking_uri="none")
    answers = sparkml.predict("keras", "data", split="test", output="answers.csv", overwrite=True, tracking_uri="none")
    sparkml.tfrecord.write(answers.sparkSession.range(3 + MORE), "records", overwrite=True)
    sparkml.open_dataset("data").to_petastorm("stores")


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()
