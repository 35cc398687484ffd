"""The text of the code that a function depends on, to tell when it has changed, and to show how.

Comments and layout are left out. So is the rest of the function's file, where people edit `trials=`.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from tokenize import TokenError
from types import CodeType, FunctionType
from typing import Any

from sparkml.shipping.modules import Module

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def names_bound(statement: ast.AST) -> Iterator[str]:
    """The names that a statement of a module defines, imports or assigns."""
    if isinstance(statement, _DEFINITIONS):
        yield statement.name
    elif isinstance(statement, ast.alias):
        yield statement.asname or statement.name.partition(".")[0]
    elif isinstance(statement, ast.Name) and isinstance(statement.ctx, ast.Store):
        yield statement.id
    else:
        for child in ast.iter_child_nodes(statement):
            yield from names_bound(child)


def in_module(module: Module, name: str | None, modules: dict[str, Module], text: dict[str, str]) -> None:
    """Adds to `text` the statements that `name` needs, or with None the whole module, and what those import."""
    key = f"{module.name}:{name}" if name else module.name
    if key in text:
        return
    body = [statement for statement in module.parse().body if not _is_main_block(statement)]
    needed = body
    if name:
        wanted, needed = {name, "*"}, []
        while more := [each for each in body if each not in needed and wanted & set(names_bound(each))]:
            needed += more
            wanted |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    text[key] = "\n".join(ast.unparse(statement) for statement in body if statement in needed)
    for statement in needed:
        for imported in module.imports(statement):
            if imported in modules:
                in_module(modules[imported], None, modules, text)


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def of_function(function: FunctionType) -> str:
    """A function's source without its comments and layout. Where there is no source, its bytecode stands in."""
    if function.__name__ != "<lambda>":  # a lambda's source is its whole line, other arguments included
        with suppress(OSError, SyntaxError, TokenError):  # the file may have been edited since
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    lines = []
    for code in code_objects(function.__code__):
        constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
        plain = [each for each in constants if not isinstance(each, CodeType)]
        lines.append(f"bytecode {_digest(code.co_code)} with names {code.co_names} and constants {plain}")
    return "\n".join(lines)


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The variables that a function takes from its module, from enclosing functions and from its defaults."""
    names = {name for code in code_objects(function.__code__) for name in code.co_names}
    captured = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            captured[name] = cell.cell_contents
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    captured.update(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    return captured | (function.__kwdefaults__ or {})


def plain_value(value: object) -> str | None:
    """Numbers and text as they can be stored, and None for all else. Text is digested: it may be a password."""
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, str):
        return f"<text {_digest(value.encode(errors='replace'))}>"
    if isinstance(value, tuple) and None not in (parts := [plain_value(part) for part in value]):
        return f"({', '.join(map(str, parts))})"
    return None


def is_written_out(name: str, function: FunctionType) -> bool:
    """Whether a captured variable is a literal in the source, like `WIDTH = 32`, and not worked out at run time."""
    if name in function.__code__.co_freevars or name not in function.__globals__:
        return False
    try:
        sources = [inspect.getsource(sys.modules[function.__module__])]
    except (OSError, TypeError, KeyError):
        sources = function.__globals__.get("In", [])  # a notebook's cells
    for source in reversed(sources):
        with suppress(SyntaxError):
            if bindings := [each for each in ast.parse(source).body if name in names_bound(each)]:
                value = getattr(bindings[-1], "value", None)
                return value is not None and not any(isinstance(node, ast.Name) for node in ast.walk(value))
    return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
