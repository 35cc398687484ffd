"""`.npz` files, with an array of images and an array of labels for each split, such as `x_train` and `y_train`."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparkml.errors import SparkMLError, some
from sparkml.preprocess import id_paths
from sparkml.preprocess.deep.samples import wrap_samples
from sparkml.preprocess.expansion import check_expansion
from sparkml.preprocess.images import wrap_pixels
from sparkml.preprocess.items import Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import joined
from sparkml.preprocess.tables import embedded
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace

_LABEL_WORDS = re.compile(r"(?i)label|target|class|(^|[^a-z])y([^a-z]|$)")
_BATCH_ROWS = 256


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for `.npz` files. `image_column` and `label_column` are parts of the arrays' names."""
    files = tree.containers((".npz",), lambda head: False)
    if not len(files):
        return None
    names = files["id"].to_pylist()
    wanted = (options.image_column or "", next(iter(options.label_columns), None), options.label_kind != "none")
    rows = tree.read_shares(
        "Reading arrays", tree.whole_files(files), partial(_spool, id_paths.splits_of_files(names), *wanted)
    )
    options = options.model_copy(update={"image_column": None, "label_column": None})
    listing = replace(
        embedded.from_rows(rows, options, names[0] if tree.is_file else tree.root.name), layout="arrays in .npz"
    )
    return with_ignored(listing, reasons(tree.without(names), "not an .npz file"))


def _spool(
    splits: list[str | None], image_name: str, label_name: str | None, wants_labels: bool, share: Share
) -> pa.Table:
    arrays = _loaded(share)
    stacks = [name for name, array in arrays.items() if array.ndim in (3, 4) and image_name in name]
    own_splits = [id_paths.split_in(name) for name in stacks]
    if not stacks or len(set(own_splits)) < len(stacks):
        shapes = some((f"{name} {array.shape}" for name, array in arrays.items()), 12)
        raise SparkMLError(
            f"It is not clear which arrays of {share.path} are the images. It has: {shapes}. They should be shaped "
            "(count, height, width[, channels]). Pass the part that their names share as image_column."
        )
    tables = []
    for name, split in zip(stacks, own_splits, strict=True):
        labels = _labels_for(name, arrays, label_name, share) if wants_labels else None
        items = embedded.spool_rows(_batches(arrays[name], labels, f"{name} of {share.path}"), "image", share.temporary)
        tables.append(id_paths.from_file(items, f"{share.name}/{name}", split or splits[share.file]))
    return joined(tables)


def _loaded(share: Share) -> dict[str, np.ndarray]:
    with share.path.open() as file:
        try:
            check_expansion(share.path, share.size, sum(each.file_size for each in zipfile.ZipFile(file).infolist()))
            file.seek(0)
            with np.load(file, allow_pickle=False) as stored:
                return {name: array for name, array in stored.items() if isinstance(array, np.ndarray)}
        except SparkMLError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have their own
            raise SparkMLError(
                f"{share.path} is damaged, or holds Python objects, which are not loaded ({error}). Load it yourself, "
                "and give (images, labels) as the source."
            ) from None


def _labels_for(images: str, arrays: dict[str, np.ndarray], wanted: str | None, share: Share) -> np.ndarray | None:
    count, split = len(arrays[images]), id_paths.split_in(images)
    beside = [name for name, array in arrays.items() if array.ndim in (1, 2) and id_paths.split_in(name) == split]
    named = [name for name in beside if (wanted in name if wanted else _LABEL_WORDS.search(name))]
    found = [name for name in (named if named or wanted else beside) if len(arrays[name]) == count]
    if len(found) > 1 or (not found and (named or wanted)):
        shapes = some((f"{name} {arrays[name].shape}" for name in beside), 12)
        raise SparkMLError(
            f"It is not clear which array of {share.path} has the {count:,} labels of {images}. It has: {shapes}. Pass "
            "the part that the labels' names share as label_column."
        )
    return arrays[found[0]] if found else None


def _batches(images: np.ndarray, labels: np.ndarray | None, where: str) -> Iterator[pa.Table]:
    if images.ndim == 4 and images.shape[1] <= 4 < images.shape[3]:
        raise SparkMLError(f"{where} is {images.shape}, with its channels first. Move them last with np.moveaxis.")
    for start in range(0, len(images), _BATCH_ROWS):
        some_images = map(np.atleast_3d, images[start : start + _BATCH_ROWS])
        files = [
            wrap_pixels(each) if each.dtype == np.uint8 and each.shape[2] <= 4 else wrap_samples(each)
            for each in some_images
        ]
        columns = {"image": pa.array(files, pa.large_binary())}
        if labels is not None:
            rows = labels[start : start + _BATCH_ROWS]
            columns["label"] = pa.array((rows[:, 0] if rows.shape[1:] == (1,) else rows).tolist())
        yield pa.table(columns)
