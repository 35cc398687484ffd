"""Finds or starts the Spark session, and holds all that differs between kinds of session."""

from __future__ import annotations

import atexit
import os
import re
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sparkml.errors import SparkMLError, UsageError
from sparkml.logs import log
from sparkml.spark.checks import require_java
from sparkml.storage.causes import SPARK_IS_GONE, is_lost_spark
from sparkml.version import __version__

Task = Callable[[Iterator[Any]], Iterator[Any]]
_LOCAL = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
}


def find_session(spark: Any = None) -> Any:
    """The session that was given, else the active one, else None. Starts nothing."""
    if spark is not None:
        if not hasattr(spark, "range"):
            raise UsageError(f"spark should be a SparkSession, but is {type(spark).__name__}.")
        return spark
    if "pyspark" in sys.modules:
        from pyspark.sql import SparkSession

        with suppress(Exception):
            return SparkSession.active()
    return None


def _master_is_chosen() -> bool:
    """Under spark-submit and its kin, the command line says where to run."""
    names = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "MASTER")
    return any(name in os.environ for name in names) or "--master" in os.environ.get("PYSPARK_SUBMIT_ARGS", "")


def will_start_local(spark: Any) -> bool:
    return find_session(spark) is None and not _master_is_chosen()


@contextmanager
def _output_sent_to(path: str) -> Iterator[None]:
    """Processes started meanwhile write there for life. The JVM prints warnings that no log setting stops."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = [os.dup(1), os.dup(2)]
    with open(path, "ab") as file:
        try:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
            yield
        finally:
            for target, descriptor in enumerate(saved, 1):
                os.dup2(descriptor, target)
                os.close(descriptor)


@contextmanager
def quick_jvm() -> Iterator[None]:
    """A local JVM only hands out tasks. Without its optimising compiler it starts in half the CPU time."""
    is_users = "SPARK_SUBMIT_OPTS" in os.environ
    os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1")
    try:
        yield
    finally:
        if not is_users:  # or it would slow every Spark job that the user starts from this process
            del os.environ["SPARK_SUBMIT_OPTS"]


def _start_local(settings: dict[str, str]) -> Any:
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import SparkSession

    conf = SparkConf().setMaster("local[*]").setAppName("sparkml").setAll([*_LOCAL.items(), *settings.items()])
    with quick_jvm():
        context = SparkContext.getOrCreate(conf)
    _use_our_python(context)
    # The first job has to start Spark's Python daemon. This one does so while the session is being made.
    Job(context.parallelize([0], 1).map(int).collect, lambda: None)
    return SparkSession.builder.getOrCreate()


def _use_our_python(context: Any) -> None:
    """Spark would take the `python3` on PATH, which is not this one unless its environment is activated."""
    if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable


def _start() -> Any:
    from pyspark.sql import SparkSession

    if _master_is_chosen():
        builder = SparkSession.builder
        if "SPARK_REMOTE" not in os.environ:
            builder = builder.config("spark.log.level", os.environ.get("SPARKML_SPARK_LOG", "OFF"))
        return builder.getOrCreate()
    require_java()
    log.info("Starting Spark on this machine.")
    if "SPARKML_SPARK_LOG" in os.environ:
        return _start_local({"spark.log.level": os.environ["SPARKML_SPARK_LOG"]})
    descriptor, path = tempfile.mkstemp(prefix="sparkml-spark-", suffix=".log")
    os.close(descriptor)
    try:
        with _output_sent_to(path):
            return _start_local({})
    except Exception as error:
        with open(path, errors="replace") as file:
            said = file.read()[-1500:].strip() or str(error)
        raise SparkMLError(f"Spark did not start. It said:\n{said}") from None
    finally:
        os.unlink(path)


def _stop_at_exit(spark: Any) -> None:
    """Left alone, the JVM and its Python workers would outlive this process by a moment."""
    gateway = spark.sparkContext._gateway

    def stop() -> None:
        with suppress(Exception):
            spark.stop()
            gateway.proc.stdin.close()
            gateway.proc.wait(10)

    atexit.register(stop)


def to_arrow(frame: Any) -> Any:
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()
    import pyarrow as pa
    from pyspark.sql.pandas.types import to_arrow_schema

    batches = frame._collect_as_arrow()  # Spark 3
    return pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()


def _shipped(task: Task) -> Task:
    """Every task of sparkml's goes through here."""
    import cloudpickle

    packed, ours = cloudpickle.dumps(task), __version__

    def run(batches: Iterator[Any]) -> Iterator[Any]:
        # This names nothing of sparkml's, so that it loads where sparkml is absent or of another version.
        import importlib.util
        import pickle
        import socket
        import sys

        theirs = importlib.util.find_spec("sparkml") and importlib.import_module("sparkml").__version__
        if theirs != ours:
            raise RuntimeError(
                f"\nsparkml.errors.SparkMLError: {sys.executable} on {socket.gethostname()} has "
                f"{f'sparkml {theirs}' if theirs else 'no sparkml'}, and the driver has {ours}. Install that "
                "there, or set spark.pyspark.python (PYSPARK_PYTHON) to a Python that has it."
            )
        yield from pickle.loads(packed)(batches)
        # Before each task Spark invalidates the import caches, and every zip importer then reads its whole
        # archive again. That was most of a short task's time. Importers come back when they are needed.
        for path, finder in list(sys.path_importer_cache.items()):
            if type(finder).__name__ == "zipimporter":
                del sys.path_importer_cache[path]

    return run


class Session:
    """A classic or a Connect session, seen through the few things that sparkml needs of it."""

    def __init__(self, spark: Any = None) -> None:
        ours = will_start_local(spark)
        self.spark = find_session(spark) or _start()
        self._context = None if ".connect." in type(self.spark).__module__ else self.spark.sparkContext
        if ours:
            _stop_at_exit(self.spark)
        self.master = self.setting("spark.master") or ""
        self.is_local = self._context is not None and bool(re.fullmatch(r"local(\[.*\])?", self.master))
        if self._context is not None:
            _use_our_python(self._context)
        if self.is_local and self.task_gpus:
            raise SparkMLError(
                "spark.task.resource.gpu.amount is set, and in local mode Spark then never starts a task. "
                "Remove it: sparkml hands out this machine's GPUs itself."
            )

    def setting(self, key: str) -> str | None:
        if self._context is not None:
            return self._context.getConf().get(key, None)
        try:
            return self.spark.conf.get(key, None)
        except Exception:  # a Connect server may keep its settings to itself
            return None

    @property
    def task_cores(self) -> int:
        return int(float(self.setting("spark.task.cpus") or 1))

    @property
    def task_gpus(self) -> float:
        return float(self.setting("spark.task.resource.gpu.amount") or 0)

    @property
    def has_profiles(self) -> bool:
        """Whether one job can ask for other resources than the session's."""
        return not self.is_local and not self.spark.version.startswith("3.")

    def tasks_at_once(self) -> int:
        """By cores. Exact in local mode. On a cluster, executors may yet come and go."""
        cores = self._context.defaultParallelism if self._context is not None else 2
        if self.is_local:
            threads = re.match(r"local(?:\[(\d+|\*))?", self.master)
            assert threads
            if threads[1] != "*":
                cores = int(threads[1] or 1)
            elif self.setting("spark.default.parallelism"):
                cores = os.cpu_count() or 1
        return max(1, cores // self.task_cores)

    def map(self, frame: Any, task: Task, schema: Any, gpus: float = 0) -> Any:
        """`mapInArrow`, holding `gpus` and no more where Spark allows."""
        more = {}
        if gpus != self.task_gpus and self.has_profiles:
            from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

            request = TaskResourceRequests().cpus(self.task_cores)
            more["profile"] = ResourceProfileBuilder().require(request.resource("gpu", gpus) if gpus else request).build
        return frame.mapInArrow(_shipped(task), schema, **more)

    def start(self, task: Callable[[int], str], count: int, title: str, gpus: float = 0) -> Job:
        """Runs `task(0)` to `task(count - 1)` as the tasks of one job."""
        if self._context is not None and self.is_local:  # this spares a laptop the seconds that Spark SQL takes to load
            numbers = self._context.parallelize(range(count), count)
            return self.start_action(numbers.mapPartitions(_shipped(lambda some: map(task, some))).collect, title)

        def run(batches: Iterator[Any]) -> Iterator[Any]:
            import pyarrow as pa

            for batch in batches:
                for index in batch.column(0).to_pylist():
                    yield pa.record_batch([pa.array([task(index)], pa.string())], ["outcome"])

        frame = self.map(self.spark.range(0, count, 1, count), run, "outcome string", gpus)
        return self.start_action(lambda: [row[0] for row in frame.collect()], title)

    def start_on_rows(self, frame: Any, task: Callable[[Iterator[Any]], bytes | None], title: str) -> Job:
        """Runs `task` on the Arrow batches of each partition. The result lists what the tasks returned."""
        names = frame.columns

        def run(batches: Iterator[Any]) -> Iterator[Any]:
            import pyarrow as pa

            if outcome := task(pa.RecordBatch.from_arrays(batch.columns, names) for batch in batches):
                yield pa.record_batch([pa.array([outcome])], ["outcome"])

        # mapInArrow takes a dot in a column's name for a field of a struct.
        outcomes = self.map(frame.toDF(*(f"_{at}" for at in range(len(names)))), run, "outcome binary")
        return self.start_action(lambda: [bytes(row[0]) for row in outcomes.collect()], title)

    def start_action(self, action: Callable[[], Any], title: str) -> Job:
        tag = f"sparkml-{uuid.uuid4().hex}"

        def tagged() -> Any:
            if self._context is None:
                self.spark.addTag(tag)
            else:
                self._context.addJobTag(tag)
                self._context.setJobDescription(title)
            return action()

        cancel = self.spark.interruptTag if self._context is None else self._context.cancelJobsWithTag
        return Job(tagged, lambda: cancel(tag))


class Job:
    """A Spark action that runs on a thread of its own."""

    def __init__(self, action: Callable[[], Any], cancel: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: str | None = None
        self.error_is_ours = False  # a task raised a SparkMLError, which already says what to do
        self._cancel = cancel
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(action,), name="sparkml-job", daemon=True).start()

    def _run(self, action: Callable[[], Any]) -> None:
        try:
            self.result = action()
        except BaseException as error:
            text = _wording(error)
            ours = _explained(text)
            self.error, self.error_is_ours = ours or _without_java_stack(text), bool(ours)
        finally:
            self._ended.set()

    def wait(self, seconds: float = 0) -> bool:
        """Whether the job has ended."""
        return self._ended.wait(seconds)

    def outcome(self, tick: Callable[[], None] = lambda: None, failed: str = "The Spark job failed.") -> Any:
        """Waits for the result, calling `tick` meanwhile. An interruption cancels the job."""
        try:
            while not self.wait(0.5):
                tick()
        finally:
            self.cancel()
        if self.error:
            raise SparkMLError(self.error if self.error_is_ours else f"{failed}\n{self.error}")
        return self.result

    def cancel_soon(self) -> None:
        threading.Thread(target=self.cancel, name="sparkml-cancel", daemon=True).start()

    def cancel(self) -> None:
        # A cancel that arrives just after submission is missed, so it is repeated.
        for _ in range(100):
            if self.wait():
                return
            with suppress(Exception):  # the session may be gone, and the job with it
                self._cancel()
            self.wait(0.1)


def _wording(error: BaseException) -> str:
    if is_lost_spark(error):
        return SPARK_IS_GONE
    with suppress(Exception):  # wording a Java error needs the JVM
        if text := str(error).strip():
            return text
    return SPARK_IS_GONE


def _explained(text: str) -> str | None:
    if text == SPARK_IS_GONE:
        return text
    if ours := re.search(r"^sparkml\.(?:errors|storage\.location)\.\w+(?<!NotAFile): (.*)", text, re.MULTILINE):
        return ours[1]
    if found := re.search(r'Python in worker has different version.*?(?=,? PySpark)|Cannot run program "[^"]*"', text):
        return (
            f"The executors' Python does not match the driver's: {found[0]}. Set spark.pyspark.python (PYSPARK_PYTHON) "
            f"to a Python {sys.version_info[0]}.{sys.version_info[1]} that has sparkml."
        )
    if found := re.search(r"No module named '(pyarrow|pandas|numpy)'|(Pandas|PyArrow) >= \S+ must be installed", text):
        return (
            f"The executors' Python lacks sparkml's libraries ({found[0]}). Set spark.pyspark.python to one with them."
        )
    return None


def _without_java_stack(text: str) -> str:
    if "SPARKML_SPARK_LOG" in os.environ:
        return text
    text = re.split(r"\n(?:Driver stacktrace|JVM stacktrace)", text)[0]
    lines = [line for line in text.splitlines() if line.strip() and not re.match(r"\s+(at |\.\.\. \d+ more)", line)]
    return "\n".join(lines[-12:])
