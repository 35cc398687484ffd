"""A saved model: a folder with the framework's own files, and a card that says what the model takes and gives."""

from __future__ import annotations

import json
import pickle
import sys
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

from sparkml.dataset.manifest import TRANSFORM
from sparkml.errors import SparkMLError, check_format_version
from sparkml.shipping.modules import is_users
from sparkml.storage import Local, Location

if TYPE_CHECKING:
    from sparkml.training.trial import Trial

FORMAT_VERSION = 1
CARD = "sparkml-model.json"
KERAS_FILE = "model.keras"
_CUSTOM_OBJECTS = "custom_objects.pkl"


def write_card(folder: Path, kind: str, trial: Trial) -> None:
    card: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": kind}
    libraries = ("tensorflow", "keras") if kind == "keras" else ("tensorflow",)
    card["libraries"] = {
        name: getattr(sys.modules[name], "__version__", None) or version(name)
        for name in libraries
        if name in sys.modules
    }
    if data := trial.data:
        manifest = data._manifest
        card |= {name: getattr(manifest, name) for name in ("classes", "label_kind", "shape", "resize", "encoding")}
        card |= {"transform": manifest.request["options"]["transform"], "takes_images": trial._takes_stored_images}
        card["dataset"] = {"path": data.path, "fingerprint": manifest.fingerprint}
        if TRANSFORM in manifest.files and not (folder / TRANSFORM).exists():
            (folder / TRANSFORM).write_bytes((data._folder / TRANSFORM).read())
    (folder / CARD).write_text(json.dumps(card, indent=1))


def pickle_custom_objects(model: Any) -> bytes | None:
    """The user's own layers and functions. Those from a notebook cell exist nowhere else once its kernel has gone."""
    import cloudpickle
    import keras

    found = {keras.saving.get_registered_name(each): each for each in _users_code(model, set())}
    found |= {each.__name__: each for each in found.values()}
    for name in {each.__module__ for each in found.values()} & sys.modules.keys() - {"__main__"}:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return cloudpickle.dumps(found) if found else None


def _is_users_code(thing: Any) -> bool:
    path = getattr(sys.modules.get(thing.__module__), "__file__", None)
    return thing.__module__ == "__main__" or thing.__module__ not in sys.modules or bool(path and is_users(path))


def _users_code(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, FunctionType):
        if _is_users_code(value) and value.__name__ != "<lambda>":
            yield value
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif not isinstance(value, type) and (hasattr(type(value), "get_config") or "keras" in type(value).__module__):
        if _is_users_code(type(value)):
            yield type(value)
        parts = [part for name, part in getattr(value, "__dict__", {}).items() if name != "_callbacks"]
    for part in list(parts):
        yield from _users_code(part, seen)


def save_keras(model: Any, folder: Path, trial: Trial, custom_objects: bytes | None) -> None:
    folder.mkdir(exist_ok=True)
    model.save(str(folder / KERAS_FILE))
    if custom_objects:
        (folder / _CUSTOM_OBJECTS).write_bytes(custom_objects)
    write_card(folder, "keras", trial)


def build_keras(model: Any, folder: Path) -> None:
    """A model with no Input layer has no weights until it has seen a batch, but its file knows the shape."""
    if not model.built:
        with zipfile.ZipFile(folder / KERAS_FILE) as archive:
            model.build_from_config(json.loads(archive.read("config.json"))["build_config"])


def read_card(folder: Location) -> dict[str, Any]:
    try:
        card = (folder / CARD).read_json()
    except (FileNotFoundError, NotADirectoryError):
        raise SparkMLError(f"{folder} is not a model of sparkml's: it has no {CARD}.") from None
    check_format_version(str(folder / CARD), card["format_version"], FORMAT_VERSION)
    return card


def load(folder: Path) -> Any:
    card = read_card(Local(str(folder)))
    return _load_keras(folder, card["libraries"]["keras"]) if card["kind"] == "keras" else _load_saved_model(folder)


def _load_keras(folder: Path, saved_by: str) -> Any:
    import keras

    if saved_by.partition(".")[0] > (here := version("keras")).partition(".")[0]:
        raise SparkMLError(
            f"This model was saved by Keras {saved_by}, which Keras {here} cannot read. Load it on the current stack."
        )
    stored = folder / _CUSTOM_OBJECTS
    custom = pickle.loads(stored.read_bytes()) if stored.exists() else None
    try:
        return keras.saving.load_model(folder / KERAS_FILE, custom, safe_mode=False)
    except (TypeError, ValueError):
        # A loss or a metric may be a lambda, which cannot be rebuilt. The model predicts all the same.
        return keras.saving.load_model(folder / KERAS_FILE, custom, compile=False, safe_mode=False)


def _load_saved_model(folder: Path) -> Any:
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    serve = model.signatures["serving_default"]
    wanted = serve.structured_input_signature[1]

    def predict(inputs: Any) -> dict[str, Any]:
        named = inputs if isinstance(inputs, dict) else {next(iter(wanted)): inputs}
        outputs = serve(**{name: tf.convert_to_tensor(value, wanted[name].dtype) for name, value in named.items()})
        return {name: output.numpy() for name, output in outputs.items()}

    model.predict = predict
    return model
