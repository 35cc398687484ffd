"""Seeded walks through calls, changed options, damage and users' files, with real Spark. None may lose anything."""

import random
import uuid
from pathlib import Path

import pandas as pd
import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import put, search, write_classes

pytestmark = pytest.mark.slow
# Where users put files. Each name is one that sparkml uses, or looks like one.
PLACES = [
    *("data/labels-20240131.parquet", "data/train-0123abcd-00000-of-00001.tfrecords", "data/transform.pkl"),
    *("data/report.html", "data/.unfinished/notes", "report/metrics.csv", "report/notes.txt"),
    *("records/part-0123abcd-00000.tfrecords", "records/_notes", "run/journal/notes.md", "run/trials/notes.csv"),
    *("run/trials/trial-000/notes.txt", "run/trials/trial-003/checkpoints/epoch-1-attempt-1-1/weights"),
    *("run/trials/trial-000/checkpoints/mine/weights", "run/trials/trial-001/model/weights", "run/mlflow.json"),
    *("run/.mailbox/notes", "run/.lease/mine.json"),
]


def train(trial):
    """Trial 1 fails in its last epoch. No two epochs have the same weights or the same `stamp`."""
    for epoch in trial.epochs():
        if (trial.number, epoch) == (1, 3):
            raise ValueError("late")
        stamp = uuid.uuid4().int % 10**9
        trial.report(loss=trial.params["x"] / epoch, stamp=stamp, checkpoint=put(trial.folder / "weights", str(stamp)))


class Walk:
    def __init__(self, seed, spark):
        self.rng, self.spark = random.Random(seed), spark
        self.users, self.harmed, self.trials = {}, {}, 2

    def plant(self):
        inside = [str(folder / "mine.txt") for folder in sorted(Path().glob("run/trials/*/checkpoints/epoch-*"))]
        for name in self.rng.sample(PLACES, 3) + inside[-1:]:
            self.users[name] = put(name, f"mine {self.rng.random()}").read_bytes()

    def move_one_away(self):
        for name in self.rng.sample(sorted(self.users), min(3, len(self.users))):
            Path(name).unlink()
            del self.users[name]

    def damage(self):
        for file in self.rng.sample(found := sorted(Path().glob("run/journal/*.jsonl")), min(1, len(found))):
            data = bytearray(file.read_bytes())
            data[self.rng.randrange(len(data) - 1)] ^= 4
            self.harmed.setdefault(file, file.read_bytes())
            file.write_bytes(data)

    def prepare(self):
        data = sparkml.prepare("photos", "data", size=self.rng.choice([4, 8]), overwrite=self.rng.random() < 0.7)
        assert sum(len(data.numpy(split)[0]) for split in data.counts) == 30

    def evaluate(self):
        sparkml.evaluate(pd.DataFrame({"label": ["a", "b"], "prediction": ["a", "b"]}), output="report")

    def write_records(self):
        count = self.rng.randrange(1, 9)
        sparkml.tfrecord.write(self.spark.range(count), "records", overwrite=True)
        assert sparkml.tfrecord.read(self.spark, "records").count() == count

    def tune(self):
        rng = self.rng
        self.trials = min(3, self.trials + rng.randrange(2))  # so few that all may keep their checkpoints
        options = {"metric": rng.choice(["loss", "loss", "stamp", "los"]), "mode": rng.choice(["min", "min", "max"])}
        options |= {"resume": rng.choice(["auto", "force", "force", "salvage"]), "retry_failed": rng.random() < 0.3}
        options["overwrite"] = rng.random() < 0.15
        is_fresh = options["overwrite"] or (options["resume"] == "salvage" and self.harmed)
        weights, stamps = self.weights(), self.stamps()
        try:
            search(train, trials=self.trials, epochs=3, **options)
        finally:
            if is_fresh:
                self.harmed = {file: data for file, data in self.harmed.items() if self.stamps() is None}
            if not options["overwrite"]:
                assert weights <= self.weights(), options
            if stamps is not None and not is_fresh:
                assert stamps <= self.stamps(), options

    def weights(self):
        """Of the last checkpoint of each trial, wherever it is now."""
        lasts = ("trial-00[02]/checkpoints/epoch-3-*", "trial-001/checkpoints/epoch-2-*")
        return {file.read_bytes() for last in lasts for file in Path().glob(f"run/**/{last}/weights")}

    def stamps(self):
        """Of every epoch in the journal. None where the search is refused, as a damaged one must be."""
        try:
            trials = sparkml.open_search("run")._inside.state.trials
        except SparkMLError:
            return None
        return {metrics["stamp"] for trial in trials for metrics in trial.history.values()}


@pytest.mark.parametrize("seed", range(2))
def test_no_order_of_calls_damage_and_users_files_loses_anything(seed, spark):
    write_classes("photos")
    walk, outcomes = Walk(seed, spark), set()
    actions = [walk.prepare, walk.evaluate, walk.write_records, walk.plant, walk.move_one_away, walk.damage]
    first = [walk.prepare, walk.evaluate, walk.write_records, walk.tune, walk.plant]
    for action in first + walk.rng.choices([*actions, walk.tune], [1, 1, 1, 2, 1, 1, 8], k=30):
        try:
            action()
            outcomes.add((action.__name__, "done"))
        except SparkMLError:
            outcomes.add((action.__name__, "refused"))
        assert {name: Path(name).read_bytes() for name in walk.users} == walk.users, action.__name__
        if any(file.exists() and file.read_bytes() != data for file, data in walk.harmed.items()):
            assert walk.stamps() is None
    assert {("tune", "done"), ("tune", "refused"), ("prepare", "done")} <= outcomes
