"""What sparkml needs of openpyxl that it offers only under a private name."""

from typing import Any


def sheet_xml(sheet: Any) -> bytes:
    """A sheet's own XML. In the mode that streams, openpyxl tells neither of merged cells nor of unsaved results."""
    with sheet._get_source() as source:
        return source.read()
