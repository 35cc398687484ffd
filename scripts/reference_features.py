"""Records what the publishers' own code gives for each family of backbone: python scripts/reference_features.py

It needs torch, transformers and timm, and no sparkml. It writes tests/golden/backbones: tiny random models of every
variant, and the features that those and the real models give. tests/backbones holds sparkml's networks to them.
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image

GOLDEN = Path(__file__).parents[1] / "tests/golden/backbones"
REAL = (
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"),
    *("facebook/dinov2-small", "google/vit-base-patch16-224"),
)
SIZES = ((224, 224), (112, 336))  # both are whole patches of 14 and of 16
_TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}
_RESNET = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 2]}
TINY = {
    "vit": transformers.ViTConfig(**_TRANSFORMER, intermediate_size=12, image_size=56, qkv_bias=False),
    "dinov2": transformers.Dinov2Config(**_TRANSFORMER, mlp_ratio=2, image_size=280),
    "dinov2-gated-registers": transformers.Dinov2WithRegistersConfig(
        **_TRANSFORMER, mlp_ratio=2, image_size=280, use_swiglu_ffn=True, num_register_tokens=2
    ),
    "resnet-basic": transformers.ResNetConfig(**_RESNET, layer_type="basic", downsample_in_first_stage=True),
    "resnet-bottleneck": transformers.ResNetConfig(**_RESNET, downsample_in_bottleneck=True),
}


def write_tiny(name: str) -> Path:
    """Saves a model whose every weight is random, so that none can be left out unnoticed."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(TINY[name])
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_a_scale = key.endswith(("running_var", "lambda1")) or ("norm" in key and key.endswith("weight"))
            spread = 0.05 if "projection.weight" in key else 0.3
            tensor.copy_(torch.rand_like(tensor) + 0.5 if is_a_scale else torch.randn_like(tensor) * spread)
    model.save_pretrained(GOLDEN / name)
    pixels = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
    (GOLDEN / name / "preprocessor_config.json").write_text(json.dumps(pixels))
    return GOLDEN / name


def features(name: str, image: np.ndarray) -> np.ndarray:
    """The publisher's features for one image, which is normalised by the publisher's config and is not resized."""
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/")).eval()
        model.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
        mean, deviation = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    else:
        model = transformers.AutoModel.from_pretrained(name).eval()
        file = Path(name, "preprocessor_config.json")
        config = json.loads(Path(file if file.exists() else hf_hub_download(name, file.name)).read_text())
        mean, deviation = config["image_mean"], config["image_std"]
    pixels = torch.tensor((image / 255 - mean) / deviation, dtype=torch.float32).permute(2, 0, 1)[None]
    if name.startswith("timm/"):
        return model.forward_head(model.forward_features(pixels), pre_logits=True)[0].numpy()
    if model.config.model_type == "resnet":
        return model(pixels).pooler_output.flatten().numpy()
    more = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    return model(pixels, **more).last_hidden_state[0, 0].numpy()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    photo = load_sample_image("flower.jpg")
    models = {name: str(write_tiny(name)) for name in TINY} | {f"hf://{name}": name for name in REAL}
    recorded = {
        name: np.stack([features(model, photo[100 : 100 + height, 150 : 150 + width]) for height, width in SIZES])
        for name, model in models.items()
    }
    np.savez(GOLDEN / "features.npz", **{name.replace("/", "|"): each for name, each in recorded.items()})
