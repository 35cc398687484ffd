import os
import random
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from sparkml import SparkMLError
from sparkml.storage import Local, locate
from sparkml.storage.ledger import File, Ledger
from tests.helpers import put

NAMES = ["a", "b", "c", "inner/deep/d"]


def ledger():
    return Ledger.read(locate("out"), "thing")


def contents():
    files = (path for path in Path("out").rglob("*") if path.is_file() and ".sparkml" not in path.parts)
    return {str(path.relative_to("out")): path.read_bytes() for path in files}


def interrupt_after(patch, steps):
    """Raises in place of a later move or deletion, as Ctrl-C would."""
    done = count()
    for name in ("move_to", "delete_file"):

        def step(*arguments, original=getattr(Local, name)):  # noqa: B008
            if next(done) == steps:
                raise KeyboardInterrupt
            return original(*arguments)

        patch.setattr(Local, name, step)


@pytest.mark.parametrize("seed", range(30))
def test_however_writes_are_interrupted_users_files_stay_and_ours_are_all_known(seed, monkeypatch):
    rng, users = random.Random(seed), {}
    for step in range(40):
        name, action = rng.choice(NAMES), rng.choice(["write", "write", "remove", "plant", "take away"])
        if action == "plant":  # beside our files, or over one of them
            users[name] = put(f"out/{name}", f"mine {step}").read_bytes()
        elif action == "take away" and users.pop(name, None):
            Path("out", name).unlink()
        elif action in ("write", "remove"):
            wanted = {each: f"ours {step}".encode() for each in rng.sample(NAMES, 2)}
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                interrupt_after(patch, rng.randrange(10))
                if action == "remove":
                    ledger().remove()
                    assert contents() == users
                elif wanted.keys() & users.keys():
                    with pytest.raises(SparkMLError, match="so it is not replaced"):
                        ledger().write(wanted)
                else:
                    ledger().write(wanted)
                    assert contents() == users | wanted
        assert users.items() <= contents().items()
    ledger().remove()
    assert contents() == users


def test_a_link_is_never_taken_for_a_free_name():
    Path("out").mkdir()
    os.symlink("on a disk that is not mounted", "out/a")
    with pytest.raises(SparkMLError, match="out/a was not written by sparkml"):
        ledger().write({"a": b"1"})


@pytest.mark.parametrize("name", ["../a", "/etc/a", "", "a/../../b"])
def test_a_ledger_reaches_nothing_outside_its_folder(name):
    with pytest.raises(ValueError, match="not a path inside"):
        File(name)


def test_a_damaged_ledger_is_named_and_vouches_for_nothing():
    ledger().write({"a": b"1"})
    put("out/.sparkml/thing.json", "{")
    with pytest.raises(SparkMLError, match=r"thing.json is damaged"):
        ledger()
    assert contents() == {"a": b"1"}
