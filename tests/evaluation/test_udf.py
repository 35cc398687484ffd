"""`predict_udf`, in a DataFrame and in a stream."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import PROJECT, helpers_left, put, write_classes

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_model_stays_loaded():
    yield
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "sparkml.slots.resident" in " ".join(child.cmdline()):
                child.kill()


def by_name(rows, key):
    return {"/".join(Path(row[key]).parts[-2:]): (row.prediction, row.probabilities, row.error) for row in rows}


def test_it_is_lazy_loads_once_and_gives_what_predict_gives_in_a_stream_too(spark):
    photos = write_classes(Path("photos").absolute(), per_class=3, size=(9, 14))
    put("photos/red/broken.png", b"\x89PNG\r\n\x1a\n")
    model = shutil.copytree(PROJECT / "tests/golden/model-1-estimator", "model")
    predicted = sparkml.predict(model, photos)
    expected = {
        name: (prediction, chances and pytest.approx(chances, abs=1e-6), error)
        for name, (prediction, chances, error) in by_name(predicted.collect(), "id").items()
    }

    answer = sparkml.predict_udf(model)
    shutil.rmtree(model)
    files = spark.read.format("binaryFile").load(f"{photos}/*").coalesce(1)
    frame = files.withColumn("answer", answer("content")).select("path", "answer.*")
    assert not helpers_left()
    assert by_name(frame.collect(), "path") == expected and len(expected) == 10
    assert frame.dtypes[1:] == predicted.dtypes[1:4]
    assert len(helpers_left()) == 1

    stream = spark.readStream.format("binaryFile").schema(files.schema).option("maxFilesPerTrigger", 4)
    answered = stream.load(f"{photos}/*").coalesce(1).select("path", answer("content").alias("answer"))
    query = answered.writeStream.format("memory").queryName("answers").trigger(availableNow=True).start()
    query.awaitTermination()
    assert len(query.recentProgress) >= 3
    assert by_name(spark.sql("select path, answer.* from answers").collect(), "path") == expected

    nothing = spark.createDataFrame([(None,)], "content binary").coalesce(1)
    assert nothing.select(answer("content")).first()[0] == (None, None, "it has no image")
    with pytest.raises(Exception, match="takes the bytes of image files"):
        files.select(answer("path")).collect()


def test_a_model_that_is_not_there_is_named_at_once(spark):
    with pytest.raises(SparkMLError, match="is not a model"):
        sparkml.predict_udf("nowhere")
