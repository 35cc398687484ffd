"""`EstimatorTrainer`. Importing this module loads no TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from sparkml.backbones.choice import RECOMMENDED
from sparkml.card import Framework
from sparkml.compat.estimator import enable_estimator, silence_deprecations
from sparkml.errors import UsageError
from sparkml.handles import Handle
from sparkml.training.trainer import LoopTrainer, is_built_in, name_with_model
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    import tensorflow as tf

    from sparkml.training.estimator.loop import EstimatorLoop


@dataclass(eq=False)
class EstimatorTraining(LoopTrainer):
    """The `Trainer` behind an `EstimatorTrainer`."""

    name: str
    function: Callable[..., Any]
    input_fn: Callable[..., Any] | None
    steps_per_epoch: int | None
    eval_steps: int | None
    on_backbone: bool

    @property
    @override
    def framework(self) -> Framework:
        return "estimator"

    @property
    @override
    def needs_data(self) -> bool:
        return self.input_fn is None

    @property
    @override
    def default_backbone(self) -> str | None:
        return RECOMMENDED if self.on_backbone else None

    @override
    def loop(self, trial: Trial) -> EstimatorLoop:
        enable_estimator()
        silence_deprecations()
        from sparkml.training.estimator.loop import EstimatorLoop

        return EstimatorLoop(trial, self)


class EstimatorTrainer(Handle[EstimatorTraining]):
    """Trains a classic `model_fn` with TensorFlow's own Estimator. Pass it to `tune`, `train` or `profile`.

    It feeds uint8 images as `features["image"]`, and checkpoints every epoch. It reports the evaluation metrics as
    `val_<name>`, and exports the best epoch as a SavedModel.

    Args:
        model_fn: A function of `features`, `labels`, `mode` and `params` that returns an `EstimatorSpec`.
        input_fn: A function that gives the batches, in place of the dataset's own. It may take any of `mode`,
            `params`, `config` and `data`.
        steps_per_epoch: Ends an epoch after this many batches. An `input_fn` that repeats for ever needs it.
        eval_steps: The same, for evaluation.
        on_backbone: Gives `model_fn` the features of a frozen, pretrained backbone as `features["backbone"]`, in place
            of the images. The param `backbone` names it, and is "hf://facebook/dinov2-small" by default.

    Raises:
        SparkMLError: If a function is not one, or a number of steps is not a whole number of at least 1.

    Example:
        >>> trainer = sparkml.EstimatorTrainer(sparkml.models.estimator_cnn)
    """

    def __init__(
        self,
        model_fn: Callable[..., tf.estimator.EstimatorSpec],
        *,
        input_fn: Callable[..., Any] | None = None,
        steps_per_epoch: int | None = None,
        eval_steps: int | None = None,
        on_backbone: bool = False,
    ) -> None:
        if not callable(model_fn):
            raise UsageError(f"EstimatorTrainer needs functions, but got {model_fn!r}.")
        if input_fn is not None and not callable(input_fn):
            raise UsageError(f"EstimatorTrainer needs functions, but got {input_fn!r}.")
        for name, steps in (("steps_per_epoch", steps_per_epoch), ("eval_steps", eval_steps)):
            if steps is not None and (type(steps) is not int or steps < 1):
                raise UsageError(f"{name} should be a whole number of at least 1, but is {steps!r}.", (name,))
        if not isinstance(on_backbone, bool):
            raise UsageError("on_backbone is True or False. Name the backbone in the space.", ("on_backbone",))
        if on_backbone and (input_fn or is_built_in(model_fn)):
            raise UsageError("on_backbone needs a model_fn of your own, and no input_fn.", ("on_backbone",))
        name = name_with_model(self, model_fn) + (" on a backbone" if on_backbone else "")
        super().__init__(EstimatorTraining(name, model_fn, input_fn, steps_per_epoch, eval_steps, on_backbone))

    def __call__(self, trial: Trial) -> None:
        """Trains one trial, so that a function of your own can wrap this trainer."""
        self._inside(trial)
