"""The base of every verb's options: frozen, and checked before any side effect."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkml.errors import UsageError, did_you_mean


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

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
    wanted = problem["msg"].removeprefix("Input ")
    return UsageError(f"{key[0]} {wanted}, but is {problem['input']!r}.", key)
