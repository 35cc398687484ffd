"""From a pile of images to a tuned model. The names in `__all__` are the whole public interface."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from sparkml.version import __version__ as __version__

if TYPE_CHECKING:
    from sparkml import models, tfrecord
    from sparkml.compat.estimator import enable_estimator
    from sparkml.dataset.dataset import Dataset, open_dataset
    from sparkml.errors import SparkMLError
    from sparkml.evaluation.evaluate import evaluate
    from sparkml.evaluation.predict import predict
    from sparkml.evaluation.result import Evaluation
    from sparkml.preprocess.prepare import prepare
    from sparkml.profiling.function import profile_function
    from sparkml.profiling.profile import profile
    from sparkml.profiling.result import Profile
    from sparkml.search.space import choice, constant, integer, loguniform, uniform
    from sparkml.training.estimator.trainer import EstimatorTrainer
    from sparkml.training.keras.trainer import KerasTrainer
    from sparkml.training.trial import Trial
    from sparkml.tuning.background import tune_in_background
    from sparkml.tuning.debug import debug_trial
    from sparkml.tuning.result import SearchResult, TrialResult, open_search
    from sparkml.tuning.train import train
    from sparkml.tuning.tune import tune

__all__ = [
    "Dataset",
    "EstimatorTrainer",
    "Evaluation",
    "KerasTrainer",
    "Profile",
    "SearchResult",
    "SparkMLError",
    "Trial",
    "TrialResult",
    "choice",
    "constant",
    "debug_trial",
    "enable_estimator",
    "evaluate",
    "integer",
    "loguniform",
    "models",
    "open_dataset",
    "open_search",
    "predict",
    "prepare",
    "profile",
    "profile_function",
    "tfrecord",
    "train",
    "tune",
    "tune_in_background",
    "uniform",
]

# Names load on first use, so that `import sparkml`, `--help` and every trial's process stay light.
_HOMES = {
    "dataset.dataset": ("Dataset", "open_dataset"),
    "errors": ("SparkMLError",),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.predict": ("predict",),
    "evaluation.result": ("Evaluation",),
    "preprocess.prepare": ("prepare",),
    "profiling.function": ("profile_function",),
    "profiling.profile": ("profile",),
    "profiling.result": ("Profile",),
    "search.space": ("choice", "constant", "integer", "loguniform", "uniform"),
    "compat.estimator": ("enable_estimator",),
    "training.estimator.trainer": ("EstimatorTrainer",),
    "training.keras.trainer": ("KerasTrainer",),
    "training.trial": ("Trial",),
    "tuning.background": ("tune_in_background",),
    "tuning.debug": ("debug_trial",),
    "tuning.result": ("SearchResult", "TrialResult", "open_search"),
    "tuning.train": ("train",),
    "tuning.tune": ("tune",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(_import_module(f"sparkml.{home}"), name)
    if name in __all__:
        return _import_module(f"sparkml.{name}")
    raise AttributeError(f"module 'sparkml' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
