"""Makes whoever has rank 0 the `Trainer`'s main process, which logs and saves."""

import copy
from typing import Any

from transformers import ProgressCallback


class Roles:
    def __init__(self, trainer: Any) -> None:
        self.has_begun = False
        """Whether `on_train_begin` has been and gone."""
        self._trainer = trainer
        self._waiting: list[Any] = []
        # Accelerate shares the original among all its objects, and they must go on seeing rank 0.
        trainer.args.distributed_state = copy.copy(trainer.args.distributed_state)

    def take_rank(self, rank: int) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        process = trainer.args.distributed_state
        process.process_index = process.local_process_index = rank
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = rank == 0
        if rank:
            self._waiting += filter(_is_reporter, handler.callbacks)
            handler.callbacks[:] = [each for each in handler.callbacks if not _is_reporter(each)]
        elif self._waiting:
            reporters = copy.copy(handler)
            reporters.callbacks = self._waiting
            if self.has_begun:
                reporters.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
            self.close()

    def close(self) -> None:
        self._trainer.callback_handler.callbacks += self._waiting
        self._waiting = []


def _is_reporter(callback: Any) -> bool:
    """These set themselves up once, and only on the main process. So they wait until this is it."""
    modules = [kind.__module__ for kind in type(callback).__mro__]
    reports = any(
        name.startswith(("transformers.integrations", "transformers.utils")) for name in modules
    )
    return reports or isinstance(callback, ProgressCallback)
