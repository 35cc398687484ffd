"""The JSON Schema of a config, made from the verbs' signatures and options, so that it cannot fall behind them."""

from __future__ import annotations

import inspect
import json
from typing import Any, Literal, get_args, get_origin

from sparkml.config.sections import FUNCTIONS, keys_of
from sparkml.evaluation import gates
from sparkml.evaluation.options import EvaluateOptions
from sparkml.preprocess.options import PrepareOptions
from sparkml.search import samplers, schedulers
from sparkml.tuning.options import TuneOptions

_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "str": "string", "PathLike": "string", "None": "null"}
_TYPES |= {"Mapping": "object", "Sequence": "array", "tuple": "array", "Callable": "string"}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


_FUNCTION = {"type": "string", "description": "A file or a module, then a name, such as models.py:build"}
_RANGE = {"type": "array", "minItems": 2, "maxItems": 2}
_DIMENSION = _object(
    dict.fromkeys(("uniform", "loguniform", "integer"), _RANGE) | {key: {} for key in ("choice", "constant", "when")}
)
_SPECIAL = {
    "trainer": _object(
        dict.fromkeys(("keras", "estimator", "function", "input_fn", "callbacks"), _FUNCTION)
        | {key: {"type": "integer"} for key in ("steps_per_epoch", "eval_steps")}
    ),
    "space": {"type": "object", "additionalProperties": {"anyOf": [_DIMENSION, {"not": {"type": "object"}}]}},
    "gates": {"type": "object", "additionalProperties": _object({key: {"type": "number"} for key in gates.KEYS})},
    "sampler": {"enum": samplers.NAMES},
    "scheduler": {"enum": schedulers.NAMES},
    "size": {"type": ["integer", "string", "array"]},
}


def _choices(name: str) -> list[Any]:
    fields = TuneOptions.model_fields | EvaluateOptions.model_fields | PrepareOptions.model_fields
    kinds = (annotation, *get_args(annotation)) if (annotation := name in fields and fields[name].annotation) else ()
    return [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]


def _option(parameter: inspect.Parameter) -> dict[str, Any]:
    if parameter.name in _SPECIAL:
        return _SPECIAL[parameter.name]
    default = {"default": parameter.default} if isinstance(parameter.default, int | float | str) else {}
    if choices := _choices(parameter.name):
        return {"enum": choices, **default}
    words = [word.strip().partition("[")[0] for word in parameter.annotation.split("|")]
    kinds = sorted({_TYPES[word] for word in words if word in _TYPES})
    return ({"type": kinds} if kinds else {}) | default


def schema_text() -> str:
    sections = {
        verb: _object({key: _option(inspect.signature(function).parameters[key]) for key in keys_of(function)})
        | {"description": (function.__doc__ or "").partition("\n")[0]}
        for verb, function in FUNCTIONS.items()
    }
    return json.dumps(
        {"$schema": "http://json-schema.org/draft-07/schema#", "title": "sparkml", **_object(sections)}, indent=1
    )
