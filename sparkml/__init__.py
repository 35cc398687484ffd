"""From a pile of images to a tuned model. The names in `__all__` are the whole public interface.

Example:
    >>> data = sparkml.prepare("photos", "data/flowers")
    >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn)
    >>> result = sparkml.tune(trainer, data, output="runs/flowers", metric="val_accuracy", mode="max")
    >>> sparkml.evaluate(result, data)
"""

import lazy_loader

from sparkml.version import __version__ as __version__

# Each name loads on first use, so that `import sparkml`, `--help` and every trial's process stay light.
# `attach_stub` could read this list from `__init__.pyi`, but not from a zip, as `--py-files` ships one.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["models", "tfrecord"],
    submod_attrs={
        "compat.estimator": ["enable_estimator"],
        "dataset.dataset": ["Dataset", "open_dataset"],
        "errors": ["SparkMLError"],
        "evaluation.evaluate": ["evaluate"],
        "evaluation.predict": ["predict"],
        "evaluation.result": ["Evaluation"],
        "evaluation.udf": ["predict_udf"],
        "exporting.export": ["export"],
        "exporting.result": ["Export"],
        "preprocess.prepare": ["prepare"],
        "profiling.function": ["profile_function"],
        "profiling.profile": ["profile"],
        "profiling.result": ["Profile"],
        "search.space": ["choice", "constant", "integer", "loguniform", "uniform"],
        "training.estimator.trainer": ["EstimatorTrainer"],
        "training.keras.trainer": ["KerasTrainer"],
        "training.trial": ["Trial"],
        "tuning.background": ["tune_in_background"],
        "tuning.debug": ["debug_trial"],
        "tuning.result": ["SearchResult", "TrialResult", "open_search"],
        "tuning.train": ["train"],
        "tuning.tune": ["tune"],
    },
)
