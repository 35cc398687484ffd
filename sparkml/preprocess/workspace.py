"""Runs the steps of `prepare` on Spark. Their inputs and results are Arrow files in the output's scratch folder."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkml.reports.progress import counting
from sparkml.spark.checks import require_shared, unshared
from sparkml.spark.jobs import Job
from sparkml.spark.session import Session
from sparkml.storage import Location
from sparkml.storage.causes import stopping_plainly

SCRATCH = ".unfinished"
WAY_ON = "Nothing was published. Run the same command again to go on."
Step = Callable[[pa.Table], pa.Table]
_TASKS_PER_CORE = 4  # enough to even out the load; a task costs tens of milliseconds


def write_table(path: Location, table: pa.Table) -> None:
    """Stores a table as an Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    path.write(sink.getvalue().to_pybytes())


def read_table(path: Location) -> pa.Table:
    """The reverse of `write_table`."""
    return pa.ipc.open_stream(path.read()).read_all()


class Workspace:
    """The scratch folders inside an output, and the Spark session that works in them."""

    def __init__(self, output: Location, spark: Any) -> None:
        self.output = output
        self.shards = output / SCRATCH / "shards"  # kept after a failure, for the next call to reuse
        self.temporary = output / SCRATCH / "temporary"
        self.trees: dict[Location, Any] = {}  # the folders that have been listed
        self._spark = spark

    @cached_property
    def session(self) -> Session:
        """Started on first use, so that a call with nothing to do needs no Spark."""
        session = Session(self._spark)
        require_shared(session, self.temporary)
        return session

    def clear(self, *, keep_shards: bool) -> None:
        """Deletes the working files. With `keep_shards`, finished shards stay for the next call."""
        self.temporary.delete()
        if not (keep_shards and self.shards.names()):
            self.shards.delete()
        (self.output / SCRATCH).delete_if_empty()

    def new_folder(self) -> Location:
        """A temporary folder that nothing else uses."""
        return self.temporary / uuid.uuid4().hex[:10]

    def chunks(self, table: pa.Table, fewest: int = 500, most: int = 20_000) -> list[pa.Table]:
        """Cuts a table into a few parts for each core. Each has from `fewest` to `most` rows, but for the last."""
        rows = min(most, max(fewest, -(-len(table) // (self.session.tasks_at_once() * _TASKS_PER_CORE))))
        return [table.slice(start, rows) for start in range(0, len(table), rows)]

    def map(self, title: str, step: Step, inputs: Sequence[pa.Table]) -> list[pa.Table]:
        """`step` of each input, in order. A step may run twice, or twice at once, so it writes under unique names."""
        if not inputs:
            return []
        folder, count, output = self.new_folder(), len(inputs), self.output
        sizes = []
        for index in range(count):
            table = inputs[index]
            write_table(folder / f"in/{index}", table)
            sizes.append(len(table))
        tasks = min(count, max(self.session.tasks_at_once() * _TASKS_PER_CORE, count // 16))

        def task(number: int) -> str:
            for index in range(number, count, tasks):
                if not (folder / f"in/{index}").exists():
                    raise unshared(output)
                with stopping_plainly(output, WAY_ON):
                    write_table(folder / f"out/{index}", step(read_table(folder / f"in/{index}")))
            return ""

        def done() -> int:
            return sum(sizes[int(name)] for name in (folder / "out").names() if name.isdigit())

        job = self.session.start(task, tasks, f"sparkml: {title}")
        with counting(title, sum(sizes)) as show:
            self.finish(title, job, lambda: show(done()))
        results = [read_table(folder / f"out/{index}") for index in range(count)]
        folder.delete()
        return results

    def finish(self, title: str, job: Job, tick: Callable[[], None] = lambda: None) -> Any:
        """Waits for a job and returns its result. `tick` is called meanwhile, and `title` names it in errors."""
        return job.outcome(tick, f"{title} failed, and nothing was published. Run it again to go on.")
