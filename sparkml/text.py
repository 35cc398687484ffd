"""Reads text files in whatever encoding an editor or a spreadsheet saved them."""

import codecs

from sparkml.errors import SparkMLError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or Windows-1252, with `\\n` for every kind of line ending."""
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in (start := data[:2000]):
        # UTF-16 without its mark: Latin text then has a zero in every other byte.
        encodings = ["utf-16-le" if start[1::2].count(0) > start[0::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding).removesuffix("\x1a")
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise SparkMLError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
