"""The base of every verb's options: frozen, and checked before any side effect."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sparkml.errors import UsageError, did_you_mean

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


def _read_duration(given: Any) -> Any:
    if not isinstance(given, str) or re.fullmatch(r"[\d.e+\s]+", given):
        return given.total_seconds() if hasattr(given, "total_seconds") else given
    part = rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_UNITS, key=len, reverse=True))})s?"
    if not re.fullmatch(f"({part})+", text := given.strip().lower()):
        raise UsageError(f"{given!r} should be a number of seconds, or a duration such as 90s, 5m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))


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
        """Builds the options, or raises a UsageError about the first one that is wrong."""
        for key in given:
            if key not in cls.model_fields:
                hint = did_you_mean(key, cls.model_fields, "The options are")
                raise UsageError(f"There is no option {key!r}. {hint}", (key,))
        for key, value in given.items():
            # pydantic would read `trials: yes` as 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                raise UsageError(f"{key} cannot be {value}. Give it a value of its own kind.", (key,))
        try:
            return cls(**given)
        except ValidationError as error:
            raise _explain(error.errors()[0]) from None


def _explain(problem: Mapping[str, Any]) -> UsageError:
    key = tuple(problem["loc"][:1])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        return UsageError(str(cause), key + cause.key)
    if problem["type"] == "missing":
        return UsageError(f"The option {key[0]!r} is required.", key)
    wanted = problem["msg"].removeprefix("Input ").partition(", unable to")[0]
    return UsageError(f"{key[0]} {wanted}, but is {problem['input']!r}.", key)
