"""What a `Trainer` counts and remembers, for joiners and checkpoints."""

import dataclasses
from typing import Any

from transformers.trainer_callback import ExportableState

from ringfold.state.registry import Placement

# These come from this worker's rank or from its arguments, which a resumed job may have changed.
_OWN_FIELDS = {
    *("is_local_process_zero", "is_world_process_zero", "stateful_callbacks"),
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
}
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)


class TrainerProgress:
    placement = Placement.OWN

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        names = [field.name for field in dataclasses.fields(trainer.state)]
        return {
            "state": {n: getattr(trainer.state, n) for n in names if n not in _OWN_FIELDS},
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "loss": trainer._tr_loss,
            "callbacks": [each.state().get("attributes", {}) for each in self._callbacks()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        vars(trainer).update(state["counters"])
        trainer._tr_loss.copy_(state["loss"])
        for callback, attributes in zip(self._callbacks(), state["callbacks"], strict=True):
            for name, value in attributes.items():
                setattr(callback, name, value)

    def _callbacks(self) -> list[Any]:
        """Such as early stopping, with its count of evaluations that were no better."""
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]
