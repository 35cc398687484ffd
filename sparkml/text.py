"""Reads text files as editors and spreadsheets save them."""

import chardet

from sparkml.errors import SparkMLError

# With any more candidates, short tables are misread. charset-normalizer misreads them even with these alone.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_END_OF_FILE = b"\x1a"  # DOS's mark, which `copy a.csv + b.csv` still appends


def decode_text(data: bytes, name: object) -> str:
    """The text in a file's bytes, with `\\n` for every kind of line ending. `name` names the file in errors."""
    return decode_with_encoding(data, name, "Save it as UTF-8.")[0]


def decode_with_encoding(data: bytes, name: object, way_out: str, encoding: str | None = None) -> tuple[str, str]:
    """`decode_text`, and the encoding, which is detected unless it is given. `way_out` ends any error."""
    data = data.removesuffix(_END_OF_FILE)
    refusal = SparkMLError(f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. {way_out}")
    with_nuls = SparkMLError(
        f"{name} is not text: it has NUL bytes, as a file does whose writing was cut off. {way_out}"
    )
    encoding = encoding or chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise with_nuls if b"\0" in data else refusal
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise with_nuls if b"\0\0" in data else refusal from None
    if "\0" in text:
        raise with_nuls
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding
