"""How a verb's options are declared.

Each verb has one `Options` class. A field there, with its type, its default and its docstring, is the only declaration
of an option. The verb's signature and help, the keys of its config section, the JSON Schema and the table in the
manual are all made from it.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkml.errors import Mistakes, UsageError, UsageErrors, did_you_mean
from sparkml.option_types import NoneInSignature

_DOCSTRING_WIDTH = 116


class Option(NamedTuple):
    """One option, as users see it.

    Attributes:
        name: Its keyword, which is also its key in a config.
        kind: The type of what may be passed.
        default: Its default, or `inspect.Parameter.empty` if it is required.
        text: What it does, in Markdown.
        is_positional: Whether it may be passed without its keyword.
        is_none_in_signature: Whether None stands for its default.
    """

    name: str
    kind: Any
    default: Any
    text: str
    is_positional: bool
    is_none_in_signature: bool

    @property
    def is_required(self) -> bool:
        """Whether it has no default."""
        return self.default is inspect.Parameter.empty

    def takes(self, kind: type) -> bool:
        """Whether its type is this one, or a union with this one."""
        return kind in (self.kind, *get_args(self.kind))

    def as_parameter(self) -> inspect.Parameter:
        """Its part of the verb's signature."""
        how = inspect.Parameter.POSITIONAL_OR_KEYWORD if self.is_positional else inspect.Parameter.KEYWORD_ONLY
        if self.is_none_in_signature:
            return inspect.Parameter(self.name, how, default=None, annotation=self.kind | None)
        return inspect.Parameter(self.name, how, default=self.default, annotation=self.kind)


class Options(BaseModel):
    """The base of every verb's options. They are frozen, and checked before the verb has any side effect."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    @cache
    def described(cls) -> list[Option]:
        """The options: the positional ones, the required ones, this class's own, and then those of its bases."""
        kinds = get_type_hints(cls)
        declared = [name for each in cls.__mro__ for name in inspect.get_annotations(each) if name in cls.model_fields]
        options = []
        for name in dict.fromkeys(declared):
            field = cls.model_fields[name]
            default = inspect.Parameter.empty if field.is_required() else field.default
            text = " ".join((field.description or "").split())
            options.append(
                Option(name, kinds[name], default, text, field.kw_only is False, NoneInSignature in field.metadata)
            )
        return sorted(options, key=lambda option: (not option.is_positional, not option.is_required))

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> Self:
        """Builds the options, or raises a UsageError about all that are wrong."""
        mistakes, usable = Mistakes(), {}
        for key, value in given.items():
            with mistakes.under(key):
                field = cls.model_fields.get(key)
                if field is None:
                    hint = did_you_mean(key, cls.model_fields, "The options are")
                    raise UsageError(f"There is no option {key!r}. {hint}")
                # pydantic would read `trials: yes` as 1.
                if isinstance(value, bool) and field.annotation is not bool:
                    raise UsageError(f"{key} cannot be {value}. Give it a value of its own kind.")
                if value is not None or NoneInSignature not in field.metadata:
                    usable[key] = value
        try:
            options = cls(**usable)
        except ValidationError as error:
            told = {each.key[:1] for each in mistakes.errors}
            for problem in error.errors():
                key_path = tuple(problem["loc"][:1])
                if key_path not in told:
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


_Given = ParamSpec("_Given")
_Options = TypeVar("_Options", bound=Options)
_Result = TypeVar("_Result")


def verb(
    declaration: Callable[_Given, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Given, _Result]]:
    """Makes a public verb of a function that takes checked options.

    The verb takes the fields of the `Options` class as its arguments, also for a type checker. Their docstrings
    become the `Args` of its own.
    """
    assert isinstance(declaration, type) and issubclass(declaration, Options)
    options = declaration.described()

    def make(run: Callable[[Any], _Result]) -> Callable[_Given, _Result]:
        parameters = [option.as_parameter() for option in options]
        signature = inspect.Signature(parameters, return_annotation=get_type_hints(run)["return"])

        @wraps(run, assigned=("__module__", "__name__", "__qualname__"))
        def call(*arguments: _Given.args, **keywords: _Given.kwargs) -> _Result:
            try:
                given = signature.bind(*arguments, **keywords).arguments
            except TypeError as error:
                raise TypeError(f"{run.__name__}() {error}") from None
            return run(declaration.check(given))

        vars(call).update(__signature__=signature, options=declaration)
        call.__doc__ = _with_arguments(inspect.getdoc(run) or "", options)
        return call

    return make


def options_of(made: Callable[..., Any]) -> type[Options]:
    """The `Options` class that `verb` made a function from."""
    return vars(made)["options"]


def _with_arguments(docstring: str, options: list[Option]) -> str:
    lines = ["Args:"]
    for option in options:
        has_hidden_default = option.is_none_in_signature and option.default
        text = f"{option.text} The default is `{option.default!r}`." if has_hidden_default else option.text
        lines += textwrap.wrap(
            f"{option.name}: {text}", _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    return docstring.replace("Returns:", "\n".join([*lines, "", "Returns:"]), 1)
