import json
import os
import re
import sys

import pytest
import typer

from sparkml.cli.commands import app
from sparkml.config.sections import VERBS, keys_of
from tests.helpers import command_here, put, run


def test_exit_status_tells_bad_usage_from_failure():
    assert "Did you mean 'prepare'" in run("sparkml", "run", put("a.yaml", "prepar: {}"), status=2).stderr
    assert "size should be" in run("sparkml", "prepare", "in", "out", "--size", "0", status=2).stderr
    assert re.fullmatch(r"Error: .*/in does not exist.*\n", run("sparkml", "prepare", "in", "out", status=1).stderr)
    assert os.listdir() == ["a.yaml"]


def test_inspect_describes_a_dataset(shapes):
    assert "train 96, validation 12, test 12" in run("sparkml", "inspect", shapes.path).stdout
    assert json.loads(run("sparkml", "inspect", shapes.path, "--json").stdout)["classes"] == shapes.classes


@pytest.mark.parametrize("verb", [*VERBS, "run", "doctor"])
def test_each_job_is_found_and_is_its_command(verb, capsys):
    command_here("job", verb)
    assert f"Example: sparkml {verb} " in run(sys.executable, capsys.readouterr().out.strip(), "--help").stdout


def test_every_option_of_prepare_has_a_flag():
    flags = {each.name for each in typer.main.get_command(app).commands["prepare"].params}
    assert flags - {"as_json"} == set(keys_of("prepare"))
