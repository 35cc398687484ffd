"""A publisher's weights, handed out by name, so that any which a network has no place for are noticed."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from sparkml.errors import SparkMLError, some

_PREFIX = re.compile(r"^(vit|dinov2|dinov2_with_registers|resnet)\.")  # a classifier has its backbone below this
_NOT_OF_THE_BACKBONE = re.compile(r"^(classifier|fc|pooler)\.|num_batches_tracked$|mask_token$")


class Tensors:
    """The content of a `.safetensors` file.

    Args:
        path: The file.
        name: What to call the backbone in errors.
    """

    def __init__(self, path: Path, name: str) -> None:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        self._name = name
        try:
            self._left = {_PREFIX.sub("", key): tensor for key, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise SparkMLError(f"The weights of the backbone {name} cannot be read: {error}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str) -> np.ndarray:
        """One tensor, as float32. Each can be taken once."""
        if key not in self._left:
            raise SparkMLError(f"The weights of the backbone {self._name} lack {key}, so sparkml cannot build it.")
        return self._left.pop(key).astype(np.float32)

    def kernel(self, key: str) -> np.ndarray:
        """The kernel of a linear or a convolutional layer, with its axes in Keras's order."""
        tensor = self.take(key)
        return tensor.T if tensor.ndim == 2 else tensor.transpose(2, 3, 1, 0)

    def require_all_taken(self) -> None:
        """Refuses weights that the network has left unused. It would then not compute what its publisher's does."""
        unused = [key for key in self._left if not _NOT_OF_THE_BACKBONE.search(key)]
        if unused:
            raise SparkMLError(
                f"The backbone {self._name} has weights that sparkml has no place for: {some(unused, 3)}. "
                "Choose another backbone."
            )
