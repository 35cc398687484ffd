"""What sparkml tells the user while it works. It all goes through the `sparkml` logger, to standard error."""

import logging
import sys

log = logging.getLogger("sparkml")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            # sys.stderr is looked up each time, because live displays and notebooks replace it.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


if not log.handlers:
    log.addHandler(_Handler())
    log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def plural(count: float, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
