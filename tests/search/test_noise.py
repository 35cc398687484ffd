"""What is decided on a small validation split."""

import numpy as np
import pytest

from sparkml.search.goal import Goal
from sparkml.search.noise import Noise
from sparkml.search.schedulers import SCHEDULERS


def stopped(name, accuracies, noise):
    scheduler = SCHEDULERS[name](10, noise=noise)
    return [scheduler.on_report(trial, 1, -accuracy).stop for trial, accuracy in enumerate(accuracies)]


@pytest.mark.parametrize("name", ["asha", "median"])
def test_equal_trials_are_seldom_stopped_by_chance_and_a_bad_one_still_is(name):
    rng, small = np.random.default_rng(0), Noise(50, is_share=True)
    searches = [rng.binomial(50, 0.8, 10) / 50 for _ in range(100)]
    assert np.mean([stopped(name, each, Noise()) for each in searches]) > 0.2
    assert np.mean([stopped(name, each, small) for each in searches]) < 0.02
    assert stopped(name, [0.8, 0.82, 0.78, 0.8, 0.4], small)[-1]


def test_the_margin_is_two_standard_errors_of_a_difference():
    assert Noise(50, is_share=True).margin(-0.5) == pytest.approx(0.2)
    assert Noise(200).margin(3) == pytest.approx(0.6)
    assert Noise().margin(3) == 0


def test_a_tie_goes_to_the_lower_loss_except_in_a_search_of_the_first_release():
    epochs = [{"val_accuracy": 0.9, "val_loss": loss} for loss in (0.3, float("nan"), 0.2)]
    epochs.append({"val_accuracy": 0.8, "val_loss": 0.1})
    assert min(epochs, key=Goal("val_accuracy", "max").standing) is epochs[2]
    assert min(epochs, key=Goal("val_accuracy", "max", breaks_ties=False).standing) is epochs[0]
