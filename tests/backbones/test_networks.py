"""sparkml's networks give what their publishers' code gives. scripts/reference_features.py recorded that."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_sample_image

from sparkml import SparkMLError
from sparkml.backbones.choice import BackboneChoice
from sparkml.backbones.fetching import fetch
from tests.helpers import TINY_BACKBONES, put

RECORDED = {name.replace("|", "/"): each for name, each in np.load(TINY_BACKBONES / "features.npz").items()}
SMALLEST_REAL = "hf://timm/resnet18.a1_in1k"
TOLERANCE = 1e-4  # of the largest feature


def network(name, shape=(224, 224, 3)):
    from sparkml.backbones.network import build_network

    return build_network(fetch(BackboneChoice(str(name))).folder, shape, str(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name in RECORDED if "SPARKML_TEST_BACKBONES" in os.environ or name == SMALLEST_REAL or "/" not in name],
)
def test_features_are_the_publishers(name):
    photo = load_sample_image("flower.jpg")
    for (height, width), expected in zip([(224, 224), (112, 336)], RECORDED[name], strict=True):
        model = network(name if "/" in name else TINY_BACKBONES / name, (height, width, 3)).model
        ours = np.asarray(model(photo[None, 100 : 100 + height, 150 : 150 + width]))[0]
        assert np.abs(ours - expected).max() <= TOLERANCE * np.abs(expected).max()


@pytest.mark.slow
def test_a_grey_image_is_seen_as_the_same_in_colour():
    grey = np.random.default_rng(0).integers(0, 256, (1, 28, 20, 1), np.uint8)
    one, three = (network(TINY_BACKBONES / "dinov2", (28, 20, channels)).model for channels in (1, 3))
    assert np.asarray(one(grey)) == pytest.approx(np.asarray(three(grey.repeat(3, 3))), abs=1e-5)


@pytest.mark.slow
def test_weights_that_the_network_has_no_place_for_are_refused():
    folder = shutil.copytree(TINY_BACKBONES / "vit", Path("more"))
    weights = load_file(folder / "model.safetensors") | {"encoder.layer.0.adapter.weight": np.ones(3, np.float32)}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SparkMLError, match="adapter"):
        network(folder)


def test_a_backbone_that_cannot_be_used_is_named_with_the_way_out():
    with pytest.raises(SparkMLError, match="write hf://facebook/dinov2-small"):
        fetch(BackboneChoice("facebook/dinov2-small"))
    folder = shutil.copytree(TINY_BACKBONES / "vit", Path("other"))
    (folder / "model.safetensors").unlink()
    with pytest.raises(SparkMLError, match=r"has no model\.safetensors"):
        fetch(BackboneChoice("other"))
    put("other/config.json", json.dumps({"model_type": "swin"}))
    with pytest.raises(SparkMLError, match=r"swin.*ResNet"):
        fetch(BackboneChoice("other"))
