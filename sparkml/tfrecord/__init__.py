"""TFRecord files, read and written without TensorFlow. `read` and `write` are public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparkml.tfrecord.frames import read, write

__all__ = ["read", "write"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sparkml.tfrecord' has no attribute {name!r}")
    from sparkml.tfrecord import frames

    return getattr(frames, name)
