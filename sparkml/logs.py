"""What sparkml tells the user while it works. It all goes through the `sparkml` logger, to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sparkml.redaction import without_secrets

log = logging.getLogger("sparkml")
_least = ContextVar("least", default=logging.NOTSET)
_gathering: ContextVar[list[tuple[int, str]] | None] = ContextVar("gathering", default=None)


@contextmanager
def quietly(*, warnings_too: bool = False) -> Iterator[None]:
    """Progress is not told from this thread."""
    token = _least.set(logging.ERROR if warnings_too else logging.WARNING)
    try:
        yield
    finally:
        _least.reset(token)


@contextmanager
def gathered(messages: list[tuple[int, str]]) -> Iterator[None]:
    """What this thread logs is added to `messages`, with its level, and is not shown."""
    token = _gathering.set(messages)
    try:
        yield
    finally:
        _gathering.reset(token)


def is_talking() -> bool:
    """Whether news of progress is being shown to the user."""
    return log.isEnabledFor(logging.INFO) and _least.get() <= logging.INFO


def _is_shown(record: logging.LogRecord) -> bool:
    if (messages := _gathering.get()) is not None:
        messages.append((record.levelno, record.getMessage()))
    return messages is None and record.levelno >= _least.get()


log.addFilter(_is_shown)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            # sys.stderr is looked up each time, because live displays and notebooks replace it.
            print(prefix + without_secrets(record.getMessage()), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


if not log.handlers:
    log.addHandler(_Handler())
    log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def plural(count: float, noun: str) -> str:
    """Such as "1 class" or "1,200 images"."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"
