"""Turns each section of a config into the arguments of its verb, and checks them as the verb would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sparkml.config.values import CONVERSIONS, require_known
from sparkml.errors import Mistakes, UsageError
from sparkml.evaluation.evaluate import evaluate
from sparkml.evaluation.predict import predict
from sparkml.exporting.export import export
from sparkml.options import Option, options_of
from sparkml.preprocess.prepare import prepare
from sparkml.profiling.profile import profile
from sparkml.tuning.train import train
from sparkml.tuning.tune import tune

Arguments = dict[str, Any]
# In the order in which they run.
VERBS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (prepare, tune, train, evaluate, predict, export, profile)
}
# A config has no caller to take a DataFrame, so there `predict` needs an output too.
_REQUIRED_PATHS = {"prepare": ("source", "output")} | dict.fromkeys(("tune", "train", "predict", "export"), ("output",))
_SUPPLIED = ("model", "source")  # an earlier section may give these, once it has run


def keys_of(verb: str) -> dict[str, Option]:
    """The options that a verb's section may have, by name."""
    return {option.name: option for option in options_of(VERBS[verb]).described() if option.name != "spark"}


def checked_arguments(verb: str, section: Arguments) -> Arguments:
    """A section's arguments, with names turned into the objects that they stand for.

    Raises:
        UsageError: About every mistake that can be seen, at most one kind for each key.
    """
    keys, mistakes, arguments = keys_of(verb), Mistakes(), {}
    with mistakes.under():
        require_known(section, keys, "option")
    for key in _REQUIRED_PATHS.get(verb, ()):
        if key not in section:
            mistakes.errors.append(UsageError(f"The option {key!r} is required.", (key,)))
    for key, value in section.items():
        if key in keys:
            with mistakes.under(key):
                arguments[key] = CONVERSIONS[key](value) if key in CONVERSIONS else value

    told = {error.key[:1] for error in mistakes.errors}
    if ("space",) in told:  # these are checked against the space
        told |= {("start_points",), ("perturb",)}
    later = Mistakes()
    with later.under():
        options_of(VERBS[verb]).check({key: None for key in _SUPPLIED if key in keys} | arguments)
    mistakes.errors += [error for error in later.errors if error.key[:1] not in told]
    mistakes.raise_any()
    return arguments
