"""Lists beside loose images that give their official splits, and perhaps their labels.

Either each split has a list of its own, as in `train.txt` and `test.txt`, or one list has the split of every image.
Lists may name an image by a number, which another list gives the file of.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.logs import log
from sparkml.preprocess import id_paths
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import joined
from sparkml.preprocess.rows import with_columns
from sparkml.preprocess.sources import label_tables
from sparkml.preprocess.tables import lists, named_files, sheets
from sparkml.preprocess.tables.table import IMAGE_NAMES, ROW, Table, as_cells, likeliest
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace

_CANDIDATES = r"(?i)(train|val|test|split|partition|label|class|attr|image|file)[^/]*$"
_MOST_CANDIDATES = 50  # more are notes on single images
_SPLIT_WORDS, _LABEL_WORDS = re.compile("(?i)split|partition"), re.compile("(?i)label|attr|class")
# How such lists number their splits, by the numbers that they have.
_NUMBERED_SPLITS = [{"1": "train", "0": "test"}, {"0": "train", "1": "validation", "2": "test"}]


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for such lists. Where they do not fit the images, it says why, and leaves them."""
    if tree.is_file or options.rendering is None or options.images:
        return None
    candidates = tree.ending(".txt", ".csv", ".tsv").where(
        lambda rows: pc.match_substring_regex(rows["id"], _CANDIDATES)
    )
    files = candidates.head(_MOST_CANDIDATES + 1)
    if not 2 <= len(files) <= _MOST_CANDIDATES:
        return None
    shares = tree.whole_files(files)
    splits = _lists_of_splits(shares)
    read_all: Callable[[str | None, list[Share]], tuple[pa.Table, list[str]]]
    if splits:
        shares, read_all = list(splits), partial(_one_list_for_each_split, list(splits.values()))
    elif any(_SPLIT_WORDS.search(_stem(share)) or _LABEL_WORDS.search(_stem(share)) for share in shares):
        read_all = _joined_lists
    else:
        return None
    try:
        rows, used = label_tables.read_together(tree, shares, partial(read_all, options.text_encoding))
        if not used:
            return None
        table = Table(rows, some(used), is_text=True)
        listing = named_files.listing_of(table, tree.root, options, images=tree)
    except SparkMLError as error:
        if options.label_column or options.tag_values:
            raise
        log.warning(f"The lists in {tree.root} were not used. {error}")
        return None
    log.info(f"The images and their splits are those in {some(used)}.")
    return replace(listing, layout=f"images with lists beside them: {some(used)}", tables=tuple(used))


def _stem(share: Share) -> str:
    return share.name.rpartition("/")[2].partition(".")[0]


def _lists_of_splits(shares: list[Share]) -> dict[Share, str]:
    """Empty unless there is just one list for train, and one for each of some other splits."""
    named = id_paths.splits_among(list(map(_stem, shares)))
    splits = {share: named[_stem(share)] for share in shares if _stem(share) in named}
    is_clear = len(set(splits.values())) == len(splits) > 1 and "train" in splits.values()
    return splits if is_clear else {}


def _one_list_for_each_split(
    splits: list[str], encoding: str | None, shares: list[Share]
) -> tuple[pa.Table, list[str]]:
    tables = []
    for share, split in zip(shares, splits, strict=True):
        table = _named_columns(share, encoding)
        tables.append(table if "split" in table.column_names else id_paths.with_split(table, split))
    return as_cells(_without_repeated_folders(joined(tables))), [share.name for share in shares]


def _named_columns(share: Share, encoding: str | None) -> pa.Table:
    """A list as a table whose column of names is `image`. Without a header, a second column is `label`."""
    text = sheets.text_of(share.path, share.size, encoding)
    names = [line.strip() for line in text.split("\n") if line.strip()]
    if names and not any(re.search(r"[\s,;|]", name) for name in names) and not likeliest(names[:1], IMAGE_NAMES):
        return pa.table({"image": names, ROW: range(1, len(names) + 1)})
    table = sheets.from_text(text, share.path, ())
    renamed = {"column_1": "image"} | ({"column_2": "label"} if table.num_columns == 3 else {})
    return table.rename_columns([renamed.get(name, name) for name in table.column_names])


def _without_repeated_folders(table: pa.Table) -> pa.Table:
    """Labels that only number the class folders give way to the folders' names."""
    if not {"image", "label"} <= set(table.column_names):
        return table
    pairs = pd.DataFrame(
        {
            "folder": [name and name.split("/")[-2:-1] for name in table["image"].to_pylist()],
            "label": table["label"].to_pylist(),
        }
    )
    pairs = pairs.dropna().astype(str).drop_duplicates()
    are_numbers = pairs["label"].str.isdigit().all() and not pairs["folder"].str.fullmatch(r"\['\d+'\]").all()
    is_repeat = are_numbers and len(pairs) > 1 and pairs["folder"].is_unique and pairs["label"].is_unique
    return table.drop_columns(["label"]) if is_repeat else table


def _joined_lists(encoding: str | None, shares: list[Share]) -> tuple[pa.Table, list[str]]:
    """The list of splits and the list of labels, joined. It uses none unless that gives more than the folders do."""
    texts = {share: sheets.text_of(share.path, share.size, encoding) for share in shares}
    numbered = {share: values for share, text in texts.items() if (values := lists.numbered_values(text))}
    files = [share for share, values in numbered.items() if all(map(named_like_an_image, values.values()))]
    paths = numbered[files[0]] if len(files) == 1 else {}

    def frame_of(share: Share) -> pd.DataFrame | None:
        if paths and share not in files and numbered.get(share, {}).keys() == paths.keys():
            return pd.DataFrame({"label": [numbered[share][key] for key in paths]}, index=list(paths.values()))
        if share in numbered or not re.search(r"(?i)\.(jpe?g|png|tiff?|bmp|webp|dcm)\b", texts[share][:20_000]):
            return None
        frame = _named_columns(share, encoding).drop_columns([ROW]).to_pandas()
        return frame.set_index(frame.columns[0])

    def only(words: re.Pattern[str], others: list[Share]) -> dict[Share, pd.DataFrame]:
        found = {share: frame_of(share) for share in others if words.search(_stem(share))}
        frames = {share: frame for share, frame in found.items() if frame is not None}
        return frames if len(frames) == 1 else {}

    splits = only(_SPLIT_WORDS, shares)
    labels = only(_LABEL_WORDS, [share for share in shares if not _SPLIT_WORDS.search(_stem(share))])
    if not splits and not (labels.keys() & numbered.keys()):
        return pa.table({}), []
    frames = [_with_split_names(frame, share) for share, frame in splits.items()] + list(labels.values())
    if not all(frame.index.is_unique for frame in frames):
        raise SparkMLError(f"{some(share.name for share in (*splits, *labels))} name some images more than once.")
    frame = pd.concat(frames, axis=1).rename_axis("image").reset_index()
    table = pa.table({name: pa.array(frame[name], pa.string(), from_pandas=True) for name in frame})
    used = [*(files if (splits | labels).keys() & numbered.keys() else ()), *splits, *labels]
    numbers = set(table["label"].to_pylist()) if "label" in table.column_names else set()
    legends = [share for share, names in numbered.items() if share not in used and names.keys() == numbers]
    table = _without_repeated_folders(table)
    if legends and "label" in table.column_names:  # a list that names the classes' numbers
        named = pa.array(list(map(numbered[legends[0]].get, table["label"].to_pylist())), pa.string())
        table = with_columns(table, {"label": named})
    return as_cells(table), [share.name for share in (*used, *legends[:1])]


def _with_split_names(frame: pd.DataFrame, share: Share) -> pd.DataFrame:
    if frame.shape[1] != 1:
        raise SparkMLError(f"{share.name} should have two columns: the image, and its split.")
    column = frame.iloc[:, 0]
    if column.str.isdigit().any():
        known = _NUMBERED_SPLITS if "train_test" in re.sub(r"\W", "_", _stem(share).lower()) else _NUMBERED_SPLITS[1:]
        names = next((names for names in known if names.keys() == set(column)), None)
        if names is None:
            raise SparkMLError(
                f"It is not clear which splits the numbers in {share.name} are. Write their names instead."
            )
        log.info(f"In {share.name}, {', '.join(f'{key} is taken for {name}' for key, name in names.items())}.")
        column = column.map(names)
    return pd.DataFrame({"split": column})
