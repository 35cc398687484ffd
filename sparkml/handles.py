"""Keeps the public interface small.

Every public name on an object that users hold is a promise for all later releases. So such an object is a thin
`Handle`. What sparkml itself needs of it is in a second object, which has ordinary names and which `inside` gives.
"""

from typing import Generic, TypeVar

_Inside = TypeVar("_Inside")


class Handle(Generic[_Inside]):
    """The base of the objects that users hold."""

    def __init__(self, inside: _Inside) -> None:
        self._inside = inside


def inside(handle: Handle[_Inside]) -> _Inside:
    """The object behind a handle. It is for sparkml's own code, and may change in any release."""
    return handle._inside  # noqa: SLF001
