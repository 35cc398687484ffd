"""The `tune` verb."""

from __future__ import annotations

import pickle
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from sparkml.cluster import lease, mailbox
from sparkml.cluster.layout import Layout, plan_layout, require_workstation_gpus
from sparkml.cluster.parcel import Parcel, pack
from sparkml.cluster.pool import Pool
from sparkml.cluster.session import Job, Session, will_start_local
from sparkml.cluster.slot import SlotSpec, run_slot
from sparkml.dataset.dataset import Dataset, as_dataset
from sparkml.errors import SparkMLError, UsageError
from sparkml.messages import log, plural
from sparkml.reports import leaderboard
from sparkml.reports.progress import display, duration
from sparkml.search import journal as journals
from sparkml.search.journal import Journal, JournalReader
from sparkml.search.state import FORMAT_VERSION, Goal, SearchState
from sparkml.storage import Location, PathLike, locate, require_vacant, stopping_plainly
from sparkml.tracking import store
from sparkml.tracking.tracker import Tracker
from sparkml.training.preload import Preload
from sparkml.training.program import TrialProgram
from sparkml.training.trial import Trial
from sparkml.tuning import resume as resuming
from sparkml.tuning.agenda import work_left
from sparkml.tuning.driver import Driver
from sparkml.tuning.options import TuneOptions, needs_data
from sparkml.tuning.result import SearchResult
from sparkml.tuning.triage import why_no_result


def tune(
    trainer: Callable[[Trial], Any],
    data: Dataset | PathLike | None = None,
    *,
    output: PathLike,
    space: Mapping[str, Any] | None = None,
    metric: str,
    mode: str,
    trials: int = 20,
    epochs: int = 10,
    sampler: Any = "tpe",
    scheduler: str = "asha",
    start_points: Sequence[Mapping[str, Any]] = (),
    perturb: Sequence[str] | None = None,
    target: float | None = None,
    timeout: float | None = None,
    confirm: int = 0,
    confirm_seeds: int = 3,
    retry_failed: bool = False,
    parallel: int | None = None,
    gpus: float | None = None,
    trial_timeout: float | None = None,
    trial_memory: int | str | None = None,
    seed: int = 0,
    resume: str = "auto",
    overwrite: bool = False,
    experiment: str | None = None,
    tracking_uri: str | None = None,
    spark: Any = None,
) -> SearchResult:
    """Searches `space` for the params with the best `metric`, running trials in parallel on Spark.

    The same call again resumes, and a larger `trials` extends. docs/tune.md describes the options.
    """
    options = TuneOptions.check({name: value for name, value in locals().items() if name in TuneOptions.model_fields})
    folder = locate(output)
    dataset = None if data is None else as_dataset(data)
    if needs_data(trainer):
        if dataset is None:
            raise UsageError(f"{type(trainer).__name__} needs a dataset. Pass one as data.", ("data",))
        dataset.shards("train")
    require_vacant(folder, {journals.FOLDER}, "a search")
    parcel = pack(trainer, "The trainer")
    if will_start_local(spark):
        require_workstation_gpus(options.gpus)
    with stopping_plainly(folder, "Run the same command again to resume."):
        return _Search(folder, options, parcel, dataset, spark).run()


class _Search:
    """One call of `tune`, from taking the folder to giving it back."""

    def __init__(
        self, folder: Location, options: TuneOptions, parcel: Parcel, data: Dataset | None, spark: Any
    ) -> None:
        self._folder, self._options, self._parcel, self._data, self._spark = folder, options, parcel, data, spark
        self._lease = lease.Lease(folder)
        self._started = time.monotonic()

    def run(self) -> SearchResult:
        with closing(Tracker()) as tracker, self._lease:
            state, settings, tracking_uri = self._read_folder()
            retries = resuming.trials_to_retry(state, settings) if self._options.retry_failed else []
            unfinished = len(retries) + work_left(state, self._options)
            cluster = None
            if unfinished:
                session = Session(self._spark)
                cluster = session, plan_layout(session, self._options.parallel, self._options.gpus, unfinished)
            journal = self._open_journal(state, settings)
            state.apply_all(journal.add("retried", trial=trial.number) for trial in retries)
            tracker.follow(self._folder, tracking_uri)
            outcome, reason = "failed", None
            try:
                if cluster:
                    self._drive(state, journal, *cluster)
                if not state.ranked():
                    raise SparkMLError(why_no_result(state))
                outcome = "finished"
            except KeyboardInterrupt:
                outcome = "interrupted"
                log.info(f"Interrupted. Run the same command again to resume {self._folder}.")
                raise
            except Exception as error:
                reason = str(error)
                raise
            finally:
                with suppress(OSError, SparkMLError):  # then the journal just stops, as it does when a driver is killed
                    self._lease.check()
                    state.apply(journal.add("closed", outcome=outcome, reason=reason))
                    journal.flush()
                    journal.merge()
                tracker.finish()
        result = SearchResult(self._folder, state, tracking_uri)
        best, seconds = result.best, time.monotonic() - self._started
        log.info(
            f"Done in {duration(seconds)}. The best is trial {best.number}, with {state.goal.metric} {best.score:.5g}."
        )
        if result.confirmation:
            log.info(result.confirmation.verdict)
        return result

    def _read_folder(self) -> tuple[SearchState, dict[str, Any], str]:
        """The search to go on with, or an empty one; this call's settings; and the MLflow store. Changes nothing."""
        options, data = self._options, self._data
        state = SearchState()
        if not options.overwrite:
            state.apply_all(JournalReader(self._folder).read())
        tracking_uri = store.choose_uri(options.tracking_uri, state.settings.get("tracking_uri"))
        function: Any = getattr(options.trainer, "_function", None)
        built_in = f"({function.__name__})" if getattr(function, "__module__", "").startswith("sparkml.models") else ""
        settings = {
            "name": self._folder.name,
            "trainer": type(options.trainer).__name__ + built_in if function else "function",
            **{key: getattr(options, key) for key in ("metric", "mode", "trials", "epochs", "scheduler", "seed")},
            **{key: getattr(options, key) for key in ("confirm", "parallel", "gpus", "trial_memory")},
            "sampler": options.sampler_name,
            "space": options.space.describe(),
            "varying": options.space.varying,
            "data": data and {"path": data.path, "fingerprint": data._manifest.fingerprint, "counts": data.counts},
            "code": self._parcel.code,
            "captured": self._parcel.captured,
            "experiment": options.experiment or state.settings.get("experiment"),
            "tracking_uri": store.without_secrets(tracking_uri),
        }
        if not (state.settings and resuming.goes_on(state, settings, options.resume == "force", self._folder)):
            state = SearchState()
        return state, settings, tracking_uri

    def _open_journal(self, state: SearchState, settings: dict[str, Any]) -> Journal:
        (self._folder / mailbox.FOLDER).delete()
        if state.settings:
            journal = Journal(self._folder, state.revision + 1)
            ended = sum(trial.is_final for trial in state.trials)
            log.info(f"Resuming {self._folder}, where {plural(ended, 'trial')} had ended.")
        else:
            for name in reversed((self._folder / journals.FOLDER).names()):  # so that what is left is always whole
                (self._folder / journals.FOLDER / name).delete()
            (self._folder / "trials").delete()
            journal = Journal(self._folder, 0)
            state.apply(journal.add("search", format_version=FORMAT_VERSION, id=uuid.uuid4().hex))
        state.apply(journal.add("opened", settings=settings))
        journal.flush()
        return journal

    def _drive(self, state: SearchState, journal: Journal, session: Session, layout: Layout) -> None:
        options, folder = self._options, self._folder
        log.info(layout.describe())
        preload = Preload.guess(options.trainer, self._parcel)
        program = TrialProgram(self._parcel, preload, folder, Goal(options.metric, options.mode), self._data)
        box = folder / mailbox.FOLDER / self._lease.generation
        spec = SlotSpec(folder, box, self._lease.path, layout, pickle.dumps(program), options.trial_memory)

        def launch(job: int, seat: int) -> Job:
            return session.start(lambda _: run_slot(spec, job, seat), 1, f"sparkml: {folder.name}", layout.request)

        if self._lease.took_over:
            time.sleep(1.5 * mailbox.Pace(box).heartbeat)  # the last driver's slots notice its death within a beat
        with closing(Pool(box, layout, launch)) as pool, display() as show:

            def tick() -> None:
                self._lease.check()
                show(lambda: leaderboard.live(state, self._started), lambda: leaderboard.progress_line(state))

            pool.resize(layout.slots)  # the slots come up while the sampler is being loaded
            Driver(folder, state, journal, pool, options).run(tick)
