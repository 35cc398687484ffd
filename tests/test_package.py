import sys

import sparkml
from tests.helpers import run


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
