"""Matches the names in a label table to files, however they were written, and never by a guess."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from urllib.parse import unquote

from sparkml.preprocess.formats import named_like_an_image


def _as_written(path: str) -> str:
    return path


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()  # macOS stores accents apart from their letters


def _stem(path: str) -> str | None:
    return path.rpartition(".")[0] if named_like_an_image(path) else None


def _tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])


def family(path: str) -> str:
    """What a name has in common with every file that it can match: its last part, without case, quoting or endings."""
    while "%" in path and (plainer := unquote(path)) != path:
        path = plainer
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    name = _folded(parts[-1]) if parts else ""
    while (stem := _stem(name)) is not None:
        name = stem
    return name


class Matcher:
    """A name matches a file when one of the two paths is the end of the other.

    So `C:\\old\\cat\\1.jpg` and `1.jpg` both find `cat/1.jpg`, but `dog/1.jpg` never does. The longest match wins, and
    among equals the one that is closest to how it was written.
    """

    def __init__(self, files: list[str]) -> None:
        self._files = files
        self._depths = {path.count("/") + 1 for path in files}
        self._indexes: dict[tuple[object, ...], dict[str, int | list[int]]] = {}

    def find(self, name: str) -> list[int]:
        """The files that match equally well: none, one, or several if the name is ambiguous."""
        found = self._find(name)
        return found or (self._find(unquote(name)) if "%" in name else [])

    def _find(self, name: str) -> list[int]:
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if not parts:
            return []
        # The whole name as a file, then as the end of a deeper file, and then shorter and shorter ends of the name.
        tries = [(len(parts), 0), (len(parts), len(parts)), *((depth, 0) for depth in range(len(parts) - 1, 0, -1))]
        for depth, file_tail in tries:
            if (max(self._depths, default=0) <= depth) if file_tail else (depth not in self._depths):
                continue
            wanted = "/".join(parts[-depth:])
            for spell in (_as_written, _folded):
                for has_ending in (True, False):
                    if (found := self._index(spell, has_ending, file_tail).get(spell(wanted))) is not None:
                        return found if isinstance(found, list) else [found]
        return []

    def _index(self, spell: Callable[[str], str], has_ending: bool, tail: int) -> dict[str, int | list[int]]:
        """Each is built when first needed, so a clean table costs one."""
        key = (spell, has_ending, tail)
        if key not in self._indexes:
            index = self._indexes[key] = {}
            for number, path in enumerate(self._files):
                if (text := path if has_ending else _stem(path)) is not None:
                    text = spell(_tail(text, tail) if tail else text)
                    earlier = index.setdefault(text, number)
                    if isinstance(earlier, list):
                        earlier.append(number)
                    elif earlier != number:
                        index[text] = [earlier, number]
        return self._indexes[key]
