"""`ringfold.transformers.Trainer`. Hugging Face's own loop runs, as it would in one process."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ringfold.api.group import Group
from ringfold.elastic.shares import Share, Weights
from ringfold.state.store import Location
from ringfold.torch.training.hosted import Hosted, Options, rank_in
from ringfold.transformers.roles import Roles
from ringfold.transformers.state import TrainerProgress

# Hugging Face's loop starts within an epoch only if it is resuming from something.
_THE_RUN = "the running job"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that survives kills, joins and SIGTERM.

    `per_device_train_batch_size` is the global batch, which the workers share. The last four
    arguments are those of `ringfold.Elastic`.
    """

    def __init__(
        self,
        *args: Any,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = Options(group, checkpoints, checkpoint_every, compress)
        self._elastic: Hosted | None = None
        self._epoch = 0
        self._resumed_from: str | None = None
        self._batches: Iterator[Any] = iter(())
        super().__init__(*args, **kwargs)
        if self.args.world_size > 1 or self.args.n_gpu > 1 or self.is_deepspeed_enabled:
            raise ValueError(
                "ringfold.transformers.Trainer takes the place of DDP and DeepSpeed, and needs one "
                "device for each process. Start it by `ringfold run`, or without a launcher's "
                "WORLD_SIZE and LOCAL_RANK"
            )
        if self.args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size would give the workers different batches")

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self._held:
            self._group = self._options.attach(self._held)
            self._roles = self._held.enter_context(contextlib.closing(Roles(self)))
            self._roles.take_rank(rank_in(self._group))
            # Wrapped and not overridden, since a subclass's own must be averaged too.
            self.training_step: Any = functools.partial(self._run_batch, self.training_step)
            try:
                return super()._inner_training_loop(*args, **kwargs)
            finally:
                self._elastic = None
                del self.training_step

    def _run_epoch(self, **given: Any) -> None:
        """The run decides which epoch this is, since a joiner's own loop starts from the first."""
        epoch, batch = self._enter(given) if self._elastic is None else (self._epoch + 1, 0)
        self._epoch = epoch
        if self.state.global_step >= self.state.max_steps or epoch >= self.state.num_train_epochs:
            self.control.should_training_stop = True
            return
        self._position = epoch, batch
        given |= {"epoch": epoch, "epochs_trained": epoch, "steps_trained_in_current_epoch": batch}
        given["resume_from_checkpoint"] = self._resumed_from or _THE_RUN
        self._resumed_from = None
        super()._run_epoch(**given | {"train_dataloader": self._batches})

    def _enter(self, given: dict[str, Any]) -> tuple[int, int]:
        """Founds the run, resumes it or joins it. Returns the epoch and the batch to start from."""
        self._roles.has_begun = True
        self._resumed_from = given["resume_from_checkpoint"]
        self._position = given["epochs_trained"], given["steps_trained_in_current_epoch"]
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        stateful = [optimizer, self.lr_scheduler, self.accelerator.scaler, TrainerProgress(self)]
        self._elastic = elastic = Hosted(
            self.model,
            [each for each in stateful if each is not None],
            self._group,
            self._options,
            lambda: self._position,
            self._roles.take_rank,
            self.args.gradient_accumulation_steps,
        )
        self._held.enter_context(elastic)
        loader = given["train_dataloader"]
        plain = getattr(loader, "base_dataloader", loader)  # Accelerate has wrapped it.
        batches = elastic.batches(plain, epochs=self.state.num_train_epochs)
        self._batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return elastic.place(given["steps_in_epoch"])

    def get_resumed_dataloader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader  # It already stands at the run's batch.

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint != _THE_RUN:
            super()._load_rng_state(checkpoint)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Each batch gets its own count of tokens, so that its loss is a mean over this share."""
        assert self._elastic is not None
        batches = list(itertools.islice(epoch_iterator, num_batches))
        shares = self._elastic.shares_of_step
        counts = [self._get_num_items_in_batch([batch], device) for batch in batches]
        runs: list[tuple[Share, Weights, Any]] = [(each, each.weights, None) for each in shares]
        if None not in counts:
            weights = list(map(self._elastic.weights, shares, map(float, counts)))
            totals = [sum(each.by_member.values()) for each in weights]
            # The step's loss is over the tokens of all its batches, so one with few counts less.
            divisors = [
                torch.tensor(each.own * sum(totals) / total if each.own else 1.0, device=device)
                for each, total in zip(weights, totals, strict=True)
            ]
            runs = list(zip(shares, weights, divisors, strict=True))
        self._runs = iter(runs)
        return batches, None

    def _run_batch(self, training_step: Any, model: Any, inputs: Any, _: None) -> Any:
        """Returns the loss of the whole batch, so that any worker can log it."""
        elastic = self._elastic
        assert elastic is not None
        share, weights, tokens = next(self._runs)
        with elastic.running(share, weights):
            loss = training_step(model, inputs, tokens)
        self._is_standing_in = share.is_empty
        own_operations = float(self.floating_point_ops(inputs))
        part = float(loss) * weights.own if weights.own else 0.0
        row = [part, weights.own, own_operations * (not share.is_empty)]
        total, weight, operations = elastic.gather("loss", row).sum(axis=0).tolist()
        self.current_flos += operations - own_operations  # The loop adds this worker's next.
        return torch.full_like(loss, total / (weight or 1))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        if self._elastic is not None and self.args.include_num_input_tokens_seen != "no":
            own = (self.state.num_input_tokens_seen - before) * (not self._is_standing_in)
            total = int(self._elastic.gather("tokens", [own]).sum())
            self.state.num_input_tokens_seen = before + total

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Rank 0's metrics count, since they may decide a learning rate or an early stop."""
        output = super().evaluation_loop(*args, **kwargs)
        if self._elastic is not None and output.metrics is not None:
            scalars = {k: v for k, v in output.metrics.items() if isinstance(v, int | float)}
            output.metrics.update(self._elastic.from_first(scalars))
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save = super()._save_checkpoint
        if self._elastic is None:
            save(model, trial)
            return
        self.store_flos()
        self._elastic.by_first(lambda: save(model, trial))
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        if os.path.exists(best := os.path.join(self._get_output_dir(trial), name)):
            self.state.best_model_checkpoint = best

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._elastic is not None:
            self._elastic.gather("the end", [])  # Whoever saves the model next must be alive.
        return super()._finalize_training(*args, **kwargs)
