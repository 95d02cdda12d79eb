"""`ringfold.accelerate.Accelerator`."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import accelerate
import torch
from accelerate.utils import send_to_device

from ringfold.accelerate import gathering, internals
from ringfold.accelerate.duties import Duties
from ringfold.accelerate.evaluation import EvaluationLoop
from ringfold.accelerate.training import TrainingLoop
from ringfold.api.group import Group
from ringfold.elastic.leaving import ScriptsLoop
from ringfold.elastic.local.settings import Local
from ringfold.state.store import Location
from ringfold.torch.training import hosted
from ringfold.torch.training.hosted import Hosted, Options


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` whose script survives kills, joins and SIGTERM.

    To the script there is one process, whose batch is the global one. A prepared loader trains if a
    prepared model is in training mode, and then yields this worker's micro-batches. It also takes
    `ringfold.Elastic`'s `group`, `checkpoints`, `checkpoint_every`, `compress` and `local`, and the
    `micro_batch` of `steps`.
    """

    def __init__(
        self,
        *args: Any,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        micro_batch: int | None = None,
        local: Local | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = Options(group, checkpoints, checkpoint_every, compress, micro_batch, local)
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_be_right()
        self._held = contextlib.ExitStack()
        self._elastic: Hosted | None = None
        self._loops: list[TrainingLoop | EvaluationLoop] = []
        self._training: TrainingLoop | None = None
        """The latest, even after it has ended."""
        self.flag_tensor: Any = None
        self._duties, self._trained = Duties(self), list[Any]()
        self._is_in_epochs = self._has_broken_out = False
        self._group = self._options.attach(self._held)
        self._duties.take_rank(hosted.rank_in(self._group))
        atexit.register(self._close_at_exit)

    def epochs(self, count_or_items: Any) -> Iterator[Any]:
        """Yields the numbers, or the items, that the run has not finished, as `Elastic` does."""
        elastic, self._is_in_epochs = self._opened(), True
        try:
            with contextlib.closing(elastic.items_of(count_or_items)) as items:
                yield from items
        except BaseException as error:
            self._close(error)
            raise
        finally:
            self._is_in_epochs = False
        self._close(None)

    # Preparing.

    def prepare_model(
        self, model: Any, device_placement: Any = None, evaluation_mode: Any = None
    ) -> Any:
        """Under a launcher that sets LOCAL_RANK, Accelerate would otherwise wrap it in DDP."""
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, **more: Any
    ) -> Any:
        prepared = super().prepare_data_loader(data_loader, device_placement, **more)
        places = self.device_placement if device_placement is None else device_placement
        return _Loader(prepared, functools.partial(self._batches, places=places))

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return _Loader(dataloader.prepared, dataloader.iterate, num_batches)

    # A step.

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """`backward` decides `sync_gradients`, since only it learns whether a worker was lost."""
        yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if not isinstance(loop := self._loop, TrainingLoop):
            raise RuntimeError(
                "backward belongs in a loop over a prepared loader, and model.train() before that"
            )
        with self._closing_on_error():
            loop.backward(loss, functools.partial(super().backward, loss, **kwargs))

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            super().unscale_gradients(optimizer)

    # Collectives.

    def gather(self, tensor: Any) -> Any:
        return gathering.joined(self._shared("gather", tensor), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if isinstance(loop := self._loop, EvaluationLoop):
            return gathering.joined(loop.share(input_data, drops_repeats=True), input_data)
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self._loop is None and reduction == "mean":
            return gathering.reduced(self._from_all("reduce", tensor), reduction, scale)
        if values := self._shared("reduce", tensor):
            return gathering.reduced(values, reduction, scale)
        return gathering.reduced([tensor], reduction, 0 if reduction == "sum" else scale)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        if not isinstance(loop := self._loop, EvaluationLoop):
            return tensor
        longest = loop.longest(gathering.lengths(tensor, dim))
        return gathering.padded(tensor, dim, longest, pad_index, at_start=pad_first)

    def check_trigger(self) -> bool:
        """Between two micro-batches it is False, and a trigger stays set until the step's end."""
        if self._elastic is not None and self._elastic.is_on_its_own:
            return False
        is_set, self.flag_tensor = bool(self.flag_tensor), None
        return any(self._from_all("the trigger", is_set))

    def wait_for_everyone(self) -> None:
        if self._elastic is not None:
            self._elastic.gather("wait_for_everyone")
        else:
            hosted.founders_barrier(self._group)
            self._duties.take_rank(hosted.rank_in(self._group))

    # The main process, which is whoever has rank 0.

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        if not (is_first := self.is_main_process):
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()

    local_main_process_first = main_process_first

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def if_main(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if self.is_main_process else None

        return if_main

    on_local_main_process = on_main_process

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        self._duties.start_trackers(functools.partial(super().init_trackers, *args, **kwargs))

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        save_state = functools.partial(super().save_state, output_dir, *args, **kwargs)
        return self._duties.save(save_state) or output_dir

    def end_training(self) -> None:
        self._close(None)
        super().end_training()

    @property
    def _loop(self) -> TrainingLoop | EvaluationLoop | None:
        return self._loops[-1] if self._loops else None

    def _batches(self, loader: Any, first_batch: int, *, places: bool) -> Iterator[Any]:
        prepared, plain = internals.prepared_by(self), getattr(loader, "base_dataloader", loader)
        trains = torch.is_grad_enabled() and any(each.training for each in prepared.models)
        with self._closing_on_error(), contextlib.ExitStack() as held:
            loop: TrainingLoop | EvaluationLoop
            batches: Generator[Any, None, None]
            if trains and prepared.optimizers:
                elastic = self._opened()
                loader.set_epoch(elastic.epoch)
                loop = self._training = TrainingLoop(
                    self, elastic, prepared, self._duties.forget_saves
                )
                held.callback(self._save_after_break, elastic, loop)
                batches = loop.micro_batches(plain, first_batch)
            elif shared := self._elastic or held.enter_context(self._evaluating(prepared)):
                loop = EvaluationLoop(shared)
                batches = loop.batches(plain)
            else:
                yield from loader
                return
            self._loops.append(loop)
            held.callback(self._loops.remove, loop)
            scripts_loop = ScriptsLoop()
            for batch in held.enter_context(contextlib.closing(batches)):
                try:
                    yield send_to_device(batch, self.device, self.non_blocking) if places else batch
                except GeneratorExit:
                    self._has_broken_out = scripts_loop.has_broken_out()
                    raise

    def _evaluating(self, prepared: internals.Prepared) -> Any:
        models = torch.nn.ModuleList(prepared.models)
        return hosted.evaluating_apart_from_training(self._options, models)

    def _opened(self) -> Hosted:
        models, optimizers, others = internals.prepared_by(self)
        if not models or not optimizers:
            raise RuntimeError("prepare the model and its optimizer before the training loop")
        if self._trained != models + optimizers:  # As for the next fold of a cross-validation.
            self._close(None)
        if self._elastic is None:
            if self._trained and self._options.checkpoints is not None:
                raise RuntimeError(
                    "a second training would resume from the checkpoints of the first. List all "
                    "phases in one call of epochs(), and prepare all models before it"
                )
            self._trained = models + optimizers
            model = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
            stateful, on_rank = [*optimizers, *others, self._duties.counts], self._duties.take_rank
            self._elastic = Hosted(model, stateful, self._group, self._options, on_rank)
            self._duties.may_overwrite = not self._elastic.is_afresh
        return self._elastic

    def _from_all(self, name: str, value: Any) -> list[Any]:
        return [value] if self._elastic is None else self._elastic.gather(name, value)

    def _shared(self, name: str, value: Any) -> list[Any]:
        if self._loop is not None:
            return self._loop.share(value)
        if not gathering.are_alike(values := self._from_all(name, value)):
            raise ValueError(
                f"{name} has got another value from each worker, outside a loop over a loader. A "
                "worker's own sums cover no fixed part of the data, so gather inside the loop"
            )
        return values[:1]

    def _refuse_what_cannot_be_right(self) -> None:
        kind = self.distributed_type.name
        reasons = {
            f"{kind} averages the gradients by itself": kind
            in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"),
            "Accelerate's own DDP is on, since a launcher has set a WORLD_SIZE above 1. Start the "
            "workers with `ringfold run`": self.num_processes > 1,
            "sync_with_dataloader=False would make a step of two epochs' batches": (
                not self.gradient_state.sync_with_dataloader
            ),
            "use_stateful_dataloader saves a place that Ringfold's loop does not go by. Pass "
            "checkpoints=": self.use_stateful_dataloader,
        }
        for reason, applies in reasons.items():
            if applies:
                raise ValueError(f"this Accelerator cannot be elastic: {reason}")

    # A script has no `with` block, so its loops and its exit close the `Elastic`.

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._close(error)
            raise

    def _save_after_break(self, elastic: Hosted, loop: TrainingLoop) -> None:
        """No thread could write it once the interpreter is exiting."""
        if sys.exc_info()[0] is not GeneratorExit or loop.is_half_updated:
            return
        if self._has_broken_out:
            elastic.merge_after_break()
        if not (self._is_in_epochs or elastic.is_unmerged):
            elastic.save_after_break()

    def _close(self, error: BaseException | None) -> None:
        elastic, self._elastic = self._elastic, None
        if isinstance(error, GeneratorExit):  # It looks the same after `break` as after an error.
            is_whole = self._training is None or not self._training.is_half_updated
            is_whole &= elastic is None or not elastic.is_unmerged
            error = None if is_whole else RuntimeError("the script left its loop in mid-step")
        if elastic is not None:
            elastic.__exit__(None if error is None else type(error), error, None)

    def _close_at_exit(self) -> None:
        with self._held:
            self._close(getattr(sys, "last_value", None) or GeneratorExit())


class _Loader:
    """What `prepare` makes of a loader. All but its iteration is that of Accelerate's own."""

    def __init__(
        self, prepared: Any, iterate: Callable[[Any, int], Iterator[Any]], first_batch: int = 0
    ) -> None:
        self.prepared, self.iterate, self._first_batch = prepared, iterate, first_batch

    def __iter__(self) -> Iterator[Any]:
        return self.iterate(self.prepared, self._first_batch)

    def __len__(self) -> int:
        return len(self.prepared) - self._first_batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("prepared"), name)
