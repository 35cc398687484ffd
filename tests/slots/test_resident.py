import os

import pytest

from sparkml import SparkMLError
from sparkml.slots.resident import Resident
from tests.helpers import is_alive, wait_until


def resident(idle_seconds):
    def act(what):
        if what == "refuse":
            raise SparkMLError("It is refused.")
        return {"pid": os.getpid, "fail": lambda: 1 / 0, "die": lambda: os.kill(os.getpid(), 9)}[what]()

    return Resident(lambda: act, dict(os.environ), idle_seconds, "The work")


def test_the_process_stays_and_comes_back_after_any_failure():
    call = resident(600)
    for what, message in [("refuse", "^It is refused.$"), ("fail", "work failed. ZeroDivision"), ("die", "SIGKILL")]:
        pid = call("pid")
        assert call("pid") == pid != os.getpid()
        with pytest.raises(SparkMLError, match=message):
            call(what)
        assert not is_alive(pid)


def test_an_idle_process_ends_and_the_next_call_starts_another():
    call = resident(0.01)
    pid = call("pid")
    wait_until(lambda: not is_alive(pid))
    assert call("pid") != pid
    call.stop()
