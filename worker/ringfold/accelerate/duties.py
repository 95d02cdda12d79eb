"""Makes whoever has rank 0 the main process, which tracks and saves.

Scripts call `save_state` on all processes or on the main one alone, so it can make no collective
call. A loss of rank 0 shows before the next update, and until then its heir can still save for it.
"""

import shutil
from collections.abc import Callable
from typing import Any

import accelerate

from ringfold.torch.training.shadows import shadowing


class Duties:
    def __init__(self, accelerator: Any) -> None:
        self.counts = {"iteration": 0}
        """Of the saves that Accelerate names by itself. It is part of the run's state."""
        self.may_overwrite = False
        """Whether such a folder that is in the way is one of this job's own."""
        self._accelerator = accelerator
        self._starts: list[Callable[[], None]] = []
        self._saves: list[Callable[[], None]] = []

    def take_rank(self, rank: int) -> None:
        process = accelerate.PartialState()
        process.process_index = process.local_process_index = rank
        self.may_overwrite |= rank == 0 and bool(self._saves)
        for waiting in (self._starts, self._saves):
            while rank == 0 and waiting:
                waiting.pop(0)()

    def start_trackers(self, start: Callable[[], None]) -> None:
        self._do(start, self._starts)

    def save(self, save_state: Callable[[], None]) -> str | None:
        """Returns the folder, if Accelerate names it."""
        accelerator, settings = self._accelerator, self._accelerator.project_configuration
        number, folder = max(settings.iteration, self.counts["iteration"]), None
        if settings.automatic_checkpoint_naming:
            folder = f"{accelerator.project_dir}/checkpoints/checkpoint_{number}"
            settings.iteration = self.counts["iteration"] = number + 1

        def save() -> None:
            if folder is not None and self.may_overwrite:
                shutil.rmtree(folder, ignore_errors=True)
            with (
                shadowing(accelerator, wait_for_everyone=lambda: None),
                shadowing(settings, iteration=number),
            ):
                save_state()

        self._do(save, self._saves)
        return folder

    def forget_saves(self) -> None:
        self._saves.clear()

    def _do(self, duty: Callable[[], None], waiting: list[Callable[[], None]]) -> None:
        if self._accelerator.is_main_process:
            duty()
        else:
            waiting.append(duty)
