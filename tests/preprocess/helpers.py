from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import open_source
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import locate


class Here(Workspace):
    """Runs the steps in this process, for tests in which Spark has no part."""

    def chunks(self, table):
        return [table]

    def map(self, title, step, inputs):
        return list(map(step, inputs))


def listed(source, **options):
    return open_source(source, DatasetOptions.check(options), Here(locate("out"), None)).read()


def column(listing, name="label"):
    return dict(zip(listing.items["id"].to_pylist(), listing.items[name].to_pylist(), strict=True))
