import functools
import pickle
import sys
import threading

import pytest

from sparkml import KerasTrainer, SparkMLError
from sparkml.shipping.packing import pack
from sparkml.shipping.reference import refer_to
from tests.helpers import put, run, run_python


def test_own_modules_travel_without_being_run_on_the_driver(tmp_path):
    put(
        "code/my-model.py",
        "import helper\nraise_here = helper.VALUE\ndef train(trial):\n    from pkg import deep\n    return deep.f()",
    )
    put("code/helper.py", "import os\nassert 'ON_EXECUTOR' in os.environ\nVALUE = 2")
    put("code/pkg/deep.py", "from . import deeper\nf = lambda: deeper.X")
    put("code/pkg/deeper.py", "X = 7")
    put("code/unused.py", "")
    bundle = pack(refer_to("code/my-model.py:train"), "The trainer")
    assert sorted(bundle.modules) == ["helper", "my-model", "pkg", "pkg.deep", "pkg.deeper"]
    put("bundle", pickle.dumps(bundle))
    (tmp_path / "code").rename("moved")
    unpack = "import pickle\nwith pickle.load(open('bundle', 'rb')).opened() as train: print(train(None))"
    assert run(sys.executable, "-c", unpack, env={"ON_EXECUTOR": "1"}).stdout == "7\n"


def test_the_unpicklable_variable_is_named():
    lock = threading.Lock()

    def helper():
        return lock

    with pytest.raises(SparkMLError, match=r"variable 'lock' in helper\(\) is a lock"):
        pack(KerasTrainer(lambda params, data: helper()), "The trainer")
    with pytest.raises(SparkMLError, match="argument 'guard' is a lock"):
        pack(functools.partial(print, guard=lock), "The trainer")


@pytest.mark.parametrize("how", ["script", "config"])
def test_code_text_follows_what_the_trainer_uses_and_nothing_else(how):
    source = """
import time
from sparkml.shipping.packing import pack
WIDTH, TRIALS = 32, 0
DEPTH = 2
STARTED = time.time()
def scale(x):
    return x * DEPTH  # a comment
def train(trial):
    return scale(1) + STARTED
if __name__ == "__main__":
    trials = 10
    print(pack(train, "").code)
"""

    def text(old="", new=""):
        if how == "script":
            return run_python(source.replace(old, new)).stdout
        return pack(refer_to(f"{put('model.py', source.replace(old, new))}:train"), "").code

    before = text()
    assert text("trials = 10", "trials = 20") == text("a comment", "another") == before
    assert text("DEPTH = 2", "DEPTH = 3") != before != text("x * DEPTH", "x + DEPTH")
