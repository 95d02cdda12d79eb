"""Every private name of Hugging Face's `Trainer`, and of TRL's, that the adapter relies on."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from ringfold.torch.training.loss_weights import count_of_labels
from ringfold.torch.training.releases import require

require(
    transformers,
    "5.27",
    {
        transformers.Trainer: """
            _inner_training_loop(batch_size,args,resume_from_checkpoint,trial,ignore_keys_for_eval)
            _init_training_state(max_steps,num_update_steps_per_epoch,num_train_epochs,resume_from_checkpoint,trial)
            _prepare_for_training(max_steps,train_dataloader,resume_from_checkpoint)
            _maybe_log_save_evaluate(tr_loss,grad_norm,model,trial,epoch,ignore_keys_for_eval,start_time,learning_rate)
            _finalize_training(trial,num_train_samples,start_time)
            _evaluate(trial,ignore_keys_for_eval,skip_scheduler)
            _get_num_items_in_batch(batch_samples,device) _track_num_input_tokens(inputs)
            _clip_grad_norm(model) _get_grad_norm(model,grad_norm) _get_learning_rate()
            _save_checkpoint(model,trial) _get_output_dir(trial) _run_epoch
            _tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step
            _initial_num_input_tokens_seen _loss_shifts_labels
        """
    },
)

_COUNTERS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos"


class Overrides(transformers.Trainer):
    """Passes the two private methods that the adapter replaces on to names of its own."""

    def _run_training(self, resume: str | None, trial: Any, ignore_keys: Any) -> Any:
        raise NotImplementedError

    def _save_for_all(self, save: Any) -> None:
        raise NotImplementedError

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> Any:
        return self._run_training(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._save_for_all(functools.partial(super()._save_checkpoint, model, trial))


def replaced_methods_of(kind: type) -> list[str]:
    """Those of a subclass's own that the adapter's loop would pass over."""
    names = "_run_epoch", "get_batch_samples"
    return [n for n in names if getattr(kind, n) is not getattr(transformers.Trainer, n)]


def keeps_samples_between_steps(trainer: Any) -> bool:
    """As TRL's online trainers do with what they have generated."""
    return hasattr(trainer, "_buffered_inputs")


class Parts:
    """The pieces of which the `Trainer` makes its loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def begin_state(
        self, max_steps: int, steps_an_epoch: int, epochs: int, resume: str | None
    ) -> tuple[int, int]:
        """Returns the epoch and the batch that one of its own checkpoints stands at."""
        trainer = self._trainer
        place = trainer._init_training_state(max_steps, steps_an_epoch, epochs, resume, None)
        trainer._tr_loss = torch.tensor(0.0, device=trainer.args.device)
        trainer._total_loss_scalar = 0.0
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        return place[0], place[1]

    def prepared_model(self, max_steps: int, loader: Any, resume: str | None) -> Any:
        return self._trainer._prepare_for_training(max_steps, loader, resume)[0]

    def begin_counting_speed(self) -> None:
        self._trainer._initial_num_input_tokens_seen = self._trainer.state.num_input_tokens_seen

    def counters(self) -> dict[str, Any]:
        values = vars(self._trainer)
        return {"counters": {name: values[name] for name in _COUNTERS}, "loss": values["_tr_loss"]}

    def load_counters(self, state: dict[str, Any]) -> None:
        vars(self._trainer).update(state["counters"])
        self._trainer._tr_loss.copy_(state["loss"])

    def counted_labels(self, inputs: Any) -> Any:
        """How many the loss would be divided by, or None if the model divides it by itself."""
        return self._trainer._get_num_items_in_batch([inputs], self._trainer.args.device)

    @property
    def shifts_labels(self) -> bool:
        return bool(self._trainer._loss_shifts_labels)

    def input_tokens(self, inputs: Any) -> int:
        state = self._trainer.state
        before = state.num_input_tokens_seen
        self._trainer._track_num_input_tokens(inputs)
        found, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
        return int(found)

    def add_loss(self, loss: float | None) -> None:
        """None stands for the mean of the steps since the last log."""
        trainer = self._trainer
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        trainer._tr_loss += trainer._tr_loss / steps if loss is None else loss

    def clip(self, model: Any) -> float:
        """Returns the gradients' norm."""
        trainer = self._trainer
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        return float(trainer._get_grad_norm(model, grad_norm=norm))

    def learning_rate(self) -> float:
        return float(self._trainer._get_learning_rate())

    def evaluate_at_start(self, ignore_keys: Any) -> None:
        self._trainer._evaluate(None, ignore_keys, skip_scheduler=True)

    def log_evaluate_and_save(
        self, model: Any, epoch: int, ignore_keys: Any, start_time: float, last: Sequence[Any]
    ) -> None:
        """As far as its `control` asks. `last` has the latest norm and learning rate."""
        trainer, (norm, rate) = self._trainer, last
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, norm, model, None, epoch, ignore_keys, start_time, rate
        )

    def finish(self, samples: int, start_time: float) -> Any:
        return self._trainer._finalize_training(None, samples, start_time)

    @property
    def output_dir(self) -> str:
        return str(self._trainer._get_output_dir(None))


class TrlCounters:
    """TRL's trainers append their metrics to lists, and count tokens. Others have neither."""

    def __init__(self, trainer: Any) -> None:
        self._own = vars(trainer)
        self._exist = (
            isinstance(self._own.get("_metrics"), dict) and "train" in self._own["_metrics"]
        )

    def state(self) -> Any:
        own = self._own
        return [own["_metrics"], own.get("_total_train_tokens", 0)] if self._exist else None

    def load(self, state: Any) -> None:
        if self._exist:
            metrics, self._own["_total_train_tokens"] = state or ({}, 0)
            self._own["_metrics"] = {
                mode: collections.defaultdict(list, metrics.get(mode, {}))
                for mode in self._own["_metrics"]
            }

    @contextlib.contextmanager
    def captured(self, inputs: Any) -> Iterator[list[Any]]:
        """What is counted inside it goes into the list, and not into the trainer."""
        earlier, found = self.state(), list[Any]()
        tokens = _tokens_behind_metrics(inputs) if self._exist else {}
        self.load(None)
        try:
            yield found
        finally:
            found += [*(self.state() or ()), tokens]
            self.load(earlier)

    def add_batch(self, captured: Sequence[list[Any]], weights: Sequence[float]) -> None:
        """Takes what the micro-batches of one batch have counted."""
        if not self._exist:
            return
        metrics, counts, tokens = zip(*captured, strict=True)
        self._own["_total_train_tokens"] = total = self.state()[1] + sum(counts)
        for mode, lists in self._own["_metrics"].items():
            for name in dict.fromkeys(name for each in metrics for name in each[mode]):
                pairs = [
                    (value, its_tokens.get(name, weight))
                    for each, its_tokens, weight in zip(metrics, tokens, weights, strict=True)
                    for value in each[mode].get(name, ())
                ]
                if name == "num_tokens":
                    lists[name] = [total]
                elif pairs:
                    lists[name].append(_merged(name, pairs))


def _tokens_behind_metrics(inputs: Any) -> dict[str, float]:
    """For the metrics that are means over tokens, whatever the loss is a mean over."""
    if (count := count_of_labels(inputs, is_shifted=True)) is not None:
        return {"entropy": count, "mean_token_accuracy": count}
    if "completion_mask" not in inputs:
        return {}
    # A batch of preferences has all its chosen rows, and then all its rejected ones.
    rows = inputs["completion_mask"][..., 1:].sum(-1).tolist()
    chosen, rejected = sum(rows[: len(rows) // 2]), sum(rows[len(rows) // 2 :])
    return {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }


def _merged(name: str, pairs: Sequence[tuple[float, float]]) -> float:
    words = name.replace("/", "_").split("_")
    if "min" in words or "max" in words:
        return (min if "min" in words else max)(value for value, _ in pairs)
    total = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs if weight) / total if total else 0.0
