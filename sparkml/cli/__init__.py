"""The command line: it parses, calls and renders."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from sparkml.errors import SparkMLError, UsageError
from sparkml.logs import log
from sparkml.redaction import without_secrets


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 on failure, 2 for bad usage, 3 for a failed gate, and 130 when interrupted."""
    from sparkml.cli.commands import app

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is as clean as Ctrl-C
    if "--json" in (arguments or ()) and "PYSPARK_GATEWAY_PORT" in os.environ:
        log.setLevel(logging.ERROR)  # spark-submit merges standard error into standard output
    try:
        app(arguments, prog_name="sparkml")
    except SparkMLError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if "--debug" in (arguments or sys.argv):  # it is the trial's own, and its traceback is what was asked for
            raise
        from sparkml.storage.causes import cause_of

        print(f"Error: {without_secrets(cause_of(error) or str(error))}", file=sys.stderr)
        sys.exit(1)
