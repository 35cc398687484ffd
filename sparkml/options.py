"""The base of every verb's options: frozen, and checked before any side effect."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sparkml.errors import Mistakes, UsageError, UsageErrors, did_you_mean

_UNITS = {
    "ms": 0.001,
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
}
_DURATION_PART = re.compile(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_UNITS, key=len, reverse=True))})s?")
_LONGEST_DURATION = 100  # in characters


def _read_duration(given: Any) -> Any:
    if not isinstance(given, str) or re.fullmatch(r"[\d.e+\s]+", given):
        return given.total_seconds() if hasattr(given, "total_seconds") else given
    parts = _DURATION_PART.findall(text := given.strip().lower()) if len(given) < _LONGEST_DURATION else []
    if not parts or _DURATION_PART.sub("", text):
        raise UsageError(f"{given!r:.80} should be a number of seconds, or a duration such as 90s, 5m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def _check_gpus(gpus: float) -> float:
    if gpus and not (gpus.is_integer() or 0.01 <= gpus <= 0.5):
        raise UsageError(f"gpus should be a whole number, or a share of one card from 0.01 to 0.5, but is {gpus}.")
    return gpus


Duration = Annotated[float, Field(gt=0), BeforeValidator(_read_duration)]
Gpus = Annotated[float, Field(ge=0), AfterValidator(_check_gpus)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Checks those of a verb's arguments that are its options."""
        return cls.check({name: value for name, value in arguments.items() if name in cls.model_fields})

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> Self:
        """Builds the options, or raises a UsageError about all that are wrong."""
        mistakes, usable = Mistakes(), {}
        for key, value in given.items():
            with mistakes.under(key):
                if key not in cls.model_fields:
                    hint = did_you_mean(key, cls.model_fields, "The options are")
                    raise UsageError(f"There is no option {key!r}. {hint}")
                # pydantic would read `trials: yes` as 1.
                if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                    raise UsageError(f"{key} cannot be {value}. Give it a value of its own kind.")
                usable[key] = value
        try:
            options = cls(**usable)
        except ValidationError as error:
            told = {each.key[:1] for each in mistakes.errors}
            for problem in error.errors():
                if (key_path := tuple(problem["loc"][:1])) not in told:
                    told.add(key_path)
                    mistakes.errors += _explained(problem)
        mistakes.raise_any()
        return options


def _explained(problem: Mapping[str, Any]) -> list[UsageError]:
    key = tuple(problem["loc"][:1])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        errors = cause.errors if isinstance(cause, UsageErrors) else [cause]
        return [UsageError(str(error), key + error.key) for error in errors]
    if problem["type"] == "missing":
        return [UsageError(f"The option {key[0]!r} is required.", key)]
    wanted = problem["msg"].removeprefix("Input ").partition(", unable to")[0]
    return [UsageError(f"{key[0]} {wanted}, but is {problem['input']!r:.200}.", key)]
