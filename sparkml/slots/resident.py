"""A function in a process of its own that stays between calls, and ends by itself once it has been idle."""

from __future__ import annotations

import subprocess
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from sparkml.errors import SparkMLError
from sparkml.slots import processes
from sparkml.slots.child import begin, describe_failure, end


class Resident:
    """The process is started by the first call, and again by any call that finds it gone.

    Args:
        make: Is called once in each process, and returns the function.
        environment: That of the process.
        idle_seconds: How long it waits for the next call.
        what: Names the work in errors.
    """

    def __init__(
        self, make: Callable[[], Callable[[Any], Any]], environment: dict[str, str], idle_seconds: float, what: str
    ) -> None:
        self._make, self._environment, self._idle_seconds, self._what = make, environment, idle_seconds, what
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, argument: Any) -> Any:
        """What the function returns for this argument. If it raises, or its process dies, this raises SparkMLError."""
        process = self._process or self._start()
        try:
            self._connection.send(argument)
            outcome = self._connection.recv()
        except (EOFError, ConnectionError):
            status = process.wait()
            self._output.seek(0)
            failure = describe_failure(self._what, status, self._output.read())
            self.stop()
            if status == 0:  # it had been idle for too long
                return self(argument)
            raise SparkMLError(failure) from None
        except BaseException:  # its answer would be taken for that of the next call
            self.stop()
            raise
        if isinstance(outcome, SparkMLError):
            self.stop()
            raise outcome
        return outcome

    def stop(self) -> None:
        """Ends the process, if there is one."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._output.close()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                processes.python_command(__name__, str(theirs.fileno()), str(self._idle_seconds)),
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
        self._connection.send_bytes(cloudpickle.dumps(self._make))
        return self._process


def main(descriptor: str, idle_seconds: str) -> None:
    """The process's entry. It exits with 0 only for being idle."""
    begin()
    connection = Connection(int(descriptor))
    make, function = connection.recv(), None
    while function is None or connection.poll(float(idle_seconds)):
        argument = connection.recv()
        try:
            function = function or make()
            connection.send(function(argument))
        except SparkMLError as error:
            connection.send(SparkMLError(str(error)))
        except BaseException:
            traceback.print_exc()
            end(1)
    end(0)
