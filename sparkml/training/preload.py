"""What a template imports ahead of its trials. It starts from a guess, and learns the rest from the first trial."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from sparkml.cluster.parcel import Parcel
from sparkml.training import bridge

# Slow to import, and known to start no thread and touch no device while they do.
_SAFE = frozenset(
    (
        *("tensorflow", "keras", "tf_keras", "tensorflow_estimator", "h5py", "numpy", "scipy", "sklearn", "pandas"),
        *("pyarrow", "pyspark", "PIL", "simplejpeg", "cloudpickle", "wrapt", "google_crc32c", "sparkml"),
    )
)
# These are read when TensorFlow or Keras is imported, so code that sets one has to be obeyed before that.
_SETTINGS = ("TF_", "KERAS_", "XLA_")
_CHOOSES_KERAS = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS", "TF_ENABLE_ONEDNN_OPTS")


@dataclass
class Preload:
    modules: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    estimator: bool = False

    @classmethod
    def guess(cls, trainer: Any, parcel: Parcel) -> Preload:
        source = "\n".join([*parcel.code.values(), *(module.source for module in parcel.modules.values())])
        needs = getattr(trainer, "_needs", None)
        if needs == "estimator" or "enable_estimator" in source or (bridge.is_enabled() and ".estimator." in source):
            return cls(estimator=True)
        # A process that has enabled Estimators passes TF_USE_LEGACY_KERAS down to every executor that it starts.
        environment = {"TF_USE_LEGACY_KERAS": "0"} if needs == "keras" or bridge.is_enabled() else {}
        if "KERAS_BACKEND" in os.environ:
            environment["KERAS_BACKEND"] = os.environ["KERAS_BACKEND"]
        if any(name in source for name in _CHOOSES_KERAS):
            return cls(environment=environment)
        wanted = parcel.libraries | ({"tensorflow", "keras"} if needs else set())
        return cls(sorted(wanted & {"tensorflow", "keras", "numpy"}, reverse=True), environment)

    @staticmethod
    def snapshot() -> tuple[set[str], dict[str, str]]:
        return set(sys.modules), dict(os.environ)

    @classmethod
    def since(cls, snapshot: tuple[set[str], dict[str, str]]) -> Preload | None:
        """What this trial had to import for itself, or None if there was nothing."""
        had, environment = snapshot
        modules = [name for name in list(sys.modules) if name not in had and name.partition(".")[0] in _SAFE]
        if not modules:
            return None
        changed = {name: value for name, value in os.environ.items() if environment.get(name) != value}
        first_import = "tensorflow" in modules or "keras" in modules
        settings = {name: value for name, value in changed.items() if first_import and name.startswith(_SETTINGS)}
        packages = [name for name in modules if "." not in name]
        return cls(packages + modules, settings, bridge.is_enabled())

    def apply(self, *, required: bool) -> None:
        os.environ.update(self.environment)
        if self.estimator:
            bridge.enable_estimator()
        for name in self.modules:
            try:
                importlib.import_module(name)
            except Exception:  # some entries of sys.modules are made up by their package, and cannot be imported
                if required:
                    raise
