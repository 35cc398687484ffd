"""What a search keeps when trials fail, settings change, or its folder or its dataset is damaged."""

import errno
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.search.goal import Goal
from sparkml.search.trial_state import TrialState
from sparkml.tuning import retention
from tests.helpers import PROJECT, command_here, put, search, write_classes

pytestmark = pytest.mark.usefixtures("spark")


def stepping(here):
    """A trainer that is best in epoch 2, and notes each epoch. A file `fault` says what goes wrong in epoch 4."""

    def train(trial):
        for epoch in trial.epochs():
            fault = (here / "fault").read_text() if epoch == 4 and (here / "fault").exists() else None
            if fault in ("raise", "full"):
                raise OSError(errno.ENOSPC if fault == "full" else errno.EINVAL, fault)
            with open(here / "trained", "a") as notes:
                print(epoch, file=notes)
            loss = math.nan if fault else trial.params.get("x", 0) + abs(epoch - 2)
            trial.report(loss=loss, other=-epoch, checkpoint=put(trial.folder / "epoch", str(epoch)))

    return train


def trained():
    """The epochs that were trained since this was last asked."""
    epochs = list(map(int, Path("trained").read_text().split()))
    put("trained", "")
    return epochs


def kept(trial="*"):
    return sorted(int(file.read_text()) for file in Path("run").glob(f"trials/{trial}/checkpoints/*/epoch"))


def train(here, data=None, **options):
    defaults = {"output": "run", "metric": "loss", "epochs": 4, "tracking_uri": "none"}
    return sparkml.train(stepping(here), data, **defaults | options)


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_a_late_failure_keeps_the_best_and_the_last_good_checkpoint_and_a_retry_goes_on(tmp_path, fault):
    put("fault", fault)
    with pytest.raises(SparkMLError, match=r"checkpoints are kept in trials/trial-000/checkpoints.*: 2, 3\."):
        train(tmp_path)
    assert kept() == [2, 3] and Path(sparkml.open_search("run").trial(0).checkpoint, "epoch").read_text() == "2"
    Path("fault").unlink()
    trained()
    if fault == "raise":
        assert (train(tmp_path).score, trained(), kept()) == (0, [4], [2, 4])
    else:
        with pytest.raises(SparkMLError, match="1 diverged"):
            train(tmp_path)
        assert (trained(), kept()) == ([], [2, 3])


def test_the_bound_keeps_the_best_three_and_the_ten_unlucky_trials_that_got_furthest():
    trials = [TrialState(number, {}, 0, Goal("loss")) for number in range(30)]
    for trial in trials:
        trial.state = ("complete", "failed", "timed_out", "diverged", "stopped")[trial.number % 5]
        trial.cost, trial.checkpoints = -trial.number, {trial.number + 1: str(trial.number)}
    assert [trial.number for trial in retention.keeping_checkpoints(trials)] == [
        29,
        25,
        24,
        28,
        27,
        26,
        23,
        22,
        21,
        18,
        17,
        16,
        13,
    ]


@pytest.mark.slow
def test_a_retry_on_other_data_starts_from_nothing_and_keeps_the_old_checkpoints(tmp_path, shapes):
    put("fault", "raise")
    with pytest.raises(SparkMLError, match="1 failed"):
        train(tmp_path, shapes)
    Path("fault").unlink()
    trained()
    result = train(tmp_path, PROJECT / "tests/golden/dataset-1", resume="force")
    assert (trained(), kept(), result.before_change) == ([1, 2, 3, 4], [2, 2, 3, 4], False)


@pytest.mark.slow
def test_a_search_with_no_score_yet_does_not_start_again(tmp_path):
    put("fault", "full")
    with pytest.raises(SparkMLError, match="disk is full"):
        train(tmp_path, metric="los", mode="min")
    Path("fault").unlink()
    with pytest.raises(SparkMLError, match="never gave the metric 'los'"):
        train(tmp_path, metric="los", mode="min")
    assert trained() == [1, 2, 3, 4]
    with pytest.raises(SparkMLError, match="code has changed"):
        sparkml.train(print, output="run", metric="loss", tracking_uri="none")
    mended = train(tmp_path)
    assert (mended.state, mended.score, trained()) == ("complete", 0, [])


@pytest.mark.slow
def test_a_forced_metric_rescores_and_marks_and_deletes_nothing(tmp_path, said, capsys):
    def tuned(**options):
        space = {"x": list(range(8))}
        return search(stepping(tmp_path), **{"space": space, "sampler": "grid", "trials": 4, "epochs": 3} | options)

    first, before = tuned(), files()
    with pytest.raises(SparkMLError, match=r"given the metric 'los'. Did you mean 'loss'\? Nothing was changed"):
        tuned(metric="los", resume="force")
    assert files() == before and "before_change" not in first.trials
    assert tuned(metric="other", resume="force").trials["score"].tolist() == [-3] * 4
    longer = tuned(mode="max", resume="force", trials=8)
    assert longer.trials["before_change"].tolist() == [True] * 4 + [False] * 4 and longer.trial(0).before_change
    assert before.keys() <= files().keys() and kept("trial-004") == [] and kept("trial-007") == [1, 3]
    command_here("inspect", "run")
    for text in (capsys.readouterr().out, longer._repr_html_(), said.text):
        assert "4 trials (0, 1, 2, 3) ran before this change: mode was" in text
    assert tuned(resume="force", trials=8).trials["before_change"].tolist() == [False] * 4 + [True] * 4


@pytest.mark.slow
def test_a_changed_capture_is_refused_and_a_large_one_reaches_the_trials(said):
    def tuned(weights, started, **options):
        return search(lambda trial: weights.sum() + 0 * started, **options)

    assert tuned(np.ones(500_000), 1).best.score == 500_000 and not Path("run/.mailbox").exists()
    with pytest.raises(SparkMLError, match="the trainer uses other values of weights"):
        tuned(np.zeros(500_000), 1)
    assert tuned(np.ones(500_000), 2).best.before_change and "other values of started" in said.text


@pytest.mark.slow
def test_a_damaged_journal_is_named_and_salvaged_with_nothing_deleted(tmp_path):
    def tuned(**options):
        return search(stepping(tmp_path), trials=3, epochs=3, parallel=1, **options)

    scores = tuned().trials["score"].tolist()
    command_here("verify", "run")
    [journal] = Path("run/journal").iterdir()
    journal.write_bytes(journal.read_bytes().replace(b'"trial": 1, "epoch": 3', b'"trial": 1, "epoch": 2'))
    before = files()
    for call in (tuned, lambda: sparkml.open_search("run"), lambda: command_here("verify", "run")):
        with pytest.raises(SparkMLError, match=rf'{journal.name} is damaged in line 13.*resume="salvage"'):
            call()
    assert files() == before
    trained()
    assert tuned(resume="salvage").trials["score"].tolist() == scores and trained() == [3, 1, 2, 3]
    [aside] = Path("run").glob("salvaged-*")
    assert (aside / "journal" / journal.name).read_bytes() == before[journal]
    assert sorted(file.read_text() for file in aside.glob("trials/*/checkpoints/*/epoch")) == ["2", "3", "3"]
    command_here("verify", "run")


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["removed", "flipped"])
def test_a_bad_checkpoint_is_named_and_never_trained_from(tmp_path, harm):
    train(tmp_path, epochs=3)
    [file] = Path("run").glob("trials/*/checkpoints/epoch-3-*/epoch")
    file.unlink() if harm == "removed" else file.write_text("7")
    for call in (lambda: command_here("verify", "run"), lambda: train(tmp_path)):
        with pytest.raises(SparkMLError, match=file.parent.name):
            call()
    trained()
    assert (train(tmp_path, resume="salvage").state, trained()) == ("complete", [3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["removed", "replaced", "flipped"])
def test_a_dataset_that_changes_stops_the_search_at_no_cost_in_trials(tmp_path, shapes, harm):
    folder = shutil.copytree(shapes.path, tmp_path / "data")
    other = sparkml.prepare(write_classes("in"), "other").path if harm == "replaced" else None

    def train(trial):
        if trial.number == 1 and not (tmp_path / "harmed").exists():
            (tmp_path / "harmed").touch()
            if harm == "flipped":
                shard = Path(trial.data.shards("train")[0])
                shard.write_bytes(shard.read_bytes()[::-1])
            else:
                shutil.rmtree(folder)
                if other:
                    shutil.copytree(other, folder)
        return len(trial.data.numpy("train")[0])

    with pytest.raises(SparkMLError, match=f"The dataset {folder} is not as it was"):
        search(train, folder, trials=3, parallel=1)
    assert sparkml.open_search("run").trials["state"].tolist() == ["complete", "waiting"]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(shapes.path, folder)
    assert search(train, folder, trials=3, parallel=1).trials["score"].tolist() == [96] * 3


@pytest.mark.parametrize("name", ["journal/2024.md", "trials/patients.csv", "journal/0000000000.jsonl", "mlflow.json"])
def test_a_folder_with_names_like_ours_is_refused_even_with_overwrite(name):
    mine = put(f"run/{name}", '{"n": 0}\n')
    for overwrite in (False, True):
        with pytest.raises(SparkMLError, match=Path(name).name if name.endswith("l") else "holds other files"):
            search(print, overwrite=overwrite)
        assert files() == {mine: b'{"n": 0}\n'}


def test_overwriting_a_search_of_version_1_removes_what_its_journal_records():
    shutil.copytree(PROJECT / "tests/golden/search-1", "run")
    mine = [put("run/trials/trial-003/notes.txt", "mine"), put("run/trials/trial-000/checkpoints/best/total", "9")]
    search(lambda trial: 1, overwrite=True, trials=1)
    assert sorted(path for path in files() if "trials" in path.parts) == sorted(mine)


def modelled(trial):
    """It is best in epoch 2 of a short training and in the last of a long one, and its checkpoints are models."""
    for epoch in trial.epochs():
        put(trial.folder / "model/sparkml-model.json", "{}")
        put(trial.folder / "model/epoch", str(epoch))
        trial.report(loss=abs(epoch - 2) if epoch < 5 else -epoch, checkpoint=trial.folder / "model")


def train_model(**options):
    return sparkml.train(modelled, **{"output": "run", "metric": "loss", "tracking_uri": "none"} | options)


def model_epoch():
    return int(Path("run/trials/trial-000/model/epoch").read_text())


@pytest.mark.slow
def test_a_mended_metric_goes_on_from_the_checkpoints_that_were_kept(tmp_path):
    put("fault", "full")
    with pytest.raises(SparkMLError, match="disk is full"):
        train(tmp_path, metric="los", mode="min")
    Path("fault").unlink()
    assert kept() == [3]
    mended = train(tmp_path)
    assert (mended.score, trained(), Path(mended.checkpoint, "epoch").read_text()) == (0, [1, 2, 3, 4], "3")


@pytest.mark.slow
def test_a_forced_misspelling_is_refused_even_with_epochs_left(said):
    train_model(epochs=4)
    before = files()
    with pytest.raises(SparkMLError, match="Did you mean 'loss'"):
        train_model(epochs=6, metric="los", mode="min", resume="force")
    assert files() == before and "before_change" not in said.text


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["journal", "model"])
def test_salvage_makes_a_model_again_that_is_damaged_or_from_after_the_cut(harm):
    train_model(epochs=2)
    if harm == "journal":
        train_model(epochs=6)
        first = min(Path("run/journal").iterdir())
        first.write_bytes(first.read_bytes().replace(b'"finished"', b'"finishes"'))
        before = files()
        with pytest.raises(SparkMLError, match="differs from this one"):
            train_model(epochs=2, mode="max", resume="salvage")
        assert files() == before
    else:
        put("run/trials/trial-000/model/epoch", "7")
    assert (train_model(epochs=2, resume="salvage").score, model_epoch()) == (0, 2)
    command_here("verify", "run")


@pytest.mark.slow
def test_verify_does_not_vouch_for_a_copy_that_lacks_its_ledgers():
    train_model(epochs=1, output="first")
    shutil.copytree("first", "run", ignore=shutil.ignore_patterns(".sparkml"))
    with pytest.raises(SparkMLError, match="has no ledger, so it cannot be checked"):
        command_here("verify", "run")


@pytest.mark.slow
@pytest.mark.parametrize("values", [([1, 2], None), (None, [1, 2])])
def test_a_capture_that_changes_its_kind_is_refused(values):
    def tuned(widths):
        return search(lambda trial: len(widths or ()), trials=1)

    tuned(values[0])
    with pytest.raises(SparkMLError, match="other values of widths"):
        tuned(values[1])
