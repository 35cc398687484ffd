"""The driver's decisions, against simulated slots."""

import errno
import logging
import math
from itertools import permutations

import pytest

from sparkml import SparkMLError
from sparkml.logs import log
from sparkml.search.goal import Goal
from sparkml.search.records import EpochReported
from sparkml.search.schedulers import SCHEDULERS
from sparkml.search.trial_state import TrialState
from sparkml.slots import messages as m
from sparkml.slots.pool import Slot
from sparkml.tuning.worker_group import WorkerGroup
from tests.tuning.simulation import Simulation, falling

RAISED = m.Failed(m.Cause.ERROR, "ValueError: no", signature="line 3")
GRID = {"sampler": "grid", "space": {"x": list(range(20))}, "trials": 20}


@pytest.fixture(autouse=True)
def quiet():
    log.setLevel(logging.ERROR)
    yield
    log.setLevel(logging.INFO)


def summary(state):
    return [(each.state, each.params, each.history, each.cost, each.checkpoints) for each in state.everything]


def states(state):
    return [trial.state for trial in state.trials]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_any_order_of_events_lost_slots_and_killed_drivers_ends_with_exactly_the_trials_asked_for(scheduler, workers):
    for seed in range(25):
        simulation = Simulation(seed, slots=4, scheduler=scheduler, workers=workers, parallel=(None, 1, 2)[seed % 3])
        state = simulation.run(losses=0.02, kills=0.005)
        assert len(state.trials) == 8 and not any(simulation.workers.values())
        assert summary(simulation.replayed()) == summary(state)
        for trial in state.trials:
            assert trial.ended_well or (trial.cause, trial.lost_attempts) == (m.Cause.LOST_SLOTS, 3)
            assert list(trial.history) == list(range(1, trial.epochs + 1))
            assert trial.history == {epoch: falling(trial.params_at(epoch), epoch) for epoch in trial.history}
            assert trial.state != "complete" or trial.epochs == 6
            assert trial.state != "stopped" or trial.told_to_stop
        # Every report came with a checkpoint, so nothing that was reported has been trained again.
        reports = [(each.trial, each.epoch) for each in simulation.records if isinstance(each, EpochReported)]
        assert len(set(reports)) == len(reports)
        if scheduler != "pbt":
            assert min(state.trials, key=lambda trial: trial.params["x"]).state != "stopped"


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_maximising_decides_as_minimising_the_negated_metric_does(scheduler):
    def rising(params, epoch):
        return {"loss": -falling(params, epoch)["loss"]}

    for seed in range(5):
        low = Simulation(seed, scheduler=scheduler).run()
        high = Simulation(seed, rising, scheduler=scheduler, mode="max").run()
        assert [(each.number, each.epochs, -each.score) for each in high.ranked()] == [
            (each.number, each.epochs, each.score) for each in low.ranked()
        ]


def test_the_last_round_reruns_the_best_with_new_seeds_and_stops_none():
    for seed in range(10):
        state = Simulation(seed, confirm=2, confirm_seeds=3).run(kills=0.01)
        best = [trial.number for trial in state.ranked()[:2]]
        assert sorted(each.repeats for each in state.reruns) == sorted(best * 3)
        assert {each.state for each in state.reruns} == {"complete"} and len({each.seed for each in state.reruns}) == 6


def test_reaching_the_target_ends_the_search_for_good():
    for seed in range(10):
        simulation = Simulation(seed, trials=500, target=0.45, scheduler="none")
        state = simulation.run(losses=0.01)
        assert state.ranked()[0].score <= 0.45 and len(state.trials) < 100
        assert all(trial.is_final for trial in state.trials)
        simulation.call()
        assert simulation.driver.is_done


def test_at_the_timeout_scored_trials_are_stopped_and_the_others_have_timed_out():
    for seed in range(20):
        simulation = Simulation(seed, timeout=1, epochs=50, scheduler="none", confirm=2)
        simulation.run(until=lambda simulation=simulation: len(simulation.records) > 8)
        simulation.driver.time_out()
        state = simulation.run(losses=0.1)
        assert states(state) == ["timed_out" if trial.score is None else "stopped" for trial in state.trials]
        assert len(state.trials) == 3 and not state.reruns


def test_a_trial_that_keeps_losing_its_slot_fails_after_three_attempts():
    state = Simulation(trials=1, slots=1).run(losses=1)
    assert (states(state), state.trials[0].attempts) == (["failed"], 3)


@pytest.mark.parametrize(
    ("train", "options", "count"),
    [
        (lambda params, epoch: RAISED, {}, 4),
        (lambda params, epoch: RAISED, {"space": {"a": [1, 2], "x": list(range(20))}}, 12),
        (lambda params, epoch: {"los": 1}, {}, 2),
    ],
)
def test_the_search_stops_when_its_first_trials_fail_alike(train, options, count):
    with pytest.raises(SparkMLError, match=f"The first {count} trials all failed in the same way"):
        Simulation(train=train, slots=1, scheduler="none", **GRID | options).run()


@pytest.mark.parametrize(
    ("train", "state"),
    [
        (lambda params, epoch: RAISED if params["x"] else falling(params, epoch), "failed"),
        (lambda params, epoch: m.Failed(m.Cause.ERROR, "no", signature=str(params)), "failed"),
        (lambda params, epoch: m.Failed(m.Cause.TIMEOUT, "slow"), "timed_out"),
        (lambda params, epoch: m.Diverged("loss is nan", {"loss": math.nan}), "diverged"),
    ],
)
def test_it_goes_on_where_one_trial_is_healthy_or_the_failures_differ_or_say_nothing(train, state):
    for seed in range(10):
        assert states(Simulation(seed, train, **GRID).run())[1:] == [state] * 19


@pytest.mark.parametrize(
    ("blocked", "error"), [(m.Blocked("no GPU"), SparkMLError), (m.Blocked("x", errno.EIO), OSError)]
)
def test_a_fault_that_is_not_the_trials_stops_the_search_and_costs_no_trial(blocked, error):
    faults = [blocked]
    simulation = Simulation(train=lambda *given: faults.pop() if faults else falling(*given), scheduler="none")
    with pytest.raises(error, match=blocked.error):
        simulation.run()
    simulation.call()
    assert states(simulation.run()) == ["complete"] * 8


def test_an_adopted_checkpoint_is_lent_until_the_adopting_trial_has_gone_on():
    simulation, adopted = Simulation(scheduler="pbt", epochs=10, trials=12), 0

    def check():
        nonlocal adopted
        while simulation.starts:
            start = simulation.starts.pop()
            if start.resume.is_adopted:
                adoption, adopted = simulation.state.get(start.trial).adoptions[-1], adopted + 1
                assert (adoption.donor, adoption.epoch) in simulation.driver.lent_checkpoints()
                assert (start.resume.checkpoint, start.params) == (adoption.checkpoint, adoption.params)

    simulation.run(losses=0.01, until=check)
    assert adopted > 5


KNOCK_ON = m.Ended(m.Failed(m.Cause.ERROR, "UnavailableError", may_be_knock_on=True), at=1)
COMPLETE, STOPPED, LOST = m.Ended(m.Finished("complete")), m.Ended(m.Finished("stopped")), m.Lost("gone")
EARLY, LATE, DISMISSED = m.Ended(RAISED, at=2), m.Ended(RAISED, at=3), m.Ended(m.Dismissed())


@pytest.mark.parametrize(
    ("endings", "speaker"),
    [
        ((COMPLETE, DISMISSED, COMPLETE), 0),
        ((COMPLETE, LOST, KNOCK_ON), 0),
        ((COMPLETE, DISMISSED, EARLY), 2),
        ((STOPPED, EARLY, LOST), 0),
        ((KNOCK_ON, LATE, EARLY), 2),
        ((EARLY, LOST, KNOCK_ON), 1),
        ((DISMISSED, KNOCK_ON, DISMISSED), 1),
    ],
)
def test_the_true_cause_speaks_for_a_group_in_whatever_order_its_workers_end(endings, speaker):
    for order in permutations(range(3)):
        group = WorkerGroup(TrialState(0, {}, 0, Goal()), [Slot(m.Place("host", rank)) for rank in range(3)])
        for rank in order:
            group.note_ending(group.slots[rank], endings[rank])
        slot, ending = group.ending()
        assert slot.place.slot == speaker
        assert (
            ending == endings[speaker] or ending.outcome.error == f"Worker {speaker}: {endings[speaker].outcome.error}"
        )
