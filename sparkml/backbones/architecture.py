"""What a backbone's config files say that it is. The driver reads this before it downloads any weights."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkml.errors import SparkMLError

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
APPLICATION_TYPE = "keras.applications"  # the `model_type` that sparkml gives to one of those
_SUPPORTED = (
    "sparkml takes the ViT, DINOv2 and ResNet models of Transformers, such as hf://facebook/dinov2-small, and the "
    "plain and wide ResNets of timm, such as hf://timm/resnet18.a1_in1k."
)


@dataclass(frozen=True)
class Normalisation:
    """A network takes `pixels * scale + offset`. Each has a number for red, green and blue."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def of(cls, factor: float, means: Any, deviations: Any) -> Normalisation:
        """From the publishers' form, which is `(pixels * factor - mean) / deviation`."""
        means, deviations = (each if isinstance(each, list) else [each] * 3 for each in (means, deviations))
        offsets = (-mean / deviation for mean, deviation in zip(means, deviations, strict=True))
        return cls(tuple(factor / deviation for deviation in deviations), tuple(offsets))


@dataclass(frozen=True)
class ResNet:
    """A residual network. Its depth and its widths are those of its weights.

    Attributes:
        is_timm: Whether its weights have timm's names, and not those of Transformers.
        halves_in_first_stage: Whether the first stage halves the image, as the later ones do.
        halves_in_first_layer: Whether a block of three layers does its halving in the first, and not in the second.
    """

    normalisation: Normalisation
    is_timm: bool
    halves_in_first_stage: bool = False
    halves_in_first_layer: bool = False


@dataclass(frozen=True)
class Transformer:
    """A ViT or a DINOv2. Its depth and its widths are those of its weights.

    Attributes:
        heads: The number of attention heads.
        epsilon: That of its layer normalisation.
        smooths_positions: Whether its position embeddings are resized with antialiasing.
    """

    normalisation: Normalisation
    heads: int
    epsilon: float
    smooths_positions: bool = False


@dataclass(frozen=True)
class Application:
    """A model of `keras.applications`, which knows its own normalisation."""

    name: str


Architecture = ResNet | Transformer | Application


def read_architecture(name: str, file: Callable[[str], Path]) -> Architecture:
    """Reads a backbone's config files.

    Args:
        name: What to call the backbone in errors.
        file: Gives the local path of one of its files. Only those that are needed are asked for.

    Raises:
        SparkMLError: If it is of a family that sparkml cannot build, or a file is damaged.
    """
    try:
        return _read(name, file)
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise SparkMLError(
            f"The config files of the backbone {name} cannot be read ({error!r}). {_SUPPORTED}"
        ) from None


def _read(name: str, file: Callable[[str], Path]) -> Architecture:
    config = json.loads(file(CONFIG).read_bytes())
    family = config.get("model_type") or config["architecture"]
    if family == APPLICATION_TYPE:
        return Application(config["name"])
    if "pretrained_cfg" in config:
        architecture, pixels = config["architecture"], config["pretrained_cfg"]
        if not re.fullmatch(r"resnet\d+|wide_resnet\d+_2", architecture) or config.get("model_args"):
            raise SparkMLError(f"The backbone {name} is timm's {architecture}. {_SUPPORTED}")
        return ResNet(Normalisation.of(1 / 255, pixels["mean"], pixels["std"]), is_timm=True)
    if family not in ("resnet", "vit", "dinov2", "dinov2_with_registers"):
        raise SparkMLError(f"The backbone {name} is of the type {family!r}. {_SUPPORTED}")

    for key, usual in (("hidden_act", "relu" if family == "resnet" else "gelu"), ("num_channels", 3)):
        if config.get(key, usual) != usual:
            raise SparkMLError(f"The backbone {name} has the {key} {config[key]!r}, and sparkml builds only {usual!r}.")
    normalisation = _normalisation(json.loads(file(PREPROCESSOR).read_bytes()))
    if family == "resnet":
        halves = (config.get(key, False) for key in ("downsample_in_first_stage", "downsample_in_bottleneck"))
        return ResNet(normalisation, False, *halves)
    heads, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
    return Transformer(normalisation, heads, epsilon, smooths_positions=family == "dinov2_with_registers")


def _normalisation(preprocessor: dict[str, Any]) -> Normalisation:
    factor = preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1
    if not preprocessor.get("do_normalize", True):
        return Normalisation.of(factor, 0, 1)
    return Normalisation.of(factor, preprocessor["image_mean"], preprocessor["image_std"])
