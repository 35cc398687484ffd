"""Runs the steps of `prepare` on Spark. Their inputs and results are Arrow files in the output's scratch folder."""

from __future__ import annotations

import json
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import pyarrow as pa
from typing_extensions import override

from sparkml.logs import gathered, log
from sparkml.preprocess.parts import Files, Part, PartSize, ScratchFolder, fetched, write_table
from sparkml.reports.progress import counting
from sparkml.spark.checks import require_shared, unshared
from sparkml.spark.jobs import Job
from sparkml.spark.session import Session
from sparkml.storage import Local, Location
from sparkml.storage.causes import stopping_plainly

SCRATCH = ".unfinished"
WAY_ON = "Nothing was published. Run the same command again to go on."
TASKS_PER_CORE = 4  # enough to even out the load; a task costs tens of milliseconds
_PARTS_PER_TASK = 16  # the most, so that a lost task costs little
_IMAGES_WORTH_A_TASK = 1000
_MOST_MESSAGES = 5  # of one job
PART_SIZE = PartSize()


def _delete(folder: Location) -> None:
    with suppress(OSError):  # `Workspace.clear` tries again
        folder.delete()


class Workspace:
    """The scratch folders inside an output, and the Spark session that works in them.

    Attributes:
        output: The dataset's folder.
        drafts: Finished work, which is kept after a failure for the next call to use.
        temporary: All other working files.
        trees: The folders that have been listed.
        part_size: The most of a table that a task, or the driver, holds at a time.
        most_bytes: About how much is read of files that hold many images, if a look at some is enough.
        has_skipped: Whether that has left any out.
    """

    def __init__(self, output: Location, spark: Any) -> None:
        self.output = output
        self.drafts = output / SCRATCH / "shards"
        self.temporary = output / SCRATCH / "temporary"
        self.trees: dict[Location, Any] = {}
        self.part_size = PART_SIZE
        self.most_bytes: int | None = None
        self.has_skipped = False
        self._spark = spark
        self._cores = 0

    def __reduce__(self) -> NoReturn:
        raise TypeError("A step refers to the workspace or to Rows, which stay on the driver.")

    @cached_property
    def session(self) -> Session:
        """Started on first use, so that a call with nothing to do needs no Spark."""
        session = Session(self._spark)
        require_shared(session, self.temporary)
        return session

    @property
    def cores(self) -> int:
        """How many tasks run at once. A cluster may grow, so only a local session's answer is kept."""
        if not (self._cores and self.session.is_local):
            self._cores = self.session.tasks_at_once()
        return self._cores

    def clear(self, *, keep_drafts: bool) -> None:
        """Deletes the working files. With `keep_drafts`, finished work stays for the next call."""
        self.temporary.delete()
        if not (keep_drafts and self.drafts.names()):
            self.drafts.delete()
        (self.output / SCRATCH).delete_if_empty()

    def new_folder(self) -> Location:
        """A temporary folder that nothing else uses."""
        return self.temporary / uuid.uuid4().hex[:10]

    def folder_for_parts(self) -> ScratchFolder:
        """A temporary folder that is deleted when the result is no longer referred to."""
        folder = ScratchFolder(self.new_folder())
        weakref.finalize(folder, _delete, folder.path).atexit = False
        return folder

    def reachable(self, file: Location) -> Location:
        """Where tasks can read a file that may be on the driver's own disk, as a label table often is."""
        if not isinstance(file, Local) or self.session.is_local:
            return file
        copy = self.new_folder() / file.name
        file.copy_to(copy)
        return copy

    def in_files(self, parts: Sequence[Part]) -> list[Part]:
        """The same parts, with those that are in memory written to files, so that they can travel to tasks."""
        folder = self.folder_for_parts()

        def stored(index: int) -> Part:
            part = parts[index]
            if not isinstance(part.source, pa.Table):
                return part
            write_table(folder.path / str(index), part.source)
            return replace(part, source=Files(folder, (str(index),), part.source.schema))

        return fetched(self.temporary, stored, range(len(parts)))

    def tasks_per_core(self, images: int) -> int:
        """How many tasks each core should get of a job on the pixels of so many images."""
        return min(TASKS_PER_CORE, max(1, images // (self.cores * _IMAGES_WORTH_A_TASK)))

    def run(
        self, title: str, work: Callable[[pa.Table], Any], parts: Sequence[Part], tasks_per_core: int = 1
    ) -> list[Any]:
        """`work` of the rows of each part, in tasks.

        Args:
            title: What the user is told is going on.
            work: It returns a small JSON value. It may run twice, or twice at once. The driver repeats what it logs.
            parts: Its inputs.
            tasks_per_core: More than 1 evens out the load, where that is worth what a task costs.

        Returns:
            Those values, in the order of the parts.
        """
        if not parts:
            return []
        tasks = min(len(parts), max(self.cores * tasks_per_core, len(parts) // _PARTS_PER_TASK))
        inputs, output, done = self.in_files(parts), self.output, self.folder_for_parts()
        (done.path / "begun").write(b"")

        def task(number: int) -> str:
            if not (done.path / "begun").exists():
                raise unshared(output)
            results = []
            messages: list[tuple[int, str]] = []
            for index in range(number, len(inputs), tasks):
                with stopping_plainly(output, WAY_ON), gathered(messages):
                    results.append(work(inputs[index].read()))
                    (done.path / str(index)).write(b"")
            return json.dumps([results, messages[:_MOST_MESSAGES]])

        def rows_done() -> int:
            return sum(inputs[int(name)].rows for name in done.path.names() if name.isdigit())

        with counting(title, sum(part.rows for part in inputs)) as show:
            by_task = list(map(json.loads, self._run_tasks(title, task, tasks, lambda: show(rows_done()))))
        for level, message in list(dict.fromkeys(tuple(each) for _, said in by_task for each in said))[:_MOST_MESSAGES]:
            log.log(level, message)
        return [by_task[index % tasks][0][index // tasks] for index in range(len(inputs))]

    def run_one(self, title: str, work: Callable[[], Any]) -> Any:
        """`run`, for work that needs no part and is done by one task."""
        return self.run(title, lambda _: work(), [Part.holding(pa.table({"task": [0]}))])[0]

    def _run_tasks(self, title: str, task: Callable[[int], str], count: int, tick: Callable[[], None]) -> list[str]:
        return self.finish(title, self.session.start(task, count, f"sparkml: {title}"), tick)

    def finish(self, title: str, job: Job, tick: Callable[[], None] = lambda: None) -> Any:
        """Waits for a job and returns its result. `tick` is called meanwhile, and `title` names it in errors."""
        return job.outcome(tick, f"{title} failed, and nothing was published. Run it again to go on.")


class InProcess(Workspace):
    """Runs the tasks itself. Merely listing a source is mostly over before Spark would have started."""

    def __init__(self, output: Location) -> None:
        super().__init__(output, None)

    @property
    @override
    def cores(self) -> int:
        return 1

    @override
    def reachable(self, file: Location) -> Location:
        return file

    @override
    def _run_tasks(self, title: str, task: Callable[[int], str], count: int, tick: Callable[[], None]) -> list[str]:
        return list(map(task, range(count)))
