"""The kinds of value that the options of several verbs take."""

import re
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema

from sparkml.errors import UsageError

_Type = TypeVar("_Type")

# pandas refuses "5 mins", and pytimeparse reads "1:30" as 90 seconds, so durations are read here.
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
    if isinstance(given, timedelta):
        return given.total_seconds()
    if not isinstance(given, str) or re.fullmatch(r"[\d.e+\s]+", given):
        return given
    text = given.strip().lower()
    parts = _DURATION_PART.findall(text) if len(text) < _LONGEST_DURATION else []
    if not parts or _DURATION_PART.sub("", text):
        raise UsageError(f"{given!r:.80} should be a number of seconds, or a duration such as 90s, 5m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def _check_gpus(gpus: float) -> float:
    if gpus and not (gpus.is_integer() or 0.01 <= gpus <= 0.5):
        raise UsageError(f"gpus should be a whole number, or a share of one card from 0.01 to 0.5, but is {gpus}.")
    return gpus


def checked_as(kind: Any) -> GetPydanticSchema:
    """For `Annotated`. An option's type says what users may pass. With this, it is checked and held as `kind`."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


class NoneInSignature:
    """For `Annotated`. The verb's signature shows None for this option, and passing None gives its default."""


# An option that pydantic leaves as it is, since only a validator, or the code that uses it, can tell if it is right.
Unchecked = Annotated[_Type, checked_as(Any)]
Gpus = Annotated[float, Field(ge=0), AfterValidator(_check_gpus)]
Duration = Annotated[
    float | str | timedelta, checked_as(Annotated[float, Field(gt=0), BeforeValidator(_read_duration)])
]


def seconds(duration: Duration | None) -> float | None:
    """The seconds of a `Duration` that has been checked."""
    assert duration is None or isinstance(duration, float)
    return duration
