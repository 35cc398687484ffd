"""The errors that are the user's to fix, and helpers for wording them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from sparkml.redaction import without_secrets

_MOST_ERRORS_SHOWN = 20
_LONGEST_MISSPELLING = 200


class SparkMLError(Exception):
    """An error that is yours to fix. Its message names what is wrong, what was found, and the way out.

    Example:
        >>> try:
        ...     sparkml.open_dataset("nowhere")
        ... except sparkml.SparkMLError as error:
        ...     print(error)
    """

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class UsageError(SparkMLError, ValueError):
    """A bad option or config. `key` is the path to the option, which lets a config add its line."""

    def __init__(self, message: str, key: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class UsageErrors(UsageError):
    """Several bad options, told together. `key` is that of the first."""

    def __init__(self, errors: Sequence[UsageError]) -> None:
        lines = [str(error) for error in errors[:_MOST_ERRORS_SHOWN]]
        if len(errors) > _MOST_ERRORS_SHOWN:
            lines.append(f"There are {len(errors) - _MOST_ERRORS_SHOWN:,} more mistakes.")
        super().__init__("\n".join(lines), errors[0].key)
        self.errors = list(errors)

    def __reduce__(self) -> tuple[Any, ...]:
        return UsageErrors, (self.errors,)


class Mistakes:
    """Gathers the errors of several checks, so that the user can mend them all at once."""

    def __init__(self) -> None:
        self.errors: list[UsageError] = []

    @contextmanager
    def under(self, *key: Any) -> Iterator[None]:
        """An error inside the block is noted as being about this key, and ends only the block."""
        try:
            yield
        except SparkMLError as raised:
            for error in raised.errors if isinstance(raised, UsageErrors) else [raised]:
                self.errors.append(UsageError(str(error), (*key, *getattr(error, "key", ()))))

    def raise_any(self) -> None:
        """Raises what has been noted, if anything has."""
        if self.errors:
            raise self.errors[0] if len(self.errors) == 1 else UsageErrors(self.errors)


def did_you_mean(word: object, known: Iterable[str], known_are: str = "The choices are") -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    words = list(known)
    close = get_close_matches(str(word)[:_LONGEST_MISSPELLING].lower(), words, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"{known_are}: {some(words, 40)}."


def some(things: Iterable[object], most: int = 5) -> str:
    """A list that is short enough to read."""
    texts = [str(thing) for thing in things]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def check_format_version(what: str, found: object, newest: int) -> None:
    """Refuses the stored thing `what` if the version that was `found` in it is later than `newest`."""
    if not isinstance(found, int) or found > newest:
        raise SparkMLError(
            f"{what} has format version {found}, and this sparkml reads up to version {newest}. Upgrade sparkml."
        )
