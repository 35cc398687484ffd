"""A simulation: each slice is a fresh sample of one population, whose true values are those of all samples together."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import softmax

from sparkml.evaluation import intervals
from sparkml.evaluation.slicing import OVERALL, Slicing
from sparkml.evaluation.tally import BASELINE, GROUP, GROUPS, Tally
from sparkml.evaluation.weak import weak_slices
from sparkml.labels.class_metrics import Classes
from sparkml.labels.number import Numbers
from sparkml.labels.problem import Value

SAMPLES = 600


def tallied(problem, columns, size, rng, samples=SAMPLES):
    table = pa.table(
        columns | {GROUP: rng.integers(0, GROUPS, samples * size), "s": (np.arange(samples * size) // size).astype(str)}
    )
    problems = {prefix: problem for prefix in ("", BASELINE) if prefix + "prediction" in columns}
    tally = Tally(problems, [Slicing(OVERALL, (), ()), Slicing("s", ("s",), ("s",))], None)
    tally.merge(tally.of_partition(table.to_batches()))
    return tally


def classified(count, rng, prefixes=("", BASELINE)):
    names, labels = np.array(list("abcd")), rng.choice(4, count, p=[0.4, 0.3, 0.2, 0.1])
    columns, logits = {"label": names[labels]}, rng.normal(size=(count, 4)) + 1.5 * np.eye(4)[labels]
    for prefix in prefixes:
        chances = softmax(logits := logits + rng.normal(0, 0.4, logits.shape), axis=1)
        columns |= {f"{prefix}prediction": names[chances.argmax(1)], f"{prefix}probabilities": list(chances)}
    return Classes(list(names), list(names), [2], False), columns


def measured(count, rng):
    true = rng.normal(size=count)
    given = true + rng.laplace(size=count) / 2
    return Numbers(), {"label": true, "prediction": given, f"{BASELINE}prediction": given + rng.normal(0, 0.3, count)}


@pytest.mark.parametrize("size", [60, 400])
@pytest.mark.parametrize("population", [classified, measured])
def test_intervals_cover_as_they_claim(population, size):
    rng = np.random.default_rng(size)
    tally = tallied(*population(SAMPLES * size, rng), size, rng)
    truth, samples = (pd.concat(intervals.tables(tally.problems, tally.sums[at])) for at in (0, 1))
    samples = samples.join(truth.set_index("metric")[["value", "change"]], on="metric", rsuffix="_true").dropna(
        subset="value"
    )
    covered = samples["value_true"].between(samples["low"], samples["high"]).groupby(samples["metric"]).mean()
    paired = samples.dropna(subset="change")
    paired = paired["change_true"].between(paired["change_low"], paired["change_high"]).groupby(paired["metric"]).mean()
    # With 600 samples, a true 95% is seen as at least 92% all but once in a thousand times.
    assert covered.min() >= 0.92 and covered.median() <= 0.97
    assert paired.min() >= 0.92


def test_pairing_narrows_the_interval_of_a_change():
    rng = np.random.default_rng(0)
    tally = tallied(*classified(2000, rng), 2000, rng, 1)
    row = next(intervals.tables(tally.problems, tally.sums[0])).set_index("metric").loc["log_loss"]
    assert row["change_high"] - row["change_low"] < 0.7 * (row["high"] - row["low"])


@pytest.mark.parametrize("population", [lambda *given: classified(*given, [""]), measured])
def test_noise_is_seldom_called_a_weak_slice(population):
    rngs = map(np.random.default_rng, range(60))
    assert sum(len(weak_slices(tallied(*population(2000, rng), 50, rng, 40))) > 0 for rng in rngs) <= 6


@pytest.mark.parametrize("area", [1, 1 - 1e-6, 0.999])
def test_an_area_that_is_nearly_perfect_has_a_narrow_interval(area):
    estimate = intervals.Estimate(Value(np.array(area), "unit"), np.array(80), np.array(0.5 / 80), None)
    low, high = intervals._interval(estimate)
    assert 0.94 < low < 0.96 and high >= area
