"""What a `Trainer` counts and remembers, for joiners and checkpoints."""

import dataclasses
from typing import Any

from transformers.trainer_callback import ExportableState

from ringfold.state.registry import Placement
from ringfold.transformers.internals import Parts, TrlCounters
from ringfold.transformers.roles import Roles

# These come from this worker's rank or from its arguments, which a resumed job may have changed.
_OWN_FIELDS = {
    *("is_local_process_zero", "is_world_process_zero", "stateful_callbacks"),
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
}


@dataclasses.dataclass
class Decisions:
    """What the callbacks have asked for, on any worker."""

    evaluates: bool = False
    saves: bool = False
    cuts_epoch: bool = False
    has_stopped_early: bool = False


class TrainerProgress:
    """Checkpoints hold this class's name. Those of version 1 lack the last four keys."""

    placement = Placement.OWN

    def __init__(self, trainer: Any, roles: Roles) -> None:
        self.decisions = Decisions()
        self.last: list[float | None] = [None, None]
        """The latest step's norm of the gradients, and its learning rate."""
        self._trainer, self._roles = trainer, roles

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        names = [field.name for field in dataclasses.fields(trainer.state)]
        return Parts(trainer).counters() | {
            "state": {n: getattr(trainer.state, n) for n in names if n not in _OWN_FIELDS},
            "callbacks": [each.state().get("attributes", {}) for each in self._callbacks()],
            "decisions": dataclasses.asdict(self.decisions),
            "last": self.last,
            "trl": TrlCounters(trainer).state(),
            "log folder": self._roles.log_folder,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        Parts(trainer).load_counters(state)
        for callback, attributes in zip(self._callbacks(), state["callbacks"], strict=True):
            for name, value in attributes.items():
                setattr(callback, name, value)
        self.decisions = Decisions(**state.get("decisions", {}))
        self.last = state.get("last", self.last)
        TrlCounters(trainer).load(state.get("trl"))
        self._roles.log_folder = state.get("log folder", self._roles.log_folder)

    def _callbacks(self) -> list[Any]:
        """Such as early stopping, with its count of evaluations that were no better."""
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]
