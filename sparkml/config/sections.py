"""Turns each section of a config into the arguments of its verb, and checks them as the verb would."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from sparkml.errors import Mistakes, UsageError, did_you_mean
from sparkml.evaluation.evaluate import evaluate
from sparkml.evaluation.options import EvaluateOptions
from sparkml.evaluation.predict import PredictOptions, predict
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.prepare import prepare
from sparkml.profiling.profile import ProfileOptions, profile
from sparkml.search import space as spaces
from sparkml.shipping.reference import refer_to
from sparkml.storage import locate
from sparkml.training.estimator.trainer import EstimatorTrainer
from sparkml.training.keras.trainer import KerasTrainer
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
_MOST_METRICS = 1000
_MOST_HINTS = 100  # finding one is slow, and only the first mistakes are shown


def require_known(given: Iterable[str], known: Iterable[str], what: str) -> None:
    """Raises a UsageError about all the keys that are not known."""
    mistakes = Mistakes()
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known, f"The {what}s are") if len(mistakes.errors) < _MOST_HINTS else ""
            mistakes.errors.append(UsageError(f"There is no {what} {key!r}. {hint}", (key,)))
    mistakes.raise_any()


def _checked(
    section: Arguments, keys: list[str], required: tuple[str, ...], check: Callable[[Arguments], Any]
) -> Arguments:
    """A section's arguments, with names turned into the objects that they stand for.

    Args:
        section: As it was written.
        keys: The keys that it may have.
        required: The paths that it must have.
        check: Checks the arguments as the verb would.

    Raises:
        UsageError: About every mistake that can be seen, at most one kind for each key.
    """
    mistakes, arguments = Mistakes(), {}
    with mistakes.under():
        require_known(section, keys, "option")
    for key in required:
        if key not in section:
            mistakes.errors.append(UsageError(f"The option {key!r} is required.", (key,)))
    for key in filter(keys.__contains__, section):
        with mistakes.under(key):
            arguments[key] = _CONVERSIONS[key](section[key]) if key in _CONVERSIONS else section[key]
    told = {error.key[:1] for error in mistakes.errors}
    if ("space",) in told:  # these are checked against the space
        told |= {("start_points",), ("perturb",)}
    later = Mistakes()
    with later.under():
        check(arguments)
    mistakes.errors += [error for error in later.errors if error.key[:1] not in told]
    mistakes.raise_any()
    return arguments


def _path(given: Any) -> Any:
    locate(given)
    return given


def prepare_arguments(section: Arguments) -> Arguments:
    """The checked arguments of `prepare`."""
    keys = ["source", "output", "like", *PrepareOptions.model_fields]
    arguments = _checked(section, keys, ("source", "output"), PrepareOptions.among)
    options = PrepareOptions.among(arguments)
    return arguments | {key: getattr(options, key) for key in options.model_fields_set}


def _checker(verb: Callable[..., Any], check: Callable[[Arguments], Any], required: tuple[str, ...] = ()) -> Any:
    return lambda section: _checked(section, keys_of(verb), required, check)


def keys_of(verb: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(verb).parameters if name != "spark"]


def _check_training(arguments: Arguments) -> None:
    params, metric = arguments.get("params"), arguments.get("metric", "val_loss")
    mistakes = Mistakes()
    more: Arguments = {"space": {}, "metric": metric, "mode": "min", "scheduler": "none"}
    with mistakes.under("params"):
        if isinstance(params, dict):
            more["space"] = {name: spaces.constant(value) for name, value in params.items()}
        elif params is not None:
            locate(params)
    with mistakes.under():
        more["mode"] = mode_of(metric, arguments.get("mode"))
    with mistakes.under():
        TuneOptions.among(arguments | more)
    for error in mistakes.errors:
        error.key = tuple("params" if part == "space" else part for part in error.key)
    mistakes.raise_any()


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
    if not isinstance(given, dict):
        return given
    if len(given) > _MOST_METRICS:  # each takes reading a file
        raise UsageError(f"There may be {_MOST_METRICS} metrics of your own, and there are {len(given):,}.")
    return {name: refer_to(each) for name, each in given.items()}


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
    mistakes = Mistakes()
    for key in filter(given.__contains__, (*_TRAINERS, "input_fn", "callbacks")):
        with mistakes.under(key):
            arguments[key] = refer_to(given[key])
    mistakes.raise_any()
    function = arguments.pop(kinds[0])
    if kinds == ["function"]:
        return function
    return (KerasTrainer if kinds == ["keras"] else EstimatorTrainer)(function, **arguments)


def _space(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    space, mistakes = {}, Mistakes()
    for name, value in given.items():
        with mistakes.under(name):
            space[name] = _dimension(name, value)
    mistakes.raise_any()
    return space


def _dimension(name: str, given: Any) -> Any:
    if isinstance(given, str) and re.fullmatch(
        rf"({'|'.join(_DIMENSIONS)})\s*[(\[].*|[-\d.e]+(\s*[,;]\s*[-\d.e]+)+", given
    ):
        raise UsageError(
            f"{name} is the text {given!r}, which looks like a slip. Write a number as 0.5, a choice as [1, 2], "
            "a range as {uniform: [0, 1]}, or this very text as {constant: ...}."
        )
    if isinstance(given, list):
        spaces.choice(given)  # so that a bad list is told together with the other mistakes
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


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("source", "output", "data", "images", "like"), _path),
    "transform": refer_to,
    "trainer": _trainer,
    "space": _space,
    "metrics": _functions,
}
