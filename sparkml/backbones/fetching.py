"""Gets a backbone's files onto this machine: from the Hugging Face Hub, from a folder, or from Keras."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sparkml.backbones.architecture import APPLICATION_TYPE, CONFIG, WEIGHTS, read_architecture
from sparkml.backbones.choice import HUB, RECOMMENDED, BackboneChoice
from sparkml.errors import SparkMLError
from sparkml.slots.child import ON_CPU, run_in_child

_HUB_NAME = re.compile(rf"{HUB}(?P<repository>[\w.-]+(/[\w.-]+)?)(@(?P<revision>\S+))?")


class Unreachable(SparkMLError):
    """The Hub did not answer, and this machine has no copy of the model."""


class NoSuchApplication(SparkMLError):
    """The name is not in `keras.applications`."""


@dataclass(frozen=True)
class Fetched:
    """A backbone's files, in a local folder that may hold others too.

    Attributes:
        folder: The folder.
        names: The files that are needed.
        revision: The commit that they are from, for a model on the Hub.
    """

    folder: Path
    names: tuple[str, ...]
    revision: str | None = None


def fetch(choice: BackboneChoice, revision: str | None = None) -> Fetched:
    """A backbone from the Hub or from a folder. The Hub's own library shows the progress, and keeps a copy.

    Args:
        choice: The backbone. It is no application.
        revision: The commit to take from the Hub, in place of the one that the name says, or the latest.

    Raises:
        SparkMLError: If it cannot be had, or is of a kind that sparkml cannot build.
    """
    files = _HubFiles(choice.name, revision) if choice.is_on_hub else _FolderFiles(choice.name)
    paths: dict[str, Path] = {}

    def file(name: str) -> Path:
        paths[name] = files.get(name)
        return paths[name]

    read_architecture(choice.name, file)  # before the weights, which are large
    return Fetched(file(WEIGHTS).parent, tuple(sorted(paths)), files.revision)


class _FolderFiles:
    revision = None

    def __init__(self, name: str) -> None:
        self._folder = Path(name).expanduser()
        if not self._folder.is_dir():
            may_be_on_hub = "/" in name and _HUB_NAME.fullmatch(HUB + name)
            hint = f" For the Hugging Face model, write {HUB}{name}." if may_be_on_hub else ""
            raise SparkMLError(
                f"There is no folder {name!r}. A backbone is a model such as {RECOMMENDED}, a name in "
                f"keras.applications such as MobileNetV2, or a folder on the driver's machine.{hint}"
            )

    def get(self, name: str) -> Path:
        if not (self._folder / name).is_file():
            raise SparkMLError(
                f"The backbone's folder {self._folder} has no {name}. It needs the files that Transformers or timm "
                f"saves: {CONFIG}, {WEIGHTS} and, for Transformers, preprocessor_config.json."
            )
        return self._folder / name


class _HubFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        parts = _HUB_NAME.fullmatch(name)
        if not parts:
            raise SparkMLError(f"{name!r} is no model's name. Write it like {RECOMMENDED}, and perhaps @revision.")
        self._name, self._repository = name, parts["repository"]
        self.revision: str | None = revision or parts["revision"]

    def get(self, name: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self._repository, name, revision=self.revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise SparkMLError(
                f"The Hugging Face Hub has no {self._name}, or keeps it from you. Check the name. For a private or "
                "gated model, set HF_TOKEN."
            ) from None
        except errors.RemoteEntryNotFoundError:
            raise SparkMLError(f"{self._name} has no {name}, which sparkml needs. Choose another backbone.") from None
        except Exception as error:  # each of the Hub's ways of connecting has errors of its own
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise Unreachable(
                f"Could not download {name} of {self._name} ({cause}). Check the name and the network. Or, on a "
                f"machine that reaches the Hub, run: hf download {self._repository} --local-dir backbone. Then copy "
                "that folder here, and give it as the backbone."
            ) from None
        self.revision = path.parent.name  # the library's copy is in a folder named for its commit
        return path


def fetch_application(choice: BackboneChoice, shape: tuple[int, int, int], scratch: Path) -> Fetched:
    """Has Keras load an application for images of this shape, and saves it in `scratch` as other backbones are kept.

    That takes TensorFlow, so it is done in another process.
    """
    save = partial(_save_application, choice, shape, scratch)
    if complaint := run_in_child(save, os.environ | ON_CPU, f"Loading {choice}"):
        raise NoSuchApplication(complaint)
    return Fetched(scratch, (CONFIG, WEIGHTS))


def _save_application(choice: BackboneChoice, shape: tuple[int, int, int], folder: Path) -> str:
    """Returns what is wrong with the name, if anything is."""
    import numpy as np
    from safetensors.numpy import save_file

    from sparkml.backbones.network import application, complaint_about

    if complaint := complaint_about(choice.name):
        return complaint
    weights = application(choice.name, choice.weights, shape).get_weights()
    save_file({str(index): np.asarray(each, order="C") for index, each in enumerate(weights)}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"model_type": APPLICATION_TYPE, "name": choice.name}))
    return ""
