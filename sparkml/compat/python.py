"""Python's exit handlers, for a forked process. It ends with `os._exit`, and `atexit` has no public way to help."""

import atexit


def forget_exit_handlers() -> None:
    """Drops the handlers that this process has inherited."""
    atexit._clear()


def run_exit_handlers() -> None:
    """Runs the handlers that have been registered since, such as those that flush a trainer's files."""
    atexit._run_exitfuncs()
