"""What a Lightning `Trainer` counts and remembers, for joiners and checkpoints."""

from typing import Any

from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.progress import _BaseProgress

from ringfold.state.registry import Placement
from ringfold.torch.training.hosted import Place

_SAVED_STEP = "_last_global_step_saved"


class TrainerProgress:
    placement = Placement.OWN

    def __init__(self, trainer: Any) -> None:
        self.is_under_way = False
        """Whether the first batch has been fetched. Until then all founders' counters agree."""
        self._trainer = trainer
        self._counters: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        counters = {
            "trackers": {name: each.state_dict() for name, each in _trackers(loop).items()},
            "stepped": loop.epoch_loop._batches_that_stepped,
            "accumulation": trainer.accumulate_grad_batches,
        }
        return {
            "counters": counters if self.is_under_way else self._counters,
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            # Checkpoint callbacks decide by these two whether to vote, and all must decide alike.
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "saved": [getattr(each, _SAVED_STEP, 0) for each in trainer.checkpoint_callbacks],
            "precision": trainer.precision_plugin.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for callback in trainer.callbacks:
            if its_state := state["callbacks"].get(callback.state_key):
                if callback in trainer.checkpoint_callbacks and "dirpath" in its_state:
                    callback.dirpath = its_state["dirpath"]
                callback.load_state_dict(its_state)
        trainer._logger_connector._callback_metrics.update(state["metrics"])
        for callback, step in zip(trainer.checkpoint_callbacks, state["saved"], strict=False):
            setattr(callback, _SAVED_STEP, step)
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])
        self._counters = state["counters"]

    def move_to(self, position: Place, *, has_epoch_begun: bool) -> None:
        """Sets Lightning's loops to the run's place, if this worker's state came from elsewhere.

        Lightning's own way of resuming expects a state from the end of a batch, and would repeat
        or skip a validation.
        """
        if self._counters is None:
            return
        trainer, loop = self._trainer, self._trainer.fit_loop
        inner, (epoch, batch) = loop.epoch_loop, position
        for name, tracker in _trackers(loop).items():
            tracker.load_state_dict(self._counters["trackers"][name])
        inner._batches_that_stepped = self._counters["stepped"]
        trainer.accumulate_grad_batches = self._counters["accumulation"]
        for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
            epochs.processed = epochs.completed = epoch
            epochs.ready = epochs.started = epoch + has_epoch_begun
        if batch == 0:
            inner.batch_progress.reset_on_run()
        loop.on_iteration_done()  # It forgets any restart that was under way.
        if has_epoch_begun:
            loop._data_fetcher.fetched = batch


def _trackers(loop: Any, prefix: str = "") -> dict[str, Any]:
    found = {}
    for name, value in vars(loop).items():
        if isinstance(value, _BaseProgress):
            found[prefix + name] = value
        elif isinstance(value, _Loop):
            found |= _trackers(value, f"{prefix}{name}.")
    return found
