import gzip
import io
import os
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import sparkml
from sparkml.dataset import arrays
from sparkml.tfrecord.example import values_of

PROJECT = Path(__file__).parents[1]
TINY_BACKBONES = PROJECT / "tests/golden/backbones"
CLASSES = ("blue", "green", "red")


def shared(name):
    path = PROJECT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public test data is not at {path}")
    return path


def picture(label, number, size=(8, 8)):
    pixels = np.random.default_rng([label, number]).integers(0, 100, (*size, 3), dtype=np.uint8)
    pixels[:, :, 2 - label % 3] += 150
    return pixels


def encoded(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def put(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(textwrap.dedent(data).encode() if isinstance(data, str) else data)
    return path


def write_classes(folder, classes=CLASSES, per_class=10, size=(8, 8), first=0):
    for label, name in enumerate(classes):
        for number in range(first, first + per_class):
            put(Path(folder, name, f"{number}.png"), encoded(picture(label, number, size)))
    return Path(folder)


def write_table_of(kind, folder, count=60, size=(8, 8)):
    """Images of three colours, and a table with their labels of this kind."""
    labels = {
        "class": CLASSES,
        "multilabel": ("blue;cold", "cold", ""),
        "number": (1000, 1100, 1200),
        "sequence": ("ab", "b", "ca"),
    }[kind]
    for number in range(count):
        put(Path(folder, f"{number}.png"), encoded(picture(number % 3, number, size)))
    rows = "".join(f"{number}.png,{labels[number % 3]}\n" for number in range(count))
    return put(Path(folder, "labels.csv"), "image,label\n" + rows)


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
    return put(path, gzip.compress(data) if str(path).endswith(".gz") else data)


def records(data):
    """Every record by its id, as a dict of lists, with its split."""
    found = {}
    for shard in data._manifest.shards:
        for features in arrays.features(data._folder, shard):
            row = {name: values_of(feature) for name, feature in features.items()}
            found[row["id"][0].decode()] = {**row, "split": shard.split}
    assert len(found) == sum(data.counts.values())
    return found


def labels_of(data):
    return {name: [data.classes[index] for index in row["label"]] for name, row in records(data).items()}


def search(trainer, data=None, **options):
    """Without MLflow unless `tracking_uri=None` asks for the tests' store, since loading it takes seconds."""
    defaults = {
        "tracking_uri": "none",
        "output": "run",
        "space": {"x": sparkml.uniform(0, 1)},
        "metric": "loss",
        "mode": "min",
    }
    return sparkml.tune(trainer, data, **{**defaults, "trials": 2, "sampler": "random", "scheduler": "none", **options})


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def command_here(*arguments):
    """A command in this process, which spares it a Spark of its own."""
    from sparkml.cli.commands import app

    assert not app(list(arguments), standalone_mode=False)


def run_python(source, **options):
    return run(sys.executable, put("script.py", source), **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def helpers_left():
    """sparkml's own processes among this one's descendants."""
    lines = []
    for child in psutil.Process(os.getpid()).children(recursive=True):
        if is_alive(child.pid) and "from sparkml" in (line := " ".join(child.cmdline())):
            lines.append(line)
    return lines


def mlflow_runs(result):
    """The client, the parent run, and its children by name."""
    from mlflow import MlflowClient

    client = MlflowClient(result.tracking_uri)
    parent = client.get_run(result.run_id)
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{result.run_id}'")
    named = {child.info.run_name: child for child in children}
    assert len(named) == len(children)
    return client, parent, named
