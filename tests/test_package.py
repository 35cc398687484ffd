import inspect
import sys

import typer

import sparkml
from sparkml.cli.commands import app
from sparkml.tuning.background import RunningSearch
from tests.helpers import PROJECT, run


def test_importing_and_help_load_nothing_heavy():
    check = """
import sys, sparkml
from sparkml.cli import main
try:
    main(["--help"])
except SystemExit:
    pass
for name in sparkml.__all__:
    getattr(sparkml, name)
print(sorted({"pyspark", "tensorflow", "keras", "mlflow"} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", check).stdout.endswith("[]\n")


def test_only_the_promised_names_are_offered():
    assert dir(sparkml) == sorted(sparkml.__all__)


def lines_of(name, thing):
    """A line for the name, and one for each parameter, with its place if it has one."""
    yield name
    takes_arguments = inspect.isfunction(thing) or thing in (sparkml.KerasTrainer, sparkml.EstimatorTrainer)
    for at, each in enumerate(inspect.signature(thing).parameters.values() if takes_arguments else ()):
        if each.name != "self":
            place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {at}"
            yield f"{name}({each.replace(annotation=each.empty)}){place}"
    if inspect.isclass(thing) or inspect.ismodule(thing):
        for member in getattr(thing, "__all__", sorted(vars(thing))):
            if not member.startswith("_"):
                yield from lines_of(f"{name}.{member}", getattr(thing, member))


def surface():
    yield from lines_of("sparkml", sparkml)
    yield from lines_of("RunningSearch", RunningSearch)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"$ sparkml {name}"
        yield from (f"$ sparkml {name} {flag}" for each in command.params for flag in each.opts if flag[0] == "-")


def test_the_public_names_signatures_and_flags_are_those_promised():
    """Lines may be added to the file. One that has been released is never changed or removed."""
    assert list(surface()) == (PROJECT / "tests/golden/surface.txt").read_text().splitlines()
