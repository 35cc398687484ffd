import re
from dataclasses import dataclass

import cloudpickle
import pyarrow as pa
import pytest

from sparkml import SparkMLError
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import PartSize
from sparkml.preprocess.sources import open_source
from sparkml.preprocess.workspace import InProcess
from sparkml.storage import Location, locate


class Here(InProcess):
    """Runs the tasks in this process, for tests in which Spark has no part. They are pickled as Spark would."""

    cores = 2

    def __init__(self, output, spark=None):
        super().__init__(output)

    def _run_tasks(self, title, task, count, tick):
        return super()._run_tasks(title, cloudpickle.loads(cloudpickle.dumps(task)), count, tick)


@dataclass
class Listed:
    items: pa.Table
    ignored: pa.Table
    label_kind: object
    root: Location | None


def _listed(source, options, part_size):
    workspace = Here(locate("out"))
    workspace.part_size = part_size
    listing = open_source(source, DatasetOptions.check(options), workspace).read()
    return Listed(listing.items.collect(), listing.ignored.collect(), listing.label_kind, listing.root)


def _comparable(listing):
    """Without the order of the rows, or the names of spools."""
    tables = (listing.items.drop_columns(["path", "offset"]), listing.ignored)
    return listing.label_kind, listing.root, [sorted(map(repr, table.to_pylist())) for table in tables]


def listed(source, **options):
    """What a source holds. It is also read in parts of two rows, as one of millions would be, with the same outcome."""
    try:
        whole = _listed(source, options, PartSize())
    except SparkMLError as error:
        with pytest.raises(SparkMLError, match=re.escape(str(error)[:30])):
            _listed(source, options, PartSize(rows=2))
        raise
    assert _comparable(_listed(source, options, PartSize(rows=2))) == _comparable(whole)
    return whole


def column(listing, name="label"):
    return dict(zip(listing.items["id"].to_pylist(), listing.items[name].to_pylist(), strict=True))
