"""`ringfold.transformers.Trainer`, and the same for any subclass of Hugging Face's."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ringfold.api.group import Group
from ringfold.elastic.local.settings import Local
from ringfold.state.store import Location
from ringfold.torch.training.hosted import Hosted, Options, evaluating_apart_from_training
from ringfold.transformers import refusals
from ringfold.transformers.evaluation import SharedEvaluation
from ringfold.transformers.internals import Overrides, Parts
from ringfold.transformers.training import Training

T = TypeVar("T", bound=type)


class _Behaviour(Overrides):
    """It stands below a subclass in the order of methods, so that those of the subclass run."""

    _options: Options
    _training: Training | None = None

    @property
    def _elastic(self) -> Hosted | None:
        return self._training.elastic if self._training else None

    def _run_training(self, resume: str | None, trial: Any, ignore_keys: Any) -> Any:
        if trial is not None:
            raise ValueError("hyperparameter_search cannot be elastic: make each trial a job")
        self._training = Training(self, ignore_keys)
        try:
            return self._training.run(self._options, resume)
        finally:
            self._training = None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        rest = description, prediction_loss_only, ignore_keys, metric_key_prefix
        with contextlib.ExitStack() as held:
            elastic = self._elastic or held.enter_context(
                evaluating_apart_from_training(self._options, self.model)
            )
            if elastic is None:
                return super().evaluation_loop(dataloader, *rest)
            shared = SharedEvaluation(self, elastic, dataloader, prediction_loss_only, ignore_keys)
            with shared.installed():
                output = super().evaluation_loop(shared, *rest)
            # They may decide a learning rate or an early stop, and `compute_metrics` may sample.
            scalars = {k: v for k, v in output.metrics.items() if isinstance(v, int | float)}
            output.metrics.update(elastic.gather("the metrics", scalars)[0])
            return output

    def _save_for_all(self, save: Callable[[], None]) -> None:
        if self._elastic is None:
            save()
            return
        self.store_flos()
        self._elastic.by_first(save)
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        if os.path.exists(best := os.path.join(Parts(self).output_dir, name)):
            self.state.best_model_checkpoint = best


class _Arguments:
    """It stands above a subclass, whose constructor would refuse these arguments."""

    def __init__(
        self,
        *args: Any,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        micro_batch: int | None = None,
        local: Local | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = Options(group, checkpoints, checkpoint_every, compress, micro_batch, local)
        super().__init__(*args, **kwargs)
        refusals.check(self)


class Trainer(_Arguments, _Behaviour):
    """A `transformers.Trainer` that survives kills, joins and SIGTERM.

    `per_device_train_batch_size` is the global batch, which the workers share. It also takes
    `ringfold.Elastic`'s `group`, `checkpoints`, `checkpoint_every`, `compress` and `local`, and the
    `micro_batch` of `steps`.
    """


@functools.cache
def elastic(trainer_class: T) -> T:
    """The elastic form of a subclass of `transformers.Trainer`, with the arguments of `Trainer`."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(
            f"elastic takes a subclass of transformers.Trainer, not {trainer_class!r:.60}"
        )
    if trainer_class is transformers.Trainer:
        return cast(T, Trainer)
    if issubclass(trainer_class, _Behaviour):
        return trainer_class
    bases = _Arguments, trainer_class, _Behaviour
    return cast(T, type(trainer_class.__name__, bases, {"__doc__": trainer_class.__doc__}))
