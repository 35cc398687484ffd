"""Which backbone a trial's params ask for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkml.errors import UsageError

HUB = "hf://"
RECOMMENDED = "hf://facebook/dinov2-small"
SMALLEST_SIDE = 96  # smaller images are enlarged to this, since a backbone sees little in a few patches
_APPLICATION = re.compile(r"[A-Z][A-Za-z0-9]*")


@dataclass(frozen=True)
class BackboneChoice:
    """The params `backbone` and `weights`.

    Attributes:
        name: A model on the Hugging Face Hub, a name in `keras.applications`, or a local folder.
        weights: For an application: "imagenet", a file, or None for random ones. Other backbones have their own.
    """

    name: str
    weights: str | None = "imagenet"

    @classmethod
    def of(cls, params: Mapping[str, Any], default: str) -> BackboneChoice:
        """Picks them out of a trial's params. `default` is the backbone of a trial that names none."""
        name, weights = params.get("backbone", default), params.get("weights", "imagenet")
        if not isinstance(name, str) or not name:
            raise UsageError(f"backbone should be a name such as {RECOMMENDED}, or a folder, but is {name!r}.")
        return cls(name, weights) if _APPLICATION.fullmatch(name) else cls(name)

    @property
    def is_application(self) -> bool:
        """Whether it has the form of a name in `keras.applications`. For a folder of such a name, write `./Name`."""
        return bool(_APPLICATION.fullmatch(self.name))

    @property
    def is_on_hub(self) -> bool:
        """Whether it comes from the Hugging Face Hub."""
        return self.name.startswith(HUB)

    def __str__(self) -> str:
        return self.name if self.weights == "imagenet" else f"{self.name} with the weights {self.weights}"


def unfreeze_share(params: Mapping[str, Any]) -> float:
    """The param `unfreeze`: the share of the backbone's layers that train too."""
    share = params.get("unfreeze") or 0
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        raise UsageError(f"unfreeze is the share of the backbone's layers to train, from 0 to 1, but is {share!r}.")
    return float(share)
