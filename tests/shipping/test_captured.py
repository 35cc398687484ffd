"""Which changes in the values that user code captures are seen."""

import argparse
import collections
import dataclasses
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sparkml import EstimatorTrainer, SparkMLError
from sparkml.shipping.captured import changed_names, digest_of
from sparkml.shipping.packing import pack
from sparkml.storage import locate
from tests.helpers import run_python


@dataclasses.dataclass
class Knobs:
    scale: int

    def __call__(self, trial):
        return self.scale

    def train(self, trial):
        return self.scale


def capturing(value):
    return lambda trial: print(value)


def with_class(number):
    class Config:
        width = number

    return lambda trial: Config.width


def looped(number):
    items = [number]
    items.append(items)
    return items


def changed(one, other):
    return changed_names(pack(one, "").values, pack(other, "").values)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [1, n],
        lambda n: {"a": {"b": n}},
        lambda n: {"a", "b", n},
        lambda n: (1, [n]),
        lambda n: bytes([n]),
        lambda n: np.arange(3_000_000).clip(0, 2_999_990 + n),
        lambda n: np.eye(3)[::2].T * n,
        lambda n: np.array([{"a": n}]),
        lambda n: pd.DataFrame({"a": ["x", "y"], "b": [1, n]}),
        lambda n: collections.OrderedDict(a=n),
        lambda n: collections.defaultdict(list, a=[n]),
        lambda n: SimpleNamespace(scale=n),
        lambda n: {"a": n}.values(),
        lambda n: [min, max][n - 1 : n],
        Knobs,
        looped,
    ],
)
def test_a_changed_value_is_named_and_an_equal_one_is_not(make):
    assert changed(capturing(make(1)), capturing(make(1))) == []
    assert changed(capturing(make(1)), capturing(make(2))) == ["value"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Knobs, "self.scale"),
        (lambda n: Knobs(n).train, "self.scale"),
        (lambda n: functools.partial(print, sizes=[n]), "sizes"),
        (lambda n: lambda trial, sizes=[n]: print(sizes), "sizes"),
        (with_class, "Config.width"),
        (lambda n: EstimatorTrainer(print, steps_per_epoch=n), "self.steps_per_epoch"),
        (lambda n: EstimatorTrainer(Knobs(n)), "self.function"),
    ],
)
def test_a_value_is_seen_however_the_trainer_holds_it(make, name):
    assert (changed(make(1), make(1)), changed(make(1), make(2))) == ([], [name])


def test_a_setting_that_the_trainer_never_reads_may_change():
    def trainer(**given):
        options, config = argparse.Namespace(**given), dict(given)
        return lambda trial: options.width * config["width"]

    assert changed(trainer(width=1, trials=10), trainer(width=1, trials=20)) == []
    assert changed(trainer(width=1, trials=10), trainer(width=2, trials=10)) == ["config['width']", "options.width"]


def test_a_path_or_a_number_from_run_time_is_incidental():
    for one, other in ((Path("a"), Path("b")), (1.5, 2.5)):
        before, now = pack(capturing(one), ""), pack(capturing(other), "")
        assert (now.values, changed_names(before.incidental, now.incidental)) == ({}, ["value"])


def test_a_digest_is_the_same_in_every_process_and_hides_the_value():
    value = "{'names': {'a', 'b', 'c', 'd'}, 'password': 'hunter2', 'again': ['a' * 30] * 2}"
    script = f"from sparkml.shipping.captured import digest_of; print(digest_of({value}))"
    digests = {run_python(script, env=os.environ | {"PYTHONHASHSEED": seed}).stdout.strip() for seed in "12"}
    assert digests == {digest_of(eval(value))} and len(digests.pop()) == 16


def test_a_large_payload_travels_as_a_file_that_cannot_be_swapped():
    array = np.arange(300_000)
    bundle = pack(lambda: array.sum(), "").sent_through(locate("box"))
    [file] = Path("box").iterdir()
    with bundle.opened() as total:
        assert total() == array.sum() and not isinstance(bundle.payload, bytes)
    file.write_bytes(pack(print, "").payload)
    with pytest.raises(SparkMLError, match="has changed since the driver wrote it"):
        bundle.fetched()
