"""A `transform.pkl` of the first release calls `_load` by this module's name, so neither may move."""

import importlib
from typing import Any


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
