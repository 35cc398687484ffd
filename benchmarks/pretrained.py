"""From photos to a shipped model: python -m benchmarks.pretrained first|cache|export FOLDER

FOLDER holds a folder of photos for each class. The backbones are downloaded before any clock starts.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import sparkml
from benchmarks.common import local_spark, scratch, timed
from sparkml.backbones.choice import RECOMMENDED, BackboneChoice
from sparkml.backbones.fetching import fetch

RESNET = "hf://timm/resnet18.a1_in1k"
FINETUNE = sparkml.KerasTrainer(sparkml.models.keras_finetune)
GOAL = {"metric": "val_accuracy", "mode": "max", "epochs": 10, "tracking_uri": "none"}
TRIALS, SLOTS = 20, 2


def command(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "sparkml", *arguments], check=True, capture_output=True
    ).stdout.decode()


def first(photos: Path) -> None:
    """`init` and `run`, untouched but for the seed of the splits and of the search."""
    accuracies, times = [], []
    for seed in range(3):
        with scratch():
            started = time.perf_counter()
            command("init", str(photos))
            result = json.loads(command("run", "sparkml.yaml", f"prepare.seed={seed}", f"tune.seed={seed}", "--json"))
            times.append(time.perf_counter() - started)
        accuracies.append(result["evaluate"]["metrics"][0]["value"])
        print(f"seed {seed}: test accuracy {accuracies[-1]:.3f} in {times[-1]:.0f} s", flush=True)
    print(f"mean accuracy {statistics.mean(accuracies):.3f}, median {statistics.median(times):.0f} s")


def cache(photos: Path) -> None:
    """Without the cache this would take an hour. So one trial runs in each slot, and their time is multiplied."""
    local_spark()
    space = {"backbone": RECOMMENDED, "lr": sparkml.loguniform(3e-4, 1e-2)}
    with scratch():
        data = sparkml.prepare(photos, "data", size=168)
        same = {"scheduler": "none", **GOAL}
        cached = timed(sparkml.tune, FINETUNE, data, output="cached", space=space, trials=TRIALS, **same)
        space["fit_cache"] = False
        one_round = timed(sparkml.tune, FINETUNE, data, output="plain", space=space, trials=SLOTS, **same)
        trial = seconds_of_a_trial("plain")
    plain = one_round + (TRIALS / SLOTS - 1) * trial
    print(f"with the cache {cached:.0f} s, features included; without {trial:.0f} s a trial, so {plain:.0f} s")
    print(f"{plain / cached:.1f}x")


def seconds_of_a_trial(search: str) -> float:
    records = [json.loads(line) for file in Path(search, "journal").glob("*.jsonl") for line in file.open()]
    started, ended = (
        {each["trial"]: each["time"] for each in records if each["type"] == kind} for kind in ("started", "ended")
    )
    return statistics.mean(ended[trial] - started[trial] for trial in ended)


def export(photos: Path) -> None:
    """Half of the photos are held out, so that a difference of 0.01 is more than two of them."""
    local_spark()
    with scratch():
        data = sparkml.prepare(photos, "data", size=224, splits={"train": 0.4, "validation": 0.1, "test": 0.5})
        model = sparkml.train(FINETUNE, data, output="run", params={"backbone": RESNET, "lr": 0.01}, **GOAL)
        for name, quantize in (("savedmodel", None), ("onnx", None), ("litert", None), ("litert", "int8")):
            made = sparkml.export(model, f"{name}-{quantize}", format=name, quantize=quantize)
            accuracy = f", test accuracy {litert_accuracy(made.path, data):.3f}" if name == "litert" else ""
            print(
                f"{name}, {quantize or 'float'}: {made.size / 1e6:.1f} MB, {made.latency_ms:.1f} ms, "
                f"agreement {made.agreement:.3f}{accuracy}",
                flush=True,
            )


def litert_accuracy(folder: str, data: sparkml.Dataset) -> float:
    import tensorflow as tf

    run = tf.lite.Interpreter(f"{folder}/model.tflite", num_threads=2).get_signature_runner()
    images, labels = data.numpy("test")
    return np.mean([run(image=image[None])["probabilities"].argmax() for image in images] == labels)


if __name__ == "__main__":
    for backbone in (RECOMMENDED, RESNET):
        fetch(BackboneChoice(backbone))
    {"first": first, "cache": cache, "export": export}[sys.argv[1]](Path(sys.argv[2]).absolute())
