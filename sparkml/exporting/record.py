"""`export.json`, which says what an export was made from and how it did. docs/formats.md describes it."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from sparkml.errors import SparkMLError, check_format_version
from sparkml.storage import Location

FORMAT_VERSION = 1
NAME = "export.json"
FormatName = Literal["savedmodel", "litert", "onnx"]


class Recipe(Struct, frozen=True):
    """All that decides what an export holds.

    Attributes:
        model: A digest of the model's files.
        dataset: The fingerprint of the dataset that it was checked on.
    """

    format: FormatName
    quantize: str | None
    model: str
    dataset: str


class Comparison(Struct, frozen=True):
    """How an export did beside its original. `Export` explains the figures."""

    images: int
    agreement: float
    largest_difference: float
    latency_ms: float


class ExportRecord(Struct, frozen=True, kw_only=True):
    """The fields from `label_kind` to `resize` tell the program that runs the export what it takes and gives.

    Attributes:
        size: The bytes of its files.
        notes: Whatever its user should know.
    """

    format_version: int = FORMAT_VERSION
    recipe: Recipe
    label_kind: str
    classes: list[str]
    shape: tuple[int, int, int]
    resize: str
    size: int
    comparison: Comparison
    notes: list[str]

    def as_json(self) -> bytes:
        """The file's content."""
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    @classmethod
    def read(cls, folder: Location) -> ExportRecord:
        """The record in an export's folder."""
        path = folder / NAME
        try:
            stored = path.read_json()
            check_format_version(str(path), stored["format_version"], FORMAT_VERSION)
            return msgspec.convert(stored, cls)
        except (ValueError, KeyError, TypeError) as error:
            raise SparkMLError(f"{path} is damaged ({error}). Export again, into another folder.") from None
