"""The errors that are the user's to fix, and helpers for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from sparkml.redaction import without_secrets


class SparkMLError(Exception):
    """Names the thing that is wrong, what was found, and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class UsageError(SparkMLError, ValueError):
    """A bad option or config. `key` is the path to the option, which lets a config add its line."""

    def __init__(self, message: str, key: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


def did_you_mean(word: object, known: Iterable[str], known_are: str = "The choices are") -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    words = list(known)
    close = get_close_matches(str(word).lower(), words, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"{known_are}: {some(words, 40)}."


def some(things: Iterable[object], most: int = 5) -> str:
    """A list that is short enough to read."""
    texts = [str(thing) for thing in things]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def check_format_version(what: str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise SparkMLError(
            f"{what} has format version {found}, and this sparkml reads up to version {newest}. Upgrade sparkml."
        )
