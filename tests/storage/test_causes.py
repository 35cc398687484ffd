import errno
import os
import socket
from pathlib import Path

import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.storage import NotAFile, locate
from sparkml.storage.causes import stopping_plainly
from tests.helpers import run_python, search, write_classes


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (errno.EIO, "Storage failed"),
        (errno.EACCES, "Permission was refused"),
        (errno.EROFS, "read-only"),
        (errno.EMFILE, "Too many files are open"),
        (errno.ECONNREFUSED, "The system reported an error"),
    ],
)
def test_only_a_fault_of_storage_is_called_one(number, words):
    with pytest.raises(SparkMLError, match=words), stopping_plainly("x", ""):
        raise OSError(number, os.strerror(number))


@pytest.mark.parametrize(
    "call",
    [
        lambda: sparkml.prepare("loop", "out"),
        lambda: sparkml.prepare("in", "loop"),
        lambda: sparkml.open_dataset("loop"),
        lambda: sparkml.open_search("loop"),
        lambda: search(print, output="loop"),
        lambda: sparkml.evaluate("loop", "in"),
        lambda: sparkml.predict("loop", "in"),
    ],
)
def test_a_looping_link_is_named_by_every_verb(call):
    os.symlink("loop", "loop")
    with pytest.raises(SparkMLError, match=r"link leads round in a loop.*loop"):
        call()


def test_a_pipe_a_socket_or_a_device_is_never_read():
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        for name in ("pipe", "socket", "/dev/zero"):
            for reading in (locate(name).read, locate(name).open):
                with pytest.raises(NotAFile):
                    reading()


@pytest.mark.slow
def test_a_dead_jvm_is_named_by_every_verb_and_costs_no_trial():
    write_classes("in")
    done = run_python(
        """
        import os, time, pandas, sparkml
        from pyspark.sql import SparkSession

        spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
        jvm = spark.sparkContext._gateway.proc.pid

        def train(trial):
            os.kill(jvm, 9)
            time.sleep(600)

        rows = pandas.DataFrame({"label": ["a"], "prediction": ["a"]})
        for call in (
            lambda: sparkml.train(train, output="run", tracking_uri="none", spark=spark),
            lambda: sparkml.prepare("in", "out", spark=spark),
            lambda: sparkml.evaluate(rows, spark=spark),
            lambda: sparkml.tfrecord.read(spark, "in"),
        ):
            try:
                call()
            except sparkml.SparkMLError as error:
                print(error)
        """
    )
    lines = done.stdout.splitlines()
    assert len(lines) == 4 and all("Spark's JVM has died" in line for line in lines), done.stdout
    assert sparkml.open_search("run").trials["state"].tolist() == ["waiting"] and not Path("out").exists()
