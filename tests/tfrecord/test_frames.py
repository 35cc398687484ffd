import io
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkml import SparkMLError, tfrecord
from sparkml.tfrecord import example
from sparkml.tfrecord.frames import decode_batch, encode_batch
from sparkml.tfrecord.framing import frame, read_records
from tests.helpers import put, shared

VALUES = {
    pa.binary(): st.binary(max_size=8),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
}


@st.composite
def batches(draw):
    rows, columns = draw(st.integers(1, 3)), {}
    for name in draw(st.lists(st.text(max_size=5), min_size=1, max_size=4, unique=True)):
        kind = draw(st.sampled_from(list(VALUES)))
        values = VALUES[kind]
        for _ in range(draw(st.integers(0, 2))):
            kind, values = pa.list_(kind), st.lists(values, max_size=3)
        columns[name] = pa.array(draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), kind)
    return pa.RecordBatch.from_pydict(columns)


@pytest.mark.slow
@given(batches())
def test_the_codec_agrees_with_tensorflows_own(tmp_path_factory, batch):
    import tensorflow as tf

    def feature(kind, values):
        holder = {pa.binary(): "bytes_list", pa.int64(): "int64_list", pa.float32(): "float_list"}[kind]
        return tf.train.Feature(**{holder: {"value": values}})

    expected = []
    for row in batch.to_pylist():
        context, lists = {}, {}
        for name, kind in zip(batch.schema.names, batch.schema.types, strict=True):
            if row[name] is None:
                continue
            if kind in VALUES or kind.value_type in VALUES:
                context[name] = feature(kind, [row[name]]) if kind in VALUES else feature(kind.value_type, row[name])
            else:
                lists[name] = {"feature": [feature(kind.value_type.value_type, step) for step in row[name]]}
        expected.append(
            tf.train.SequenceExample(
                context={"feature": context}, feature_lists={"feature_list": lists} if lists else None
            )
        )
    assert [tf.train.SequenceExample.FromString(record) for record in encode_batch(batch)] == expected

    path, theirs = tmp_path_factory.getbasetemp() / "theirs", [each.SerializeToString() for each in expected]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in theirs:
            writer.write(record)
    assert path.read_bytes() == b"".join(map(frame, theirs))
    parsed = list(map(example.SequenceExample.FromString, read_records(io.BytesIO(path.read_bytes()), "")))
    assert decode_batch(parsed, batch.schema).to_pylist() == batch.to_pylist()


@pytest.mark.parametrize("compression", [None, pytest.param("gzip", marks=pytest.mark.slow)])
def test_a_dataframe_round_trips_with_absent_and_empty_kept_apart(spark, compression):
    schema = "`a.b` binary, n long, steps array<array<float>>, tags array<long>"
    rows = [(b"\xff\0", 1, [[0.5], []], []), (b"", None, [], None), (None, 3, None, [1, 2])]
    tfrecord.write(spark.createDataFrame(rows, schema).repartition(5), "out", compression=compression)
    assert all(path.name.endswith(".tfrecords" + ".gz" * bool(compression)) for path in Path("out").glob("[!.]*"))
    assert sorted(map(tuple, tfrecord.read(spark, "out").collect()), key=repr) == sorted(rows, key=repr)
    with pytest.raises(SparkMLError, match="overwrite=True"):
        tfrecord.write(spark.range(1), "out")
    tfrecord.write(spark.range(2), "out", overwrite=True)
    assert tfrecord.read(spark, "out/part-*").count() == 2


@pytest.mark.slow
def test_what_no_feature_can_hold_is_refused(spark):
    with pytest.raises(SparkMLError, match="'day' is date"):
        tfrecord.write(spark.sql("select current_date() day"), "out")
    with pytest.raises(SparkMLError, match="'gaps' has a null inside"):
        tfrecord.write(spark.sql("select array(1, null) gaps"), "out")
    assert not list(Path().glob("out/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3,4\n5,6\n", "b.tfrecords is not a TFRecord file"),
        (frame(b"plain text"), "b.tfrecords at offset 0 is no Example"),
        (frame(b"") + frame(b"")[:-1], "b.tfrecords is damaged at offset 16"),
        (frame(example.encode([("n", example.FLOAT, [1])])), r"'n' is both int64_list and float_list.*b\.tfrecords"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(spark, content, message):
    put("in/a.tfrecords", frame(example.encode([("n", example.INT, [1])])))
    put("in/b.tfrecords", content)
    with pytest.raises(SparkMLError, match=message):
        tfrecord.read(spark, "in")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "count"),
    [("tfx_external/tfrecord", 15000), ("tfx_external/tfrecord_sequence", 15000), ("tfx_penguin", 334), ("hadoop", 10)],
)
def test_other_peoples_files(spark, folder, count):
    assert tfrecord.read(spark, shared(f"tfrecords/{folder}")).count() == count
