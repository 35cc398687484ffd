"""A saved model's folder. A model on a pretrained backbone shares that with the other models of its search."""

from __future__ import annotations

from pathlib import Path

from sparkml.card import CARD, BackbonePin, Card
from sparkml.errors import SparkMLError
from sparkml.storage import Local, Location

BACKBONES = "backbones"
_DEEPEST = 4  # a checkpoint is in trials/trial-007/checkpoints/<name>


def backbone_folder(model: Location, pin: BackbonePin) -> Location:
    """Where a model's backbone is: in its own folder, or else in that of its search.

    Raises:
        SparkMLError: If it is in neither.
    """
    holder = model
    for _ in range(_DEEPEST + 1):
        if (holder / BACKBONES / pin.digest).exists():
            return holder / BACKBONES / pin.digest
        holder = holder.parent
    raise SparkMLError(
        f"The model in {model} needs its backbone {pin.name}, which its search keeps in {BACKBONES}/{pin.digest}. "
        f"If you have copied the model, copy the search's folder {BACKBONES} into it. Otherwise run the same tune or "
        "train again, which fetches the backbone anew."
    )


def copy_whole(model: Location, target: Location) -> None:
    """Copies a model together with any backbone, so that the copy needs nothing else."""
    pin = Card.read(model).backbone if (model / CARD).exists() else None
    backbone = backbone_folder(model, pin) if pin else None
    model.copy_to(target)
    if backbone and backbone.parent.parent != model:
        backbone.copy_to(target / BACKBONES / backbone.name)


def fetch_whole(model: Location, scratch: Path) -> Path:
    """A local folder from which the model loads. It is a copy in `scratch` only if it has to be."""
    if isinstance(model, Local):
        return Path(model.path)
    copy_whole(model, Local(str(scratch)))
    return scratch
