"""One suite for every kind of source: the same images and labels must come out."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.preprocess import expansion, parts, workspace
from sparkml.tfrecord import example
from sparkml.tfrecord.framing import frame
from tests.helpers import CLASSES, encoded, labels_of, picture, put, records, shared, write_classes
from tests.preprocess.helpers import listed

pytestmark = pytest.mark.usefixtures("spark")
ROWS = [
    (f"{name}/{number}.png", name, picture(label, number)) for label, name in enumerate(CLASSES) for number in range(10)
]


def table(**more):
    return pd.DataFrame({"label": [label for _, label, _ in ROWS], **more})


def paths():
    write_classes("in")
    return table(file=[path for path, _, _ in ROWS])


def contents():
    return table(image=[encoded(pixels) for _, _, pixels in ROWS])


def tar(name, members):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for path, data in members:
            header = tarfile.TarInfo(path)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return name


def saved(frame, name):
    writers = {
        "csv": frame.to_csv,
        "tsv": lambda path: frame.to_csv(path, sep="\t", index=False),
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "xlsx": frame.to_excel,
        "parquet": frame.to_parquet,
    }
    writers[name.rpartition(".")[2]](name)
    return name


def webdataset(spark):
    for shard in range(2):
        samples = [
            (f"{number:03}.{ending}", data)
            for number, (_, label, pixels) in enumerate(ROWS[shard::2])
            for ending, data in (("png", encoded(pixels)), ("cls", label.encode()), ("json", b'{"site": "a"}'))
        ]
        tar(f"shards/shard-{shard:06}.tar", samples)
    return "shards"


def archive_for_each_class(spark):
    for name in CLASSES:
        tar(f"tars/{name}.tar", [(Path(path).name, encoded(pixels)) for path, label, pixels in ROWS if label == name])
    return "tars"


def tfrecords(image_features):
    rows = (
        [("image/class/text", example.BYTES, [label.encode()]), *image_features(pixels)] for _, label, pixels in ROWS
    )
    return put("data/part-r-00000.gz", gzip.compress(b"".join(frame(example.encode(row)) for row in rows))).parent


def partitioned_parquet(spark):
    spark.createDataFrame(contents()).write.partitionBy("label").parquet(str(Path("store").absolute()))
    return "store"


def read_by_spark(spark, kind):
    return spark.read.format(kind).load(f"{write_classes('in').absolute()}/*")


SOURCES = {
    "folders": lambda spark: write_classes("in"),
    "wrapped folders": lambda spark: write_classes("in/photos").parent,
    "zip": lambda spark: shutil.make_archive("all", "zip", write_classes("in/photos").parent),
    "tar.gz": lambda spark: shutil.make_archive("all", "gztar", write_classes("in")),
    "an archive for each class": archive_for_each_class,
    "webdataset": webdataset,
    **{
        kind: lambda spark, kind=kind: saved(paths(), f"in/labels.{kind}")
        for kind in ("csv", "tsv", "jsonl", "xlsx", "parquet")
    },
    "pandas paths": lambda spark: paths().assign(file=lambda rows: [Path("in", path) for path in rows["file"]]),
    "pandas bytes": lambda spark: contents(),
    "pandas arrays": lambda spark: table(pixels=[pixels for _, _, pixels in ROWS]),
    "spark paths": lambda spark: spark.createDataFrame(
        paths().assign(file=lambda rows: f"{Path.cwd()}/in/" + rows["file"])
    ),
    "spark bytes": lambda spark: spark.createDataFrame(contents()),
    "binaryFile": lambda spark: read_by_spark(spark, "binaryFile"),
    "spark image": lambda spark: read_by_spark(spark, "image"),
    "numpy": lambda spark: (np.stack([pixels for _, _, pixels in ROWS]), table()["label"].to_numpy()),
    "numpy floats": lambda spark: (np.stack([pixels / 255 for _, _, pixels in ROWS]), list(table()["label"])),
    "tfrecords": lambda spark: tfrecords(lambda pixels: [("image/encoded", example.BYTES, [encoded(pixels)])]),
    "tfrecords of bare pixels": lambda spark: tfrecords(
        lambda pixels: [
            ("image_raw", example.BYTES, [pixels.tobytes()]),
            *((side, example.INT, [8]) for side in ("height", "width")),
        ]
    ),
    "a dataset": lambda spark: sparkml.prepare(write_classes("in"), "first").path,
    "partitioned parquet": partitioned_parquet,
    "hugging face parquet": lambda spark: saved(
        table(image=[{"bytes": encoded(pixels), "path": None} for _, _, pixels in ROWS]), "rows.parquet"
    ),
}
QUICK = ("zip", "csv", "binaryFile", "numpy", "tfrecords")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in SOURCES]
)
def test_every_source_gives_the_same_images_and_labels(spark, kind):
    source = SOURCES[kind](spark)
    data = sparkml.prepare(source, "out")
    assert (data.classes, data.label_kind, data.shape, len(data.rejected)) == (list(CLASSES), "class", (8, 8, 3), 0)
    rows = records(data).values()
    assert {row["image"][0]: data.classes[row["label"][0]] for row in rows} == {
        pixels.tobytes(): label for _, label, pixels in ROWS
    }
    assert Counter((row["split"], row["label"][0]) for row in rows) == {
        (split, label): count for split, count in (("train", 8), ("validation", 1), ("test", 1)) for label in range(3)
    }
    assert sparkml.prepare(source, "out")._manifest == data._manifest


@pytest.mark.slow
def test_the_same_files_give_the_same_shards_however_they_are_kept_or_listed(spark, monkeypatch):
    def fingerprint(kind):
        shutil.rmtree("in", ignore_errors=True)
        return sparkml.prepare(SOURCES[kind](spark), "out", overwrite=True)._manifest.fingerprint

    expected = fingerprint("folders")
    assert [fingerprint(kind) for kind in ("zip", "xlsx", "binaryFile", "spark paths")] == [expected] * 4
    monkeypatch.setattr(workspace, "PART_SIZE", parts.PartSize(20))  # so that the executors do every step
    assert fingerprint("folders") == expected


@pytest.mark.slow
def test_rows_without_ids_are_split_by_their_content_in_any_order(spark):
    def stored(frame):
        data = sparkml.prepare(frame, "out", overwrite=True)
        return [data.numpy(split)[0].tobytes() for split in data.counts]

    assert stored(contents()) == stored(contents()[::-1]) == stored(spark.createDataFrame(contents()).repartition(3))


def test_an_archives_litter_is_ignored_and_its_names_reach_no_path(said):
    with zipfile.ZipFile("all.zip", "w") as archive:
        for path, _, pixels in ROWS:
            archive.writestr(f"photos\\{path}", encoded(pixels))
        archive.writestr("__MACOSX/photos/red/._0.png", b"\0\5\26\7")
        archive.writestr("../../photos/red/caf\u00e9.png", encoded(picture(2, 77)))
        archive.writestr("photos/red/0.txt", b"a caption")
        archive.write(shutil.make_archive("more", "zip", write_classes("more")), "photos/more.zip")
    data = sparkml.prepare("all.zip", "out")
    assert "Did not open photos/more.zip" in said.text
    assert "unpack it first" in data.ignored.set_index("id")["reason"]["photos/more.zip"]
    assert labels_of(data)["red/caf\u00e9.png"] == ["red"]
    assert (sum(data.counts.values()), len(data.ignored)) == (31, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keep"), [("a.tar", 5 * 1024), ("a.tar", 5 * 1024 + 100), ("a.tar", 5800), ("a.tar.gz", 3000)]
)
def test_an_archive_that_is_cut_short_is_refused(name, keep):
    put(name, Path(tar(name, [(path, encoded(pixels)) for path, _, pixels in ROWS])).read_bytes()[:keep])
    with pytest.raises(SparkMLError, match=f"{name} is damaged, cut short"):
        sparkml.prepare(name, "out")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_expands_past_the_limit_is_refused(kind, monkeypatch):
    monkeypatch.setattr(expansion, "_ALWAYS_ALLOWED", 2**20)
    path = Path(shutil.make_archive("bomb", kind, put("in/a/zeros.bmp", bytes(2**23)).parent))
    with pytest.raises(SparkMLError, match="past the limit of 200 times"):
        listed(path)


@pytest.mark.slow
def test_other_columns_travel_and_bad_rows_are_rejected():
    frame = contents().assign(
        id=[f"row{row}" for row in range(30)],
        weight=[0.5, None] * 15,
        taken=pd.Timestamp("2020-01-02"),
        meta=[{"a": 1}] * 30,
        split=["train"] * 20 + ["Val "] * 10,
    )
    frame.loc[2, "image"], frame.loc[3, "label"] = None, None
    data = sparkml.prepare(frame.rename(columns={"image": "photo"}).assign(image="x"), "out", max_rejected=0.1)
    assert dict(data.rejected.values) == {"row2": "it has no image", "row3": "it has no label"}
    rows = records(data)
    assert (rows["row0"]["weight"], "weight" in rows["row1"], rows["row0"]["source_image"]) == ([0.5], False, [b"x"])
    assert (rows["row0"]["taken"], json.loads(rows["row0"]["meta"][0])) == ([b"2020-01-02 00:00:00"], {"a": 1})
    back = data.to_spark("validation").toPandas()
    assert sorted(back["id"]) == sorted(frame["id"][20:])
    assert (back["weight"].isna().sum(), set(back["source_image"]), set(back["label"])) == (5, {"x"}, {2})


def test_arrays_that_cannot_be_images_are_refused():
    for source, message in [
        (np.zeros((4, 3, 8, 8), np.uint8), "channels come first"),
        ((np.zeros((4, 8, 8), np.uint8), [1, 2]), "4 images, but 2 labels"),
        (np.zeros((4, 8, 8), complex), "should be numbers"),
        (42, "source should be a path"),
    ]:
        with pytest.raises(SparkMLError, match=message):
            sparkml.prepare(source, "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "options", "count", "classes"),
    [
        ("tables/tfrecorder/data.csv", {}, 6, ["cat", "goat"]),
        ("tables/datumaro_kaggle/image_csv/ann_wo_ext.csv", {}, 5, ["cat", "dog"]),
        ("tables/datumaro_kaggle/image_csv_multi_label/ann.csv", {}, 6, ["cat", "dog", "person"]),
        ("tables/datumaro_roboflow", {}, 3, ["label_0", "label_1"]),
        ("archives/sample.tgz", {}, 90, None),
        ("tfrecords/datumaro", {"label_kind": "none"}, 3, []),
        ("petastorm/0.7.6", {"label_column": "partition_key"}, 100, [f"p_{number}" for number in range(10)]),
    ],
)
def test_other_peoples_files(source, options, count, classes):
    data = sparkml.prepare(shared(source), "out", size=8, **options)
    assert (sum(data.counts.values()), len(data.rejected)) == (count, 0)
    assert data.classes == classes or (
        classes is None and all(map(str.isdigit, data.classes)) and len(data.classes) > 1
    )
