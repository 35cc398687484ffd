"""WebDataset: archives in which the files of one sample share their name up to its first dot, or else its last."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import EXTRA, ITEM, Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.regrouping import among, by_key, is_unique
from sparkml.preprocess.rows import Rows, has, with_columns
from sparkml.preprocess.sources import folders
from sparkml.preprocess.tables.facts import with_facts
from sparkml.preprocess.tables.json_rows import json_columns, keys_of
from sparkml.preprocess.tables.table import Table

_SAMPLE = "sparkml:sample"
_FIRST_DOT, _LAST_DOT = r"(?s)^(?P<sample>(?:.*/)?[^.]*)", r"(?s)^(?P<sample>.*?)(?:\.[^./]*)?$"
_FIELDS = "sparkml:fields"  # all that the notes of an image's sample say, as a JSON object


def listing_of(members: Rows, names: list[str], options: DatasetOptions, where: str) -> Listing | None:
    """The samples among the members of the archives called `names`. None if they are no WebDataset."""
    if not members.count(has("note")):
        return None
    in_folders = members.count(lambda table: pc.match_substring(table["id"], "/"))
    splits, archives = pa.array(id_paths.splits_of_files(names), pa.string()), pa.array(names)
    members = members.with_column("split", lambda table: splits.take(table["archive"]))
    if not is_unique(members, lambda table: table["id"]):  # then the ids say which archive is meant
        members = members.with_column(
            "id", lambda table: pc.binary_join_element_wise(archives.take(table["archive"]), table["id"], "/")
        )
    members = members.with_column(_SAMPLE, partial(_sample_of, _LAST_DOT if _has_dotted_keys(members) else _FIRST_DOT))
    samples = by_key(members, _SAMPLE, _with_fields).stored()
    listing = folders.only_images(samples.unless(has("note")))

    counts: Counter[str] = Counter()
    is_list: dict[str, bool] = {}
    for its_counts, its_keys in listing.items.ask(_survey):
        counts.update(its_counts)
        is_list |= {key: holds_lists or is_list.get(key, False) for key, holds_lists in its_keys.items()}
    has_class = counts["with a class"] * 2 > counts["images"]
    # Class folders often have a note beside each image too, such as a box or a caption.
    if not has_class and (counts["with notes"] * 2 <= counts["images"] or (in_folders and not options.label_column)):
        return None
    if not is_unique(listing.items, lambda table: table[_SAMPLE]):
        raise SparkMLError(f"The samples of {where} have more than one image each. Keep only the one to train on.")
    if has_class and not options.label_column and options.label_kind != "none":
        options = options.model_copy(update={"label_column": ["cls"]})
    table = Table(listing.items.map(partial(_with_cells, is_list)).stored(), where, is_text=True)
    listing = with_facts(replace(listing, items=table.rows, layout="WebDataset"), table, [], options)
    return with_ignored(listing, reasons(samples.where(has("note")), "no image has its name"))


def _sample_of(pattern: str, members: pa.Table) -> pa.ChunkedArray:
    return pc.struct_field(pc.extract_regex(members["id"], pattern), "sample")


def _has_dotted_keys(members: Rows) -> bool:
    """Whether any image such as `cam.0001.jpg` has a note such as `cam.0001.cls`."""
    dotted = members.where(lambda table: pc.match_substring_regex(table["id"], r"\.[^/]*\.[^/]*$"))
    dotted = dotted.with_column(_SAMPLE, partial(_sample_of, _LAST_DOT)).select(_SAMPLE, "note", "problem").stored()
    return bool(among(dotted.unless(has("problem")), dotted.where(has("note")), _SAMPLE).count())


def _with_fields(members: pa.Table) -> pa.Table:
    """Moves what the notes say to the images of their samples. Only the notes that have no image are left."""
    members = members.sort_by([("archive", "ascending"), ("place", "ascending")])
    notes, files = members.filter(members["note"].is_valid()), members.filter(members["note"].is_null())
    samples: dict[str, dict[str, Any]] = {}
    for sample, name, text in zip(*(notes[column].to_pylist() for column in (_SAMPLE, "id", "note")), strict=True):
        samples.setdefault(sample, {}).update(_fields(name, name[len(sample) + 1 :], text))
    fields = pa.array([json.dumps(samples.get(sample, {})) for sample in files[_SAMPLE].to_pylist()], pa.string())
    with_images = files.filter(pc.invert(folders.is_other_file(files)))[_SAMPLE].combine_chunks()
    strays = notes.filter(pc.invert(pc.is_in(notes[_SAMPLE], with_images)))
    no_fields = pa.nulls(len(strays), pa.string())
    return pa.concat_tables([with_columns(files, {_FIELDS: fields}), with_columns(strays, {_FIELDS: no_fields})])


def _fields(name: str, ending: str, text: str) -> dict[str, Any]:
    if ending.endswith("json"):
        try:
            value = json.loads(text, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise SparkMLError(f"{name} is not valid JSON: {error}.") from None
        return value if isinstance(value, dict) else {ending: value}
    return {ending: text}


def _survey(images: pa.Table) -> tuple[dict[str, int], dict[str, bool]]:
    rows = list(map(json.loads, images[_FIELDS].to_pylist()))
    counts = {
        "images": len(rows),
        "with notes": sum(map(bool, rows)),
        "with a class": sum("cls" in row for row in rows),
    }
    return counts, keys_of(rows)


def _with_cells(is_list: dict[str, bool], images: pa.Table) -> pa.Table:
    columns = json_columns(list(map(json.loads, images[_FIELDS].to_pylist())), is_list)
    return with_columns(images.select([*ITEM.names, "split"]), {EXTRA + name: values for name, values in columns})
