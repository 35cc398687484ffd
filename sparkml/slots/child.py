"""Runs one function in a new interpreter, so that its libraries, its memory and its GPU go when it ends."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import cloudpickle

from sparkml.errors import SparkMLError
from sparkml.slots import processes


def run_in_child(function: Callable[[], str], environment: dict[str, str], what: str) -> str:
    """Runs a function in a new interpreter with this environment, and returns its text. `what` names it in errors."""
    with tempfile.TemporaryDirectory(prefix="sparkml-child-") as scratch:
        folder = Path(scratch)
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        with (folder / "output").open("wb") as output:
            status = subprocess.call(
                processes.python_command(__name__, scratch),
                env={**environment, "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if (folder / "result").exists():
            return (folder / "result").read_text()
        if (folder / "error").exists():
            raise SparkMLError((folder / "error").read_text())
        said = (folder / "output").read_text(errors="replace").strip().splitlines()[-8:]
        if status < 0:
            said.insert(0, processes.describe_exit(status))
        raise SparkMLError(" ".join([f"{what} failed.", *said]))


def main(scratch: str) -> NoReturn:
    """The child's entry. It leaves its result or its error as a file in `scratch`."""
    processes.die_with_parent()
    processes.offer_to_oom_killer()
    processes.collect_garbage_rarely()
    try:
        Path(scratch, "result").write_text(pickle.loads(Path(scratch, "function").read_bytes())())
    except SparkMLError as error:
        Path(scratch, "error").write_text(" ".join(str(error).split()))
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)  # TensorFlow takes a second to shut down
