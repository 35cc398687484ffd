"""Digests of the values that user code captures, to tell when one has changed between two calls.

A pickle will not do for that: the order of a set, and which equal objects are one object, differ from run to run.
"""

from __future__ import annotations

import copyreg
import datetime
import dis
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from sparkml.shipping.code_text import code_objects, plain_value
from sparkml.shipping.reference import Reference

_DEEPEST = 100
_ARRAY_BLOCK = 2**20  # in elements
_SCALARS = (type(None), bool, int, float, complex, str)


def changed_names(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names whose digests differ. A name that only one side has comes with a change of code, or of sparkml."""
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def is_code(value: object) -> bool:
    """Whether a value is followed as text, by `code_text`, and not as data."""
    return isinstance(value, FunctionType | type | ModuleType | Reference)


def is_incidental(value: object) -> bool:
    """Whether a value is of a kind that programs often work out anew in each run, such as a path or a time."""
    return plain_value(value) is not None or isinstance(value, os.PathLike | datetime.date)


def class_settings(owner: type) -> dict[str, Any]:
    """The data that a class holds, as in `class Config: width = 32`."""
    settings = {}
    for name, value in vars(owner).items():
        is_machinery = name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")
        if not is_machinery:
            settings[f"{owner.__name__}.{name}"] = value
    return settings


def parts_used(function: FunctionType, name: str, value: Any) -> dict[str, Any]:
    """The parts of a captured value that a function can see, each under a name such as `args.width`.

    A program's settings often hold `trials` beside `width`. Where the function only ever picks out single settings,
    the others may change. Any other use, such as passing the value on, gives the whole of it.
    """
    parts: dict[str, Any] = {}
    for first, second in _steps_after(function, name):
        key = first.argval
        is_subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        if first.opname == "LOAD_ATTR" and key in getattr(value, "__dict__", ()) and not callable(vars(value)[key]):
            parts[f"{name}.{key}"] = vars(value)[key]
        elif first.opname == "LOAD_CONST" and is_subscript and type(value) is dict and key in value:
            parts[f"{name}[{key!r}]"] = value[key]
        else:
            return {name: value}
    return parts or {name: value}


def _steps_after(function: FunctionType, name: str) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """The two instructions that follow each load of a variable."""
    for code in code_objects(function.__code__):
        steps = list(dis.get_instructions(code))
        for step, following in zip(steps, pairwise([*steps[1:], steps[-1], steps[-1]]), strict=True):
            is_load = step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_NAME", "LOAD_CLASS"))
            if is_load and name in (step.argval if isinstance(step.argval, tuple) else [step.argval]):
                yield following


def digest_of(value: object) -> str:
    """A digest that equal values share in any process. It does not give the value away, which may be a password."""
    return _Digester().digest(value, 0).hex()


class _Digester:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # holding each object keeps its id from being used again

    def digest(self, value: Any, depth: int) -> bytes:
        if type(value) in _SCALARS:
            text = hex(value) if type(value) is int else repr(value)
            return xxhash.xxh3_64_digest(text.encode(errors="backslashreplace"))
        if id(value) in self._known:
            return self._known[id(value)][1]
        self._known[id(value)] = value, b"a loop"
        state = xxhash.xxh3_64(type(value).__name__.encode())
        if depth < _DEEPEST:
            for piece in self._pieces(value, depth + 1):
                state.update(piece)
        self._known[id(value)] = value, state.digest()
        return state.digest()

    def _pieces(self, value: Any, depth: int) -> Iterator[bytes | bytearray]:
        if isinstance(value, bytes | bytearray):
            yield value
        elif is_code(value):
            yield (value.name if isinstance(value, Reference) else value.__name__).encode()
        elif type(value) in (list, tuple):
            yield from (self.digest(item, depth) for item in value)
        elif type(value) is dict:
            yield from sorted(self.digest(key, depth) + self.digest(item, depth) for key, item in value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(self.digest(item, depth) for item in value)
        elif type(value).__name__ in ("ndarray", "memmap") and not value.dtype.hasobject:
            yield repr((value.dtype, value.shape)).encode()
            flat = value.reshape(-1) if value.flags.c_contiguous else value.flat
            yield from (flat[start : start + _ARRAY_BLOCK].tobytes() for start in range(0, value.size, _ARRAY_BLOCK))
        else:
            yield self.digest(_content_of(value), depth)


def _content_of(value: Any) -> object:
    """What an object consists of. Mostly, that is what pickle would store of it."""
    kind = type(value)
    if hasattr(kind, "__sparkml_content__"):
        return value.__sparkml_content__()
    if kind.__name__ == "Broadcast" and kind.__module__.startswith("pyspark"):  # it pickles as a temporary file's name
        return value.value
    if hasattr(kind, "get_weights") and hasattr(kind, "get_config"):  # a Keras model pickles with the time of day
        return value.get_weights()
    try:
        reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    except Exception:  # cloudpickle sends some objects that pickle cannot, such as a view of a dict
        return list(value) if hasattr(kind, "__len__") and hasattr(kind, "__iter__") else None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
