"""The options of `prepare`."""

import math
import os
import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, field_validator

from sparkml.errors import UsageError
from sparkml.options import Options

LARGEST_SIZE = 8192
_SPLIT_ALIASES = {"val": "validation", "valid": "validation", "training": "train", "testing": "test"}
DEFAULT_SPLITS = {"train": 0.8, "validation": 0.1, "test": 0.1}


def split_name(text: str) -> str:
    name = text.strip().lower()
    return _SPLIT_ALIASES.get(name, name)


class PrepareOptions(Options):
    size: tuple[int, int] | None = None
    channels: Literal[1, 3] | None = None
    resize: Literal["crop", "pad", "stretch"] = "crop"
    encoding: Literal["auto", "jpeg", "png", "raw"] = "auto"
    splits: dict[str, float] = DEFAULT_SPLITS
    images: str | None = None
    image_column: str | None = None
    label_column: list[str] | None = Field(None, min_length=1)
    label_kind: Literal["class", "multilabel", "number", "sequence", "none"] | None = None
    group_by: str | None = None
    transform: Callable[..., Any] | None = None
    max_rejected: float = Field(0.05, ge=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)
    overwrite: bool = False

    @field_validator("size", mode="before")
    @classmethod
    def _read_size(cls, size: Any) -> Any:
        if size is None:
            return None
        sides = [side.strip() for side in re.split("[x,]", size.lower())] if isinstance(size, str) else size
        sides = list(sides) if isinstance(sides, list | tuple) else [sides]
        if (
            len(sides) > 2
            or not sides
            or not all(str(n).isdecimal() and len(str(n)) < 10 and 1 <= int(n) <= LARGEST_SIZE for n in sides)
        ):
            raise UsageError(
                f"size should be a whole number from 1 to {LARGEST_SIZE}, or a height and a width, but is {size!r}."
            )
        return int(sides[0]), int(sides[-1])

    @field_validator("images", mode="before")
    @classmethod
    def _read_path(cls, path: Any) -> Any:
        return os.fspath(path) if isinstance(path, os.PathLike) else path

    @field_validator("label_column", mode="before")
    @classmethod
    def _read_columns(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str) else columns

    @field_validator("splits", mode="before")
    @classmethod
    def _default_splits(cls, splits: Any) -> Any:
        return DEFAULT_SPLITS if splits is None else splits

    @field_validator("splits")
    @classmethod
    def _check_splits(cls, given: dict[str, float]) -> dict[str, float]:
        splits = {split_name(name): share for name, share in given.items()}
        if len(splits) < len(given):
            raise UsageError(f"splits names the same split twice: {', '.join(given)}.")
        for name in splits:
            if not re.fullmatch(r"[a-z0-9_]+", name):
                raise UsageError(f"The split name {name!r} may only have letters, digits and underscores.")
        if any(share < 0 for share in splits.values()) or not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
            raise UsageError(f"splits should be fractions that add up to 1, but is {given}.")
        return {name: splits[name] for name in in_split_order(splits) if splits[name] > 0}


def in_split_order(names: Any) -> list[str]:
    return [name for name in DEFAULT_SPLITS if name in names] + sorted(set(names) - set(DEFAULT_SPLITS))
