"""One call of `tune`, from taking the search's folder to giving it back."""

from __future__ import annotations

import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

from sparkml.dataset.dataset import Dataset, as_dataset
from sparkml.dataset.watch import DatasetWatch
from sparkml.errors import SparkMLError, UsageError
from sparkml.logs import log, plural, quietly
from sparkml.redaction import without_secrets
from sparkml.reports import leaderboard, search_page
from sparkml.reports.progress import Display, duration
from sparkml.search import journal as journals
from sparkml.search.journal import FORMAT_VERSION, Journal
from sparkml.search.space import constant
from sparkml.search.state import Goal, SearchState
from sparkml.shipping.bundle import pack
from sparkml.slots import lease, mailbox
from sparkml.slots.layout import Layout, plan_layout, require_workstation_gpus
from sparkml.slots.pool import Pool
from sparkml.slots.slot import SlotSpec, run_slot
from sparkml.spark import checks
from sparkml.spark.session import Job, Session, will_start_local
from sparkml.storage import locate
from sparkml.storage.causes import stopping_plainly
from sparkml.storage.ledger import require_folder
from sparkml.tracking import provenance, store
from sparkml.tracking.tracker import Tracker
from sparkml.training.fit_settings import DEFAULT_BATCH_SIZE, FitSettings
from sparkml.training.preload import Preload
from sparkml.training.program import TrialProgram
from sparkml.tuning import folder as folders
from sparkml.tuning import resume as resuming
from sparkml.tuning.driver import Driver
from sparkml.tuning.failures import why_no_result
from sparkml.tuning.options import TuneOptions, needs_data
from sparkml.tuning.queue import planned_trials, work_left
from sparkml.tuning.result import SearchResult

_WAY_ON = "Run the same command again to resume."


def _require_fitting(data: Dataset, options: TuneOptions) -> None:
    """Raises now what a supplied trainer's trials would raise about their data, once the cluster is paid for."""
    dimensions = options.space.dimensions
    data.shards("train")
    for weights in getattr(dimensions.get("fit_class_weight"), "values", ()):
        FitSettings(1, class_weight=weights).class_weights(data)
    if options.trainer._input_fn:
        return
    if options.validation == "sidecar":
        data.shards("validation")
    if (replicas := options.workers * max(1, int(options.gpus or 0))) > 1:
        sizes = dimensions.get("batch_size") or constant(DEFAULT_BATCH_SIZE)
        for size in () if sizes.is_continuous else sizes.options:
            if isinstance(size, int):
                FitSettings(size).batch_size_each(data, replicas)


class SearchCall:
    """Making one checks the arguments of `tune`, and changes nothing."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._options = options = TuneOptions.among(arguments)
        self.folder, self.spark = locate(arguments["output"]), arguments["spark"]
        self._data = None if arguments["data"] is None else as_dataset(arguments["data"])
        if needs_data(options.trainer):
            if self._data is None:
                raise UsageError(f"{type(options.trainer).__name__} needs a dataset. Pass one as data.", ("data",))
            _require_fitting(self._data, options)
        with stopping_plainly(self.folder, _WAY_ON):
            require_folder(self.folder, "a search", is_ours=journals.has_journal(self.folder))
        self._bundle = pack(options.trainer, "The trainer")
        if will_start_local(self.spark):
            require_workstation_gpus(options.gpus)
        self._lease = lease.Lease(self.folder)
        self._started = time.monotonic()
        self._slot_seconds: dict[str, float] = {}
        self.opened, self.interrupt = threading.Event(), threading.Event()  # for other threads

    def run(self) -> SearchResult:
        with stopping_plainly(self.folder, _WAY_ON):
            return self._run()

    @contextmanager
    def displayed(self) -> Iterator[Callable[..., None]]:
        # A notebook's table stands in for a line about each trial.
        with Display() as display, quietly() if display.is_in_notebook else nullcontext():
            yield lambda state, last=False: display.show(
                lambda: leaderboard.live(state, self._started),
                lambda: leaderboard.progress_line(state),
                lambda: search_page.live(self.folder, state),
                last,
            )

    def _run(self) -> SearchResult:
        with closing(Tracker(early=self._options.tracking_uri != store.NONE)) as tracker, self._lease:
            state, settings, tracking_uri = self._read_folder()
            is_new = not state.settings
            journal = self._plan(state, settings)
            cluster, watch = None, None
            if unfinished := work_left(state, self._options):
                watch = DatasetWatch(self._data._folder, self._data._manifest) if self._data else None
                cluster = self._find_room(unfinished)
            if is_new:  # only now, when nothing is left that could refuse this call
                folders.clear(self.folder)
            else:
                folders.clear_mailboxes(self.folder, state.turns)
            journal.flush()
            self.opened.set()
            tracker.follow(self.folder, tracking_uri)
            outcome, reason = "failed", None
            try:
                if cluster:
                    self._drive(state, journal, watch, *cluster)
                if not state.ranked():
                    raise SparkMLError(why_no_result(state))
                outcome = "finished"
            except KeyboardInterrupt:
                outcome = "interrupted"
                log.info(f"Interrupted. Run the same command again to resume {self.folder}.")
                raise
            except Exception as error:
                reason = without_secrets(str(error))
                raise
            finally:
                with suppress(OSError, SparkMLError):  # then the journal just stops, as it does when a driver is killed
                    self._lease.check()
                    spent = {use: round(seconds, 2) for use, seconds in self._slot_seconds.items()}
                    state.apply(journal.add("closed", outcome=outcome, reason=reason, slot_seconds=spent))
                    journal.flush()
                    journal.merge()
                tracker.finish()
        result = SearchResult(self.folder, state, tracking_uri)
        best, seconds = result.best, time.monotonic() - self._started
        log.info(
            f"Done in {duration(seconds)}. The best is trial {best.number}, with {state.goal.metric} {best.score:.5g}."
        )
        if note := leaderboard.changes_line(state):
            log.info(note)
        if cluster and (spending := leaderboard.spending_line(state)):
            log.info(spending)
        if result.confirmation:
            log.info(result.confirmation.verdict)
        return result

    def _find_room(self, trials: int) -> tuple[Session, Layout]:
        session, options = Session(self.spark), self._options
        layout = plan_layout(session, options.parallel, options.gpus, trials, options.workers)
        if hasattr(options.trainer, "_loop") or self._bundle.libraries & {"tensorflow", "keras"}:
            checks.require_memory_for_tensorflow(session, layout.gpus)
        return session, layout

    def _read_folder(self) -> tuple[SearchState, dict[str, Any], str]:
        """The search to go on with, or an empty one; this call's settings; and the MLflow store."""
        options, data = self._options, self._data
        salvages = options.resume == "salvage" and not options.overwrite
        if salvages:
            state = SearchState.read_until_damage(self.folder)[0]
        else:
            state = SearchState() if options.overwrite else folders.read_search(self.folder)
        tracking_uri = store.choose_uri(options.tracking_uri, state.settings.get("tracking_uri"))
        if tracking_uri != store.NONE:
            store.require_free_link(self.folder)
        function: Any = getattr(options.trainer, "_function", None)
        built_in = f"({function.__name__})" if getattr(function, "__module__", "").startswith("sparkml.models") else ""
        settings = {
            "name": self.folder.name,
            "trainer": type(options.trainer).__name__ + built_in if function else "function",
            **{key: getattr(options, key) for key in ("metric", "mode", "trials", "epochs", "scheduler", "seed")},
            **{
                key: getattr(options, key)
                for key in ("confirm", "parallel", "gpus", "workers", "validation", "trial_memory")
            },
            "sampler": options.sampler_name,
            "space": options.space.describe(),
            "dimensions": {name: [each.kind, each.values] for name, each in options.space.dimensions.items()},
            "source": provenance.describe(),
            "varying": options.space.varying,
            "data": data and {"path": data.path, "fingerprint": data._manifest.fingerprint, "counts": data.counts},
            "code": self._bundle.code,
            "captured": self._bundle.captured,
            "incidental": self._bundle.incidental,
            "values": self._bundle.values,
            "experiment": options.experiment or state.settings.get("experiment"),
            "tracking_uri": without_secrets(tracking_uri),
        }
        if state.settings and not resuming.has_nothing_to_lose(state):
            resuming.require_comparable(state, settings, options.resume == "force", self.folder)
        if salvages:  # only now, so that a call that is refused changes nothing
            folders.salvage(self.folder)
            state = folders.read_search(self.folder)
        if resuming.has_nothing_to_lose(state):
            log.info(f"No trial in {self.folder} reported or stored anything, so the search starts again.")
            state = SearchState()
        return state, settings, tracking_uri

    def _plan(self, state: SearchState, settings: dict[str, Any]) -> Journal:
        """Adds this call's first records to the state, and to a journal that has yet to write them."""
        options, before = self._options, state.settings
        journal = Journal(self.folder, state.length if before else 0)
        # Where no trial has a score, the same call again is a second try, whatever `retry_failed` says.
        retries_all = options.retry_failed or resuming.has_no_result(state)
        longer = resuming.trials_to_extend(state, settings)
        if before:
            has_work = bool(longer or work_left(state, options) or (retries_all and resuming.has_failures(state)))
            resuming.check_new_metric(state, settings, has_work, self.folder)
            resuming.warn_of_changes(state, settings)
            ended = sum(trial.is_final for trial in state.trials)
            log.info(f"Resuming {self.folder}, where {plural(ended, 'trial')} had ended.")
        else:
            state.apply(journal.add("search", format_version=FORMAT_VERSION, id=uuid.uuid4().hex))
        settings = settings | {"trials": planned_trials(state, options)}
        state.apply(journal.add("opened", settings=settings, turn=self._lease.generation))
        for retry in resuming.trials_to_retry(state, before, self.folder) if before and retries_all else ():
            fields = {"after_epoch": retry.after_epoch, "set_by": list(retry.set_by)}
            state.apply(journal.add("retried", trial=retry.trial.number, **fields))
        state.apply_all(journal.add("extended", trial=trial.number) for trial in longer)
        folders.require_checkpoints(self.folder, [trial for trial in state.everything if not trial.is_final])
        return journal

    def _drive(
        self, state: SearchState, journal: Journal, watch: DatasetWatch | None, session: Session, layout: Layout
    ) -> None:
        options, folder = self._options, self.folder
        log.info(layout.describe())
        preload = Preload.guess(options.trainer, self._bundle)
        box = folder / mailbox.FOLDER / self._lease.generation
        bundle = self._bundle.sent_through(box)
        program = TrialProgram(bundle, preload, folder, Goal(options.metric, options.mode), self._data)
        spec = SlotSpec(folder, box, self._lease.path, layout, pickle.dumps(program), options.trial_memory)

        def launch(job: int, seat: int) -> Job:
            return session.start(lambda _: run_slot(spec, job, seat), 1, f"sparkml: {folder.name}", layout.gpus)

        if self._lease.took_over:
            time.sleep(1.5 * mailbox.Pace(box).heartbeat)  # the last driver's slots notice its death within a beat
        with closing(Pool(box, layout, launch)) as pool, self.displayed() as show:

            def tick() -> None:
                self._lease.check()
                if self.interrupt.is_set():
                    raise KeyboardInterrupt
                show(state)

            pool.resize(layout.slots)  # the slots come up while the sampler is being loaded
            driver = Driver(folder, state, journal, pool, options, watch)
            self._slot_seconds = driver.slot_seconds
            try:
                driver.run(tick)
            finally:
                show(state, last=True)
