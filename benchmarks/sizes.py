"""What large inputs cost: the driver's memory for an array that a trainer captures, and the time to check a config."""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import sparkml
from benchmarks.common import scratch
from sparkml.config.runner import Config

ARRAY_BYTES = 150_000_000
_TUNE = "tune:\n  trainer: {function: model.py:train}\n  output: run\n  metric: loss\n  mode: min\n"
# Each makes a config of about `n` bytes.
CONFIGS = {
    "choices": lambda n: f"{_TUNE}  space: {{x: {list(range(n // 8))}}}",
    "conditions": lambda n: (
        f"{_TUNE}  space:\n"
        + "".join(f"    p{at}: {{choice: [1, 2], when: {{p{at + 1}: 1}}}}\n" for at in range(n // 50))
        + f"    p{n // 50}: [1, 2]"
    ),
    "start points": lambda n: (
        f"{_TUNE}  space: {{x: {list(range(n // 24))}}}\n"
        f"  start_points: [{', '.join(f'{{x: {at}}}' for at in range(n // 24))}]"
    ),
    "unknown keys": lambda n: _TUNE + "".join(f"  key{at}: 1\n" for at in range(n // 16)),
    "spaces": lambda n: f"{_TUNE}  experiment: a{' ' * n}b",
    "digits": lambda n: f"{_TUNE}  space: {{x: {'1' * (n // 2)}x}}\n  timeout: {'1' * (n // 2)}x",
    "brackets": lambda n: f"{_TUNE}  space: [{('[' * 30 + ']' * 30 + ',') * (n // 61)}]",
}


def high_water_marks() -> dict[str, float]:
    """The most memory that this process and its JVM have had, in MB."""
    jvms = [child for child in psutil.Process().children(recursive=True) if child.name() == "java"]
    marks = {}
    for name, process in (("Python", psutil.Process()), ("JVM", jvms[0])):
        marks[name] = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
    return marks


def captured_array() -> None:
    """The peak of a search with a large array, less that of the same search with a tiny one."""
    peaks = []
    for size in (8, ARRAY_BYTES):
        array = np.random.default_rng(0).random(size // 8)
        options = {"space": {"x": [1, 2, 3, 4]}, "metric": "loss", "mode": "min", "trials": 4, "tracking_uri": "none"}
        sparkml.tune(lambda trial, array=array: array.mean(), output=f"run-{size}", **options)
        peaks.append(high_water_marks())
    added = {name: round(peaks[1][name] - peaks[0][name]) for name in peaks[0]}
    print(
        f"A captured array of 150 MB adds, with itself, in MB: {added}: {sum(added.values()) / 150:.1f} times its size"
    )


def configs() -> None:
    """Four times the size should take four times as long."""
    Path("model.py").write_text("def train(trial): ...")
    for name, make in CONFIGS.items():
        seconds = []
        for size in (250_000, 1_000_000):
            Path("a.yaml").write_text(make(size))
            began = time.perf_counter()
            with suppress(sparkml.SparkMLError):
                Config("a.yaml")
            seconds.append(time.perf_counter() - began)
        print(f"{name}: {seconds[0]:.2f} s at 250 kB, and {seconds[1]:.2f} s at 1 MB")


if __name__ == "__main__":
    with scratch():
        captured_array()
        configs()
