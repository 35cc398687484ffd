"""Reads text files as editors and spreadsheets save them."""

import chardet

from sparkml.errors import SparkMLError

# With any more candidates, short tables are misread. charset-normalizer misreads them even with these alone.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_END_OF_FILE = b"\x1a"  # DOS's mark, which `copy a.csv + b.csv` still appends


def decode_text(data: bytes, name: object) -> str:
    """The text in a file's bytes, with `\\n` for every kind of line ending. `name` names the file in errors."""
    data = data.removesuffix(_END_OF_FILE)
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    refusal = SparkMLError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if encoding is None:
        raise refusal
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
