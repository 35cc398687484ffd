"""Label tables as people save them. Files are examined in this process, since Spark has no part in reading a table."""

import csv
import gzip
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkml import SparkMLError
from sparkml.preprocess.items import EXTRA
from sparkml.preprocess.tables import sheets
from sparkml.storage import locate
from tests.helpers import encoded, picture, put
from tests.preprocess.helpers import column, listed

FILES = ("007.jpg", "7.jpg", "1e3.jpg", "NA.jpg", "caf\u00e9.jpg")
CLEAN = "image,label,site\n007.jpg,None,01\n7.jpg,NA,a\n1e3.jpg,007,\nNA.jpg,7,b c\ncaf\u00e9.jpg,th\u00e9,a\n"
LABELS = {"007.jpg": "None", "7.jpg": "NA", "1e3.jpg": "007", "NA.jpg": "7", "caf\u00e9.jpg": "th\u00e9"}


@pytest.fixture(autouse=True)
def images():
    for number, name in enumerate(FILES):
        put(f"in/{name}", encoded(picture(0, number)))


def read(content, name="labels.csv", **options):
    path = put(name, content.encode() if isinstance(content, str) else content)
    return listed(path, **{"images": "in", **options})


def each_line(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


SAVED = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in ";\t|"},
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    **{
        encoding: CLEAN.replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")
    },
    "title": "Labels, second round\nExported by,the lab,\n,,\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "case and spaces": CLEAN.replace(",", " , ")
    .replace("image", " IMAGE")
    .replace("label", "Label")
    .replace(".jpg", ".JPG"),
    "quotes": each_line(lambda _, line: " , ".join(f'"{cell}"' for cell in line.split(","))),
    "index": each_line(lambda number, line: f"{number + 5 if number else ''},{line}"),
    "R's row numbers": each_line(lambda number, line: f"{number},{line}" if number else line),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "joined files": CLEAN.replace("NA.jpg", "image,label,site\nNA.jpg"),
    "no endings": CLEAN.replace(".jpg", ""),
    "no endings, and an index that is a file's name": each_line(
        lambda n, line: f"{n + 5 if n else 'index'},{line}"
    ).replace(".jpg", ""),
    "Windows paths": each_line(lambda number, line: "C:\\Users\\me\\photos\\" * bool(number) + line),
    "accents apart": CLEAN.replace("caf\u00e9", "cafe\u0301"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_reads_like_a_clean_one(saved):
    listing = read(SAVED[saved])
    assert (column(listing), listing.label_kind.name) == (LABELS, "class")
    assert [name for name in listing.items.column_names if name.startswith(EXTRA)] == [EXTRA + "site"]
    assert listing.items[EXTRA + "site"].to_pylist() == ["01", "a", None, "b c", "a"]
    assert listing.items["problem"].null_count == 5


def test_a_workbook_reads_as_it_is_shown():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Labels")
    for row in (["Our labels"], [], ["ID", "Class"], [7, 1.0], [7, 2]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(buffer := io.BytesIO())
    assert column(read(buffer.getvalue(), "labels.xlsx")) == {"007.jpg": "1", "7.jpg": "2"}


def test_a_merged_cell_holds_for_all_its_rows():
    frame = pd.DataFrame({"tags": ["a|b", "a|b", "c", "c"], "image": FILES[:4], "site": list("wxyz")})
    frame.set_index(["tags", "image"]).to_excel(buffer := io.BytesIO())  # which merges the cells that repeat
    assert list(column(read(buffer.getvalue(), "labels.xlsx")).values()) == [["a", "b"], ["a", "b"], ["c"], ["c"]]


def test_a_formula_that_was_never_worked_out_is_refused():
    pd.DataFrame({"image": FILES[:2], "tags": ["a", "=B2"]}).to_excel(buffer := io.BytesIO(), index=False)
    with pytest.raises(SparkMLError, match="a formula in B3 but not its result"):
        read(buffer.getvalue(), "labels.xlsx")


@pytest.mark.parametrize(
    "text", ["007.jpg,a\n7.jpg,b\n", "007.jpg a\n7.jpg b\n", '{"id":"007","y":"a"}\n\n{"id":7,"y":"b"}\n']
)
def test_lists_without_a_header_and_json(text):
    assert column(read(text)) == {"007.jpg": "a", "7.jpg": "b"}


cells = st.text(st.sampled_from("ab ,;|\t\"'\n\u00e9=0"), min_size=1, max_size=8).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator, quote_all):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("file", "label", "note"), *((f"{number}.jpg", *row) for number, row in enumerate(rows))])
    path = put(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue().encode())
    table = sheets.read_sheet(locate(path), 0)
    assert list(zip(table["label"].to_pylist(), table["note"].to_pylist(), strict=True)) == rows


@pytest.mark.parametrize(
    ("text", "options", "kind", "labels"),
    [
        ("image,label\n7.jpg,b|a\nNA.jpg,\n", {}, "multilabel", [["a", "b"], []]),
        ("image,tags\n7.jpg,b a\nNA.jpg,a\n", {}, "multilabel", [["a", "b"], ["a"]]),
        ("image,label\n7.jpg,\"['b c', 'a']\"\nNA.jpg,[]\n", {}, "multilabel", [["a", "b c"], []]),
        ("image,label\n7.jpg,b\n7.jpg,a\nNA.jpg,a\n", {"label_kind": "multilabel"}, "multilabel", [["a", "b"], ["a"]]),
        ("image,b,a\n7.jpg,1,1\nNA.jpg,0,\n", {}, "multilabel", [["a", "b"], []]),
        ("image,b,a\n7.jpg,TRUE,FALSE\nNA.jpg,FALSE,TRUE\n", {}, "class", ["b", "a"]),
        ("image,age\n7.jpg,1.5\nNA.jpg,-2\n", {}, "number", [1.5, -2]),
        ("image;age\n7.jpg;1,25\nNA.jpg;NA\n", {}, "number", [1.25, None]),
        ("image,age\n7.jpg,10\nNA.jpg,2\n", {"label_kind": "number"}, "number", [10, 2]),
        ("image,text\n7.jpg,00 7\nNA.jpg,a\n", {"label_kind": "sequence"}, "sequence", [list("00 7"), ["a"]]),
        ("image,label\n7.jpg,Cat\nNA.jpg,cat \n007.jpg,A\n1e3.jpg,a\n", {}, "class", ["cat", "cat", "A", "a"]),
        ("image,kind,site\n7.jpg,a,b\n", {"label_column": "KIND"}, "class", ["a"]),
    ],
)
def test_kinds_of_label(text, options, kind, labels):
    listing = read(text, **options)
    assert (listing.label_kind.name, listing.items["label"].to_pylist()) == (kind, labels)


def test_labels_may_be_absent():
    assert read("image\n7.jpg\nNA.jpg\n").label_kind is None
    assert column(read("image,a,b\n7.jpg,1.5,x\n", label_kind="none"), EXTRA + "a") == {"7.jpg": 1.5}


def test_every_row_and_file_is_accounted_for():
    put("in/cat/1.jpg", encoded(picture(1, 1)))
    listing = read("image,label\n7.jpg,a\n7.jpg,a\ndog/1.jpg,b\n,c\nNA.jpg,\n")
    problems = {
        "7.jpg": None,
        "dog/1.jpg": "the file is missing",
        "row 5": "it names no file",
        "NA.jpg": "it has no label",
    }
    assert column(listing, "problem") == problems
    assert sorted(listing.ignored["id"].to_pylist()) == ["007.jpg", "1e3.jpg", "7.jpg", "caf\u00e9.jpg", "cat/1.jpg"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("image,label\nNA,a\n\n1,b\n", {}, r"row 4: 1 could be a/1.jpg, b/1.png"),
        ("image,label\n7,a\nNA,b\n7.jpg,c\n", {}, r"Rows 2, 4 of labels.csv all match the file 7.jpg.*a, c"),
        ("file,species,site\n7.jpg,a,b\n", {}, r'columns are: file, species, site. Pass label_column="species"'),
        ("file,species\n7.jpg,a\n", {"label_column": "label"}, r"no column 'label'. Its columns are: file, species"),
        ("left,right,label\n7.jpg,NA.jpg,a\n", {}, r'Pass image_column="left"'),
        ("image,label\n7.jpg,a,b\nNA.jpg,a\n", {}, r"row 2, has 3 cells"),
        ('image,label\n7.jpg,"a\nNA.jpg,b\n', {}, r"line 2: a quote is opened"),
        ("image,label,label\n7.jpg,a,b\n", {}, r"2 columns named 'label'"),
        ("image,label\nx.jpg,a\n", {}, r"None of the files.*x.jpg.*images="),
        ("7,a\nNA,b\n", {}, r"has no header"),
        ("image,label\n7.jpg,a b\nNA.jpg,a\n007.jpg,b\n", {}, r"one class or several tags"),
        ('image,label\n7.jpg,"1,234"\n', {"label_kind": "number"}, r"should hold numbers, but has: '1,234'"),
        ("image,label\n", {}, r"no rows"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_rows_or_columns(text, options, message):
    put("in/a/1.jpg", encoded(picture(1, 1)))
    put("in/b/1.png", encoded(picture(1, 2)))
    with pytest.raises(SparkMLError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(CLEAN.encode()),
        "," + "".join(line.rpartition(",")[0] + "\n" for line in CLEAN.splitlines()).removeprefix("image,"),
        pd.read_csv(io.StringIO(CLEAN), dtype=str, keep_default_na=False).to_json(),
    ],
    ids=["gzipped", "names as the index", "json by column"],
)
def test_what_pandas_writes_reads_like_the_clean_table(content):
    assert column(read(content)) == LABELS


def test_whole_numbers_are_one_class_however_written_and_a_formulas_error_is_no_class():
    listing = read("image,label\n007.jpg,0\n7.jpg,0.0\n1e3.jpg,1.0\nNA.jpg,#N/A\n")
    assert list(column(listing).values()) == ["0", "0", "1", None]
    assert column(listing, "problem")["NA.jpg"] == "it has no label"


def test_columns_of_minus_one_and_one_are_flags():
    assert column(read("image,hat,bald\n007.jpg,1,1\n7.jpg,-1,-1\n")) == {"007.jpg": ["bald", "hat"], "7.jpg": []}


@pytest.mark.parametrize(("cell", "message"), [("16 0", "one class or several tags"), ('"[0.2, 0.8]"', "soft labels")])
def test_labels_that_could_be_misread_are_refused(cell, message):
    with pytest.raises(SparkMLError, match=message):
        read(f"image,label\n007.jpg,{cell}\n7.jpg,{cell}\n")


@pytest.mark.parametrize(("cell", "stored"), [("1.5E+00", 1.5), ("2E+05", 2e5), ("1e-04", 1e-4), ("2E5", "2E5")])
def test_a_column_is_numbers_as_spreadsheets_write_them_but_not_where_it_may_be_codes(cell, stored):
    assert read(f"image,label,dose\n007.jpg,a,{cell}\n7.jpg,b,3\n").items[EXTRA + "dose"][0].as_py() == stored
