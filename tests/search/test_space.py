import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkml import SparkMLError, choice, constant, integer, loguniform, uniform
from sparkml.search.space import Space

NETWORK = {
    "width3": choice([8, 16], when={"depth": 3}),
    "depth": integer(1, 3),
    "act": ["relu", None],
    "sizes": constant([1, 1]),
}


@given(st.integers(), st.floats(1e-9, 1e3), st.floats(1.0001, 1e6))
def test_draws_stay_inside_the_space(seed, low, factor):
    space = Space({"a": loguniform(low, low * factor), "b": uniform(-low, low), **NETWORK})
    params = space.draw(seed)
    assert space.holds(params)
    assert low <= params["a"] <= low * factor
    assert ("width3" in params) == (params["depth"] == 3)


def test_draws_cover_both_ends_and_every_magnitude():
    draws = [Space({"n": integer(1, 3), "lr": loguniform(1e-4, 1)}).draw(seed) for seed in range(400)]
    assert {draw["n"] for draw in draws} == {1, 2, 3}
    assert 160 < sum(draw["lr"] < 1e-2 for draw in draws) < 240


def test_a_grid_has_each_conditional_point_once():
    points = list(Space(NETWORK).grid())
    assert len(points) == len(set(map(str, points))) == 2 * (1 + 1 + 2)


def test_plain_values_are_json_constants():
    space = Space({"a": (1, 2), "b": {"k": np.float32(0.5)}, "c": "text", "d": [True, 1]})
    assert [list(point.values()) for point in space.grid()] == [[[1, 2], {"k": 0.5}, "text", d] for d in (True, 1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"layers": [64, 64]}, r"layers.*twice.*constant\(\[64, 64\]\)"),
        (lambda: {"a": []}, "at least one"),
        (lambda: {"a": [len]}, "not a JSON value"),
        (lambda: {"a": float("nan")}, "not a JSON value"),
        (lambda: {"a": loguniform(0, 1)}, "above 0"),
        (lambda: {"a": uniform(2, 1)}, "low end first"),
        (lambda: {"a": integer(1, 2.5)}, "whole numbers"),
        (lambda: {"depth": [1], "a": choice([1], when={"dept": 1})}, "Did you mean 'depth'"),
        (lambda: {"depth": [1], "a": choice([1], when={"depth": 2})}, r"one of \[2\]"),
        (lambda: {"a": choice([1], when={"b": 1}), "b": choice([1], when={"a": 1})}, "circle"),
    ],
)
def test_bad_spaces_are_explained(make, message):
    with pytest.raises(SparkMLError, match=message):
        Space(make())
