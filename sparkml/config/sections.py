"""Turns each section of a config into the arguments of its verb, and checks them as the verb would."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sparkml.cluster.reference import refer_to
from sparkml.errors import SparkMLError, UsageError, did_you_mean
from sparkml.evaluation.evaluate import evaluate
from sparkml.evaluation.options import EvaluateOptions
from sparkml.evaluation.predict import PredictOptions, predict
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.prepare import prepare
from sparkml.profiling.profile import ProfileOptions, profile
from sparkml.search import space as spaces
from sparkml.storage import locate
from sparkml.training.estimator_trainer import EstimatorTrainer
from sparkml.training.keras_trainer import KerasTrainer
from sparkml.tuning.options import TuneOptions
from sparkml.tuning.train import mode_of, train
from sparkml.tuning.tune import tune

Arguments = dict[str, Any]
# These stay text where they look like numbers: `output: 2024`.
TEXT_KEYS = (
    "source",
    "output",
    "data",
    "metric",
    "experiment",
    "images",
    "like",
    "image_column",
    "label_column",
    "model",
    "baseline",
    "split",
    "register_as",
)
_RANGES = {"uniform": spaces.uniform, "loguniform": spaces.loguniform, "integer": spaces.integer}
_DIMENSIONS = (*_RANGES, "choice", "constant")
_TRAINERS = ("keras", "estimator", "function")


@contextmanager
def under(*key: Any) -> Iterator[None]:
    """An error raised inside is about this key."""
    try:
        yield
    except SparkMLError as error:
        raise UsageError(str(error), (*key, *getattr(error, "key", ()))) from None


def require_known(given: Iterable[str], known: Iterable[str], what: str) -> None:
    for key in given:
        if key not in known:
            raise UsageError(f"There is no {what} {key!r}. {did_you_mean(key, known, f'The {what}s are')}", (key,))


def _check_paths(section: Arguments, required: Iterable[str], optional: Iterable[str] = ()) -> None:
    for key in required:
        if key not in section:
            raise UsageError(f"The option {key!r} is required.")
    for key in (*required, *optional):
        if key in section:
            with under(key):
                locate(section[key])


def prepare_arguments(section: Arguments) -> Arguments:
    require_known(section, ["source", "output", "like", *PrepareOptions.model_fields], "option")
    _check_paths(section, ("source", "output"), ("images", "like"))
    if "transform" in section:
        with under("transform"):
            section = section | {"transform": refer_to(section["transform"])}
    options = PrepareOptions.check(
        {key: value for key, value in section.items() if key not in ("source", "output", "like")}
    )
    return section | {key: getattr(options, key) for key in options.model_fields_set}


def _converted(section: Arguments) -> Arguments:
    arguments = dict(section)
    for key, convert in (("trainer", _trainer), ("space", _space), ("metrics", _functions)):
        if key in section:
            with under(key):
                arguments[key] = convert(section[key])
    return arguments


def _checker(verb: Callable[..., Any], check: Callable[[Arguments], Any], required: tuple[str, ...] = ()) -> Any:
    def arguments_of(section: Arguments) -> Arguments:
        require_known(section, keys_of(verb), "option")
        _check_paths(section, required, ("data", "output", "source", "images"))
        check(arguments := _converted(section))
        return arguments

    return arguments_of


def keys_of(verb: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(verb).parameters if name != "spark"]


def _check_training(arguments: Arguments) -> None:
    params, metric = arguments.get("params"), arguments.get("metric", "val_loss")
    space = {name: spaces.constant(value) for name, value in params.items()} if isinstance(params, dict) else {}
    more = {"space": space, "metric": metric, "mode": mode_of(metric, arguments.get("mode")), "scheduler": "none"}
    try:
        TuneOptions.among(arguments | more)
    except UsageError as error:
        raise UsageError(str(error), tuple("params" if part == "space" else part for part in error.key)) from None


FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (prepare, tune, train, evaluate, predict, profile)
}
VERBS: dict[str, Callable[[Arguments], Arguments]] = {
    "prepare": prepare_arguments,
    "tune": _checker(tune, TuneOptions.among, ("output",)),
    "train": _checker(train, _check_training, ("output",)),
    "evaluate": _checker(evaluate, EvaluateOptions.among),
    "predict": _checker(predict, PredictOptions.among, ("output",)),
    "profile": _checker(profile, ProfileOptions.among),
}


def _functions(given: Any) -> Any:
    return {name: refer_to(each) for name, each in given.items()} if isinstance(given, dict) else given


def _trainer(given: Any) -> Any:
    example = "trainer should be like {keras: models.py:build}, with one of keras, estimator and function."
    if not isinstance(given, dict):
        raise UsageError(example)
    extras = (
        ("input_fn", "steps_per_epoch", "eval_steps")
        if "estimator" in given
        else ("input_fn", "callbacks") * ("keras" in given)
    )
    require_known(given, (*_TRAINERS, *extras), "key")
    kinds = [kind for kind in _TRAINERS if kind in given]
    if len(kinds) != 1:
        raise UsageError(example)
    arguments = dict(given)
    for key in given.keys() & {*_TRAINERS, "input_fn", "callbacks"}:
        with under(key):
            arguments[key] = refer_to(given[key])
    function = arguments.pop(kinds[0])
    if kinds == ["function"]:
        return function
    return (KerasTrainer if kinds == ["keras"] else EstimatorTrainer)(function, **arguments)


def _space(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    space = {}
    for name, value in given.items():
        with under(name):
            space[name] = _dimension(name, value)
    return space


def _dimension(name: str, given: Any) -> Any:
    if isinstance(given, str) and re.fullmatch(
        rf"({'|'.join(_DIMENSIONS)})\s*[(\[].*|[-\d.e]+(\s*[,;]\s*[-\d.e]+)+", given
    ):
        raise UsageError(
            f"{name} is the text {given!r}, which looks like a slip. Write a number as 0.5, a choice as [1, 2], "
            "a range as {uniform: [0, 1]}, or this very text as {constant: ...}."
        )
    if not isinstance(given, dict):
        return given
    require_known(given, (*_DIMENSIONS, "when"), "kind")
    kinds = [kind for kind in _DIMENSIONS if kind in given]
    if len(kinds) != 1:
        raise UsageError(f"{name} should have exactly one of: {', '.join(_DIMENSIONS)}.")
    kind, values, when = kinds[0], given[kinds[0]], given.get("when")
    if kind == "constant":
        return spaces.constant(values, when=when)
    if not isinstance(values, list) or (kind in _RANGES and len(values) != 2):
        raise UsageError(f"{kind} needs {'[low, high]' if kind in _RANGES else 'a list'}, but has {values!r}.")
    return _RANGES[kind](values[0], values[1], when=when) if kind in _RANGES else spaces.choice(values, when=when)
