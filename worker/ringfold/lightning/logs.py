"""Makes whoever has rank 0 write on in the run's own logs, and show the progress bar."""

import shutil
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from ringfold.lightning import internals


class Logs:
    """It is made before Lightning has asked any logger or callback for its folder."""

    def __init__(self, trainer: Any, rank: int) -> None:
        self.rank = rank_zero_only.rank = rank
        self._trainer, self._loggers = (
            trainer,
            list(filter(internals.has_versions, trainer.loggers)),
        )
        self._picking = list(filter(internals.picks_its_version, self._loggers))
        self._placing = [
            each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None
        ]
        """These callbacks put their files where the first logger does."""
        if rank == 0:
            self._append()

    def versions(self) -> list[int | str]:
        return [each.version for each in self._loggers]

    def go_on_in(self, versions: list[int | str], callbacks: dict[str, Any]) -> None:
        """Takes the run's `versions`, and the states of its callbacks."""
        for callback in self._placing:
            callback.dirpath = callbacks.get(callback.state_key, {}).get(
                "dirpath", callback.dirpath
            )
        for each, version in zip(self._loggers, versions, strict=False):
            if each in self._picking and each.version != version:
                if self.rank == 0:  # It has just made a folder for a run that turns out to be old.
                    each.finalize("success")
                    shutil.rmtree(each.log_dir, ignore_errors=True)
                internals.set_version(each, version)
        self._picking = [] if self.rank == 0 else self._picking
        if self.rank == 0:
            self._append()

    def take_rank(self, rank: int) -> None:
        is_promoted, trainer = rank == 0 and self.rank != 0, self._trainer
        self.rank = rank_zero_only.rank = rank
        if not is_promoted:
            return
        self._picking = []
        self._append()
        if (bar := trainer.progress_bar_callback) is not None:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
            if trainer.evaluating:
                bar.on_validation_start(trainer, trainer.lightning_module)

    def _append(self) -> None:
        for each in self._loggers:
            internals.append_to_logs(each)
