from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.stopping import replay, sample_curves
from sparkml.search.schedulers import GO_ON, SCHEDULERS, STOP, SchedulerName
from tests.helpers import shared

reports = st.lists(st.tuples(st.integers(0, 7), st.integers(1, 12), st.floats(-1e6, 1e6)), max_size=80)


@pytest.mark.parametrize("name", SCHEDULERS)
@given(reports=reports)
def test_any_order_of_reports_is_safe_and_spares_the_leader_and_the_last_epoch(name, reports):
    scheduler, best, seen = SCHEDULERS[name](12), np.inf, set()
    for trial, epoch, loss in reports:
        decision = scheduler.on_report(trial, epoch, loss)
        if loss <= best or epoch == 12 or (trial, epoch) in seen or epoch < (scheduler.first_verdict or np.inf):
            assert decision == GO_ON
        if decision.donor is not None:
            assert (
                scheduler.changes_params
                and decision.donor != trial
                and (decision.donor, epoch) in scheduler.donors() & seen
            )
        best = min(best, loss)
        seen.add((trial, epoch))


@pytest.mark.parametrize("name", SCHEDULERS)
@given(reports=reports)
def test_decisions_do_not_depend_on_the_metrics_scale(name, reports):
    one, other = SCHEDULERS[name](12), SCHEDULERS[name](12)
    for trial, epoch, loss in reports:
        assert one.on_report(trial, epoch, round(loss)) == other.on_report(trial, epoch, round(loss) * 1024)


def test_every_scheduler_is_in_the_options_type():
    assert get_args(SchedulerName) == tuple(SCHEDULERS)


def test_asha_keeps_the_best_third_even_of_trials_that_skip_the_rung():
    scheduler = SCHEDULERS["asha"](9)
    decisions = [scheduler.on_report(trial, 2, loss) for trial, loss in enumerate([5, 6, 4, 4.5, 4.7, 1])]
    assert decisions == [GO_ON, STOP, GO_ON, GO_ON, STOP, GO_ON]


def test_asha_stops_a_well_ranked_trial_that_cannot_catch_up():
    def last_epoch(curve):
        scheduler = SCHEDULERS["asha"](20)
        for epoch in range(1, 21):
            for trial, loss in enumerate([1 / epoch, 9, 9, 9, 9, 9]):
                scheduler.on_report(trial, epoch, loss)
        return next((epoch for epoch in range(1, 21) if scheduler.on_report(9, epoch, curve(epoch)).stop), 20)

    assert last_epoch(lambda epoch: 2) == 4
    assert last_epoch(lambda epoch: {1: 2.5, 2: 2.4, 3: 2, 4: 2.1, 5: 2.1}.get(epoch, 0.01)) == 20
    assert last_epoch(lambda epoch: 2.05 - epoch / 10) == 20


def test_the_median_rule_waits_for_four_others():
    scheduler = SCHEDULERS["median"](9)
    assert [scheduler.on_report(trial, 1, loss).stop for trial, loss in enumerate([1, 2, 3, 4, 3.5, 2.5])] == [
        0,
        0,
        0,
        0,
        1,
        0,
    ]


def test_the_default_meets_its_bounds_on_real_learning_curves():
    outcomes = [
        replay(sample_curves(np.stack(pd.read_parquet(path)["valid_loss"]), seed), SCHEDULERS["asha"](50), 2)
        for path in sorted(shared("curves").glob("*.parquet"))
        for seed in range(1000, 1050)
    ]
    spent, regret = np.mean(outcomes, axis=0)
    assert spent <= 0.18 and regret <= 0.02
