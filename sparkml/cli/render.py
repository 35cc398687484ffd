"""Results, for a terminal or as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparkml import pages
from sparkml.cli import datasets
from sparkml.cli.datasets import near
from sparkml.dataset import manifest
from sparkml.dataset.dataset import Dataset, open_dataset
from sparkml.doctor import Finding
from sparkml.errors import SparkMLError, some
from sparkml.evaluation import gates
from sparkml.evaluation.result import Evaluation
from sparkml.exporting.result import Export
from sparkml.handles import inside
from sparkml.logs import plural
from sparkml.profiling.result import Profile
from sparkml.redaction import without_secrets
from sparkml.reports import findings, leaderboard
from sparkml.search import journal
from sparkml.search.folded import FoldedTrial
from sparkml.slots import lease
from sparkml.storage import locate
from sparkml.tracking import store
from sparkml.tuning import folder as search_folders
from sparkml.tuning.result import COLUMNS, SearchResult, TrialResult, open_search

_LEADERS, _PROBLEMS = 10, 5


class Written(NamedTuple):
    """What is told of a prediction."""

    path: str
    rows: int
    errors: int

    @classmethod
    def of(cls, frame: Any, output: str) -> Written:
        """Counts the rows and the errors in the DataFrame that `predict` wrote to `output`."""
        return cls(str(locate(output)), *frame.selectExpr("count(*)", "count(error)").first())


def is_output(path: str) -> bool:
    """Whether a path is the folder of a search or of a dataset."""
    folder = locate(path)
    entry = folder.stat()
    return entry is not None and entry.is_folder and (journal.has_journal(folder) or (folder / manifest.NAME).exists())


def open_either(path: str) -> Dataset | SearchResult:
    """Opens a folder as a search or as a dataset, whichever it is."""
    folder = locate(path)
    if journal.has_journal(folder):
        return open_search(path)
    if (folder / manifest.NAME).exists():
        return open_dataset(path)
    found = "is neither a dataset nor a search" if folder.exists() else "does not exist"
    raise SparkMLError(f"{folder} {found}. Give the output folder of prepare or of tune.")


def show(result: Any, as_json: bool, *, with_log: bool = False) -> None:
    """Prints a verb's result, or a dict of several. `with_log` adds a trial's log."""
    if as_json:
        print(json.dumps(_plain(result), indent=1, allow_nan=False))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    printers: dict[type, Any] = {
        Dataset: _dataset,
        SearchResult: _search,
        TrialResult: partial(_trial, with_log=with_log),
    }
    printers |= {Evaluation: _evaluation, Export: _export, Profile: _profile, Written: _written}
    for each in result.values() if isinstance(result, dict) else [result]:
        printers[type(each)](each, console)


def show_epochs(epochs: list[dict[str, float]], as_json: bool) -> None:
    """Prints the metrics of each epoch of a trial that was run for debugging."""
    lines = map(leaderboard.pairs, epochs)
    print(json.dumps(list(map(_finite, epochs))) if as_json else "\n".join(lines))


def _finite(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def show_faults(path: str, as_json: bool) -> None:
    """Checks a dataset or a search, and raises a SparkMLError that names each fault."""
    from sparkml.dataset.verify import faults_of_all_versions

    folder = locate(path)
    if journal.has_journal(folder):
        state, found = search_folders.verify(folder)
        way_on = ['Restore them from a copy, or run the same tune or train with resume="salvage".']
        checked = f"{plural(len(state.trials), 'trial')}, and every checksum holds"
        if state.format_version == 1:
            checked += ". Some of it is in format version 1, which has no checksums"
    else:
        data = open_either(path)
        assert isinstance(data, Dataset)
        found, way_on = faults_of_all_versions(inside(data).folder, inside(data).manifest), []
        checked = f"{sum(data.counts.values()):,} records, and every checksum holds"
    if as_json:
        print(json.dumps({"path": str(folder), "ok": not found, "faults": found}, indent=1))
    if found:
        raise SparkMLError("\n".join([f"{folder} has {plural(len(found), 'bad file')}.", *found, *way_on]))
    if not as_json:
        print(f"{near(str(folder))} is sound: {checked}.")


def show_findings(found: Iterable[Finding], as_json: bool) -> None:
    """Prints each of the doctor's findings as it comes, and raises a SparkMLError if any is a fault."""
    made = []
    for finding in found:
        made.append(finding._asdict())
        if not as_json:
            print(f"{'ok' if finding.ok else 'FAULT':<6}{finding.check:<12}{finding.text}", flush=True)
    if as_json:
        print(json.dumps(made, indent=1))
    if faults := [each["check"] for each in made if not each["ok"]]:
        raise SparkMLError(f"These checks failed: {some(faults)}.")


def _records(table: Any) -> list[dict[str, Any]]:
    return json.loads(table.to_json(orient="records", double_precision=15))


def _status(search: SearchResult) -> str:
    return inside(search).state.outcome or ("running" if lease.is_live(inside(search).folder) else "interrupted")


def _plain(result: Any) -> Any:
    if isinstance(result, dict):
        return {verb: _plain(each) for verb, each in result.items()}
    if isinstance(result, Dataset):
        return datasets.plain(result)
    if isinstance(result, Written):
        return result._asdict()
    if isinstance(result, Evaluation):
        tables = {key: _records(getattr(result, key)) for key in ("gates", "worst", "metrics")}
        return {key: getattr(result, key) for key in ("passed", "skipped", "trained_on", "model_uri")} | tables
    if isinstance(result, Export):
        return {key: value for key, value in vars(result).items() if not key.startswith("_")}
    if isinstance(result, Profile):
        tables = {key: _records(getattr(result, key)) for key in ("advice", "layers", "ops", "evaluation_ops", "input")}
        return {key: getattr(result, key) for key in ("verdict", "passed", "findings", "summary")} | tables
    if isinstance(result, TrialResult):
        return {**_plain_trial(inside(result).state), "log": result.log}
    state, confirmation = inside(result).state, result.confirmation
    return {
        "path": result.path,
        "status": _status(result),
        "metric": state.settings.metrics,
        "mode": state.settings.modes,
        "best": next(map(_plain_trial, state.ranked()), None),
        "front": [trial.number for trial in state.front()],
        "trials": [_plain_trial(trial) for trial in state.trials],
        "confirmation": {"ahead": confirmation.ahead, "verdict": confirmation.verdict} if confirmation else None,
        "run_id": result.run_id,
        "tracking_uri": without_secrets(result.tracking_uri),
    }


def _plain_trial(trial: Any) -> dict[str, Any]:
    fields = {key: getattr(trial, key) for key in COLUMNS}
    if isinstance(trial, FoldedTrial):
        fields |= {"fold_scores": trial.fold_scores, "score_std": trial.spread}
    if trial.goal.gates:
        fields["broken_gates"] = trial.broken_gates
    return fields | {"before_change": bool(trial.changes), "params": trial.params, "metrics": _finite(trial.metrics)}


def _dataset(data: Dataset, console: Console) -> None:
    console.print("\n".join(datasets.lines_about(data)), soft_wrap=True)


def _search(search: SearchResult, console: Console) -> None:
    state, status, path = inside(search).state, _status(search), near(search.path)
    console.print(f"\nSearch {path}, {status}: {leaderboard.counts_line(state)}\n", soft_wrap=True)
    shown = leaderboard.leaders(state, _LEADERS) + leaderboard.unfinished(state)[:_LEADERS]
    if shown:
        console.print(leaderboard.table(state, shown))
    troubled = [trial for trial in state.trials if trial.error]
    lines = ["", *(f"{trial.name} {trial.state}: {trial.error}" for trial in troubled[:_PROBLEMS])]
    if len(state.trials) == 1:
        lines.append(f"Params: {leaderboard.pairs(state.trials[0].params)}")
    lines += findings.lines(state)
    if changes := leaderboard.changes_line(state):
        lines.append(f"* {changes}")
    if search.confirmation:
        lines.append(search.confirmation.verdict)
    if troubled:
        lines.append(f"To see a trial's log: sparkml inspect {path} --trial {troubled[0].number}")
    if status == "interrupted":
        lines.append("To resume it, run the command that started it again.")
    if search.tracking_uri != store.NONE:
        lines.append(f"To open the dashboard: sparkml ui {path}")
    console.print("\n".join(lines), soft_wrap=True)


def _trial(trial: TrialResult, console: Console, with_log: bool = False) -> None:
    remark = leaderboard.remark(inside(trial).state)
    lines = [f"{inside(trial).state.name}, {trial.state}" + (f": {remark}" if remark else "")]
    for title, values in (("params", trial.params), ("metrics", trial.metrics)):
        lines.append(f"  {title:<8} {leaderboard.pairs(values)}")
    if trial.fold_scores:
        lines.append(f"  folds    {' '.join(map(leaderboard.short, trial.fold_scores))}")
    print("\n".join([*lines, "", trial.log or "It has printed nothing."] if with_log else lines))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else pages.figure(value)
    return "" if value is None else str(value)


def _table(frame: Any) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in frame.columns:
        table.add_column(Text(name), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(_cell(value)) for value in row))
    return table


def _evaluation(evaluation: Evaluation, console: Console) -> None:
    metrics = evaluation.metrics
    columns = [name for name in ("value", "low", "high", "change", "count") if name in metrics]
    console.print(f"\n{inside(evaluation).title}\n")
    console.print(
        _table(
            inside(evaluation).overall.loc[
                lambda rows: rows["metric"].isin(inside(evaluation).leading), ["metric", *columns]
            ]
        )
    )
    problem = inside(evaluation).problem
    name = problem.headline
    headline = metrics[metrics["metric"] == name][1:]  # the first row is that of all records
    if len(headline):
        console.print(f"\nThe slices with the worst {name}:\n")
        console.print(
            _table(
                headline.sort_values("value", ascending=not problem.headline_is_error)[["slice", *columns]][:_LEADERS]
            )
        )
    lines = [""]
    for row in evaluation.worst[:_PROBLEMS].itertuples():
        lines.append(f"Weak: {row.slice} has {name} {row.value:.3g}, against {row.rest:.3g} on the rest.")
    failures = gates.failures(evaluation.gates)
    lines += [f"A gate failed: {line}." for line in failures[:_LEADERS]]
    if len(evaluation.gates) and not failures:
        lines.append("All gates held.")
    console.print("\n".join(lines), soft_wrap=True)


def _export(export: Export, console: Console) -> None:
    quantize = inside(export).recipe.quantize
    lines = [
        f"\nExport {near(export.path)}",
        f"  format      {export.format}" + (f", {quantize}" if quantize else ""),
        f"  agreement   {export.agreement:.1%} of {plural(export.images, 'image')} get the original's answer",
        f"  difference  {export.largest_difference:.2g} at most",
        f"  size        {export.size / 1e6:,.2f} MB",
        f"  latency     {export.latency_ms:,.2f} ms for one image, on this machine's CPU",
    ]
    console.print("\n".join(lines), soft_wrap=True)


def _profile(profile: Profile, console: Console) -> None:
    console.print(
        "\n" + "; ".join(f"{name}: {text}" for name, text in inside(profile).facts.items()) + "\n", soft_wrap=True
    )
    ops = profile.ops[:8].assign(ms=lambda rows: rows["seconds"] * 1000)
    for table in (
        ops[["op", "type", "device", "ms", "share"]],
        profile.advice,
    ):
        console.print(_table(table))
        console.print()
    console.print("\n".join(profile.findings), soft_wrap=True)


def _written(written: Written, console: Console) -> None:
    console.print(
        f"{near(written.path)} has {plural(written.rows, 'row')}, {written.errors:,} with an error.", soft_wrap=True
    )
