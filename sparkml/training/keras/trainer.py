"""`KerasTrainer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkml.errors import UsageError
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    from sparkml.training.keras.loop import KerasLoop


class KerasTrainer:
    """Trains the compiled Keras model that `build(params, data)` returns.

    It feeds uint8 images in batches of `params["batch_size"]`, checkpoints every epoch, reports validation metrics
    as `val_<name>`, and keeps the best epoch's model.

    Args:
        input_fn: Replaces the dataset's own input with a `tf.data.Dataset`. It may take any of `mode` ("train" or
            "eval"), `params` and `data`.
        callbacks: A function from the trial's params to a list of Keras callbacks.
    """

    _needs = "keras"

    def __init__(
        self,
        build: Callable[[dict[str, Any], Any], Any],
        *,
        input_fn: Callable[..., Any] | None = None,
        callbacks: Callable[[dict[str, Any]], list[Any]] | None = None,
    ) -> None:
        if not callable(build):
            raise UsageError(f"KerasTrainer needs a function build(params, data), but got {build!r}.")
        for name, given in (("input_fn", input_fn), ("callbacks", callbacks)):
            if given is not None and not callable(given):
                raise UsageError(f"{name} should be a function, which each trial calls, but is {given!r:.80}.", (name,))
        self._function, self._input_fn, self._callbacks = build, input_fn, callbacks

    def _loop(self, trial: Trial) -> KerasLoop:
        from sparkml.training.keras.loop import KerasLoop

        return KerasLoop(trial, self._function, self._input_fn, self._callbacks)

    def __call__(self, trial: Trial) -> None:
        self._loop(trial).run()
