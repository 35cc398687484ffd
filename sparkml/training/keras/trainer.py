"""`KerasTrainer`. Importing this module loads no TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from sparkml.card import Framework
from sparkml.errors import UsageError
from sparkml.handles import Handle
from sparkml.training.trainer import LoopTrainer, is_built_in, name_with_model
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from sparkml.dataset.dataset import Dataset
    from sparkml.training.keras.loop import KerasLoop


@dataclass(eq=False)
class KerasTraining(LoopTrainer):
    """The `Trainer` behind a `KerasTrainer`."""

    name: str
    function: Callable[..., Any]
    input_fn: Callable[..., Any] | None
    callbacks: Callable[..., Any] | None

    @property
    @override
    def framework(self) -> Framework:
        return "keras"

    @property
    @override
    def needs_data(self) -> bool:
        return True

    @property
    @override
    def default_backbone(self) -> str | None:
        return getattr(self.function, "default_backbone", None) if is_built_in(self.function) else None

    @override
    def loop(self, trial: Trial) -> KerasLoop:
        from sparkml.training.keras.loop import KerasLoop

        return KerasLoop(trial, self)


class KerasTrainer(Handle[KerasTraining]):
    """Trains a Keras model that you build. Pass it to `tune`, `train` or `profile`.

    It feeds uint8 images in batches of `params["batch_size"]`, and checkpoints every epoch. It reports the validation
    metrics as `val_<name>`, and keeps the model of the best epoch.

    Args:
        build: A function from a trial's params and the dataset to a compiled model.
        input_fn: A function that gives one epoch's batches, in place of the dataset's own. It may take any of `mode`
            ("train" or "eval"), `params` and `data`.
        callbacks: A function from a trial's params to a list of Keras callbacks.

    Raises:
        SparkMLError: If one of these is not a function.

    Example:
        >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn)
    """

    def __init__(
        self,
        build: Callable[[dict[str, Any], Dataset], keras.Model],
        *,
        input_fn: Callable[..., tf.data.Dataset] | None = None,
        callbacks: Callable[[dict[str, Any]], list[keras.callbacks.Callback]] | None = None,
    ) -> None:
        if not callable(build):
            raise UsageError(f"KerasTrainer needs a function build(params, data), but got {build!r}.")
        for name, given in (("input_fn", input_fn), ("callbacks", callbacks)):
            if given is not None and not callable(given):
                raise UsageError(f"{name} should be a function, which each trial calls, but is {given!r:.80}.", (name,))
        super().__init__(KerasTraining(name_with_model(self, build), build, input_fn, callbacks))

    def __call__(self, trial: Trial) -> None:
        """Trains one trial, so that a function of your own can wrap this trainer."""
        self._inside(trial)
