"""What a Lightning `Trainer` counts and remembers, for joiners and checkpoints.

That is all that Lightning's own checkpoint holds, by way of the same hooks, and also what the epoch
has logged and measured so far.
"""

from typing import Any

from ringfold.lightning import internals
from ringfold.lightning.effects import Effects, is_users
from ringfold.lightning.logs import Logs
from ringfold.state.registry import Placement
from ringfold.torch.training.holders import tensors_in

# Other items carry these, or each worker has them from its script.
_LEFT_OUT = "optimizer_states", "lr_schedulers", "loops", "hyper_parameters", "hparams_"


class TrainerProgress:
    """Checkpoints hold this class's name."""

    placement = Placement.OWN

    def __init__(self, trainer: Any, effects: Effects, logs: Logs) -> None:
        self.is_validation_due = self.is_epoch_cut_short = False
        self._trainer, self._effects, self._logs = trainer, effects, logs
        self._parts = internals.FitParts(trainer)

    def state_dict(self) -> dict[str, Any]:
        trainer, parts = self._trainer, self._parts
        checkpoint = parts.checkpoint()
        return {
            "checkpoint": {key: each for key, each in checkpoint.items() if not _is_left_out(key)},
            "counters": parts.counters(),
            "metrics": dict(parts.latest_metrics),
            "sums": parts.sums(),
            "effects": self._effects.state(),
            "savers": list(map(internals.decisions_of, trainer.checkpoint_callbacks)),
            "versions": self._logs.versions(),
            "decisions": [trainer.should_stop, self.is_validation_due, self.is_epoch_cut_short],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, parts = self._trainer, self._parts
        if state["counters"] is not None:
            parts.load_counters(state["counters"])
        parts.latest_metrics.update(state["metrics"])
        if "checkpoint" not in state:
            self._load_version_1(state)
            return
        own = {key: each for key, each in parts.checkpoint().items() if _is_left_out(key)}
        checkpoint = own | state["checkpoint"]
        self._logs.go_on_in(state["versions"], checkpoint["callbacks"])
        internals.call_module(trainer, "on_load_checkpoint", checkpoint)
        for holder in (trainer.datamodule, trainer.precision_plugin):
            if its_state := checkpoint.get(type(holder).__qualname__):
                holder.load_state_dict(its_state)
        parts.restore_callbacks(checkpoint)
        for callback, decisions in zip(trainer.checkpoint_callbacks, state["savers"], strict=False):
            vars(callback).update(decisions)
        self._effects.load(state["effects"])
        parts.load_sums(state["sums"])
        trainer.should_stop, self.is_validation_due, self.is_epoch_cut_short = state["decisions"]

    def _load_version_1(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self._logs.go_on_in([], state["callbacks"])
        for callback in trainer.callbacks:
            if its_state := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(its_state)
        for callback, step in zip(trainer.checkpoint_callbacks, state["saved"], strict=False):
            internals.note_saved(callback, step)
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])


class Averages:
    """The weights that callbacks keep. Under local steps, each site's follow its own model."""

    def __init__(self, trainer: Any) -> None:
        self._holders = [*filter(is_users, trainer.callbacks), *internals.average_models(trainer)]

    def save(self) -> dict[int, Any]:
        states = enumerate(each.state_dict() for each in self._holders)
        return {index: x for index, x in states if any(each.ndim for _, each in tensors_in(x))}

    def load(self, states: dict[int, Any]) -> None:
        for index, state in states.items():
            self._holders[index].load_state_dict(state)


def _is_left_out(key: Any) -> bool:
    return any(each in str(key) for each in _LEFT_OUT)
