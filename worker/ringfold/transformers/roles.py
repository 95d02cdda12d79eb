"""Makes whoever has rank 0 the `Trainer`'s main process, which logs and saves."""

import copy
import os
from typing import Any

from transformers import ProgressCallback
from transformers.integrations import TensorBoardCallback
from transformers.integrations.integration_utils import default_logdir


class Roles:
    """Reporters set themselves up once, and only on the main process. So they wait for rank 0."""

    def __init__(self, trainer: Any) -> None:
        self.log_folder = os.path.join(trainer.args.output_dir, default_logdir())
        """TensorBoard's, unless the user has named one. It is part of the run's state."""
        self._trainer = trainer
        self._waiting: list[Any] = []
        # Accelerate shares the original among all its objects, and they must go on seeing rank 0.
        trainer.args.distributed_state = copy.copy(trainer.args.distributed_state)
        self.take_rank(0)

    def begin(self) -> None:
        """Takes the place of the event `on_train_begin`."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        if trainer.args.process_index:
            self._waiting = list(filter(_is_reporter, handler.callbacks))
            handler.callbacks[:] = [each for each in handler.callbacks if not _is_reporter(each)]
        trainer.control.should_training_stop = False
        trainer.control = self._begin(handler)

    def take_rank(self, rank: int) -> None:
        trainer, process = self._trainer, self._trainer.args.distributed_state
        process.process_index = process.local_process_index = rank
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = rank == 0
        if rank == 0 and self._waiting:
            reporters = copy.copy(trainer.callback_handler)
            reporters.callbacks = self._waiting
            self._begin(reporters)
            self.close()

    def close(self) -> None:
        self._trainer.callback_handler.callbacks += self._waiting
        self._waiting = []

    def _begin(self, handler: Any) -> Any:
        for each in handler.callbacks:
            if isinstance(each, TensorBoardCallback):
                each.logging_dir = each.logging_dir or self.log_folder
        trainer = self._trainer
        return handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)


def _is_reporter(callback: Any) -> bool:
    modules = [kind.__module__ for kind in type(callback).__mro__]
    reports = any(
        name.startswith(("transformers.integrations", "transformers.utils")) for name in modules
    )
    return reports or isinstance(callback, ProgressCallback)
