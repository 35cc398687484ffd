"""YAML read as people type it, remembering where each key came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import yaml

from sparkml.errors import SparkMLError, UsageError
from sparkml.storage import PathLike, locate
from sparkml.text import decode_text

Key = tuple[Any, ...]
_LARGEST_FILE = 2**20
_MOST_VALUES = 200_000  # aliases can make a small file expand without end
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null"), None),
}


def _scalar(text: str) -> Any:
    """PyYAML's own rules read `1e-4` as text, `010` as 8 and `1:30` as 90."""
    if text == "None" or text.lower() in _WORDS:
        return _WORDS.get(text.lower())
    number = text.replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[0-9]+(_[0-9]{3})*", number):
        return int(number)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", number):
        return float(number)
    return text


class Document:
    def __init__(self, path: PathLike, overrides: Sequence[str] = ()) -> None:
        self.name = str(path)
        self._origins: dict[Key, str] = {}
        self._spellings: dict[Key, str] = {}
        self._count = 0
        self.text = self._read(path)
        self.values = self._parse(self.text, (), None)
        self.text += "".join(f"\n# and on the command line: {' '.join(each.split())}" for each in overrides)
        if not isinstance(self.values, dict) or not self.values:
            raise UsageError(f"{self.name} should have sections, such as `prepare:` and `tune:`, but has none.")
        for override in overrides:
            self._override(override)

    def where(self, key: Key) -> str:
        """The file and line of a key, or else of the nearest key above it."""
        known = (self._origins[key[:depth]] for depth in range(len(key), 0, -1) if key[:depth] in self._origins)
        return next(known, self.name)

    def spelling(self, key: Key) -> str | None:
        """A scalar as it was typed, for options that are text even when they look like numbers."""
        return self._spellings.get(key)

    def _read(self, path: PathLike) -> str:
        location = locate(path)
        entry = location.stat()
        if entry is None or entry.is_folder:
            raise UsageError(f"There is no config file {location}. Give a YAML file; sparkml init writes one.")
        if entry.size > _LARGEST_FILE:
            raise UsageError(f"{self.name} is past the limit of 1 MiB for a config.")
        try:
            text = decode_text(location.read(), self.name)
        except SparkMLError as error:
            raise UsageError(str(error)) from None
        # Text pasted from a web page or a word processor brings these along, unseen.
        text = re.sub("[\u00a0\u202f]", " ", text.replace("\u200b", ""))
        return re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)

    def _parse(self, text: str, key: Key, origin: str | None) -> Any:
        try:
            node = yaml.compose(text, yaml.BaseLoader)
            return None if node is None else self._build(node, key, origin)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            where = origin or f"{self.name}, line {mark.line + 1 if mark else 1}"
            hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            if "escape" in str(error.problem):
                hint = " Put a path with backslashes in single quotes."
            raise UsageError(f"{where}: This is not valid YAML: {error.problem}.{hint}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{origin or self.name}: This is not valid YAML: {str(error).splitlines()[0]}.") from None

    def _build(self, node: yaml.Node, key: Key, origin: str | None) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise UsageError(f"{self.name} expands to more than {_MOST_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            self._spellings[key] = node.value
            if not node.style and re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", node.value):
                return node.value[1:-1]  # quotes that an editor has curled
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*key, index), origin) for index, item in enumerate(node.value)]
        mapping, merged = {}, {}
        for name_node, value_node in node.value:
            name, where = name_node.value, origin or f"{self.name}, line {name_node.start_mark.line + 1}"
            if not isinstance(name, str):
                raise UsageError(f"{where}: A key should be a plain name.")
            if name == "<<" and isinstance(value_node, yaml.MappingNode):
                merged = self._build(value_node, key, origin)
                continue
            if name in mapping:
                raise UsageError(f"{where}: {name!r} is given twice; the first is at {self.where((*key, name))}.")
            self._origins[(*key, name)] = where
            mapping[name] = self._build(value_node, (*key, name), origin)
        return merged | mapping

    def _override(self, override: str) -> None:
        path, has_value, text = override.partition("=")
        key = tuple(path.strip().split("."))
        if not has_value or len(key) < 2:
            raise UsageError(f"{override!r} should look like section.key=value, such as tune.trials=40.")
        origin, holder = f"In {override}", self.values
        for depth, name in enumerate(key[:-1], 1):
            if not isinstance(holder.get(name), dict):
                holder[name], self._origins[key[:depth]] = {}, origin
            holder = holder[name]
        self._origins[key] = origin
        holder[key[-1]] = self._parse(text, key, origin)
