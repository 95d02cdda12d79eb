"""A model with its optimizers and the like, as the loop sees them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ringfold.elastic.trainee import Trainee
from ringfold.state.buffers import Values
from ringfold.state.comparison import digest_of
from ringfold.state.packing import Heading
from ringfold.state.registry import Item, Placement
from ringfold.torch.training import holders, sharding
from ringfold.torch.training.averager import Averager
from ringfold.torch.training.buckets import Slot
from ringfold.torch.training.module_buffers import ModuleBuffers
from ringfold.torch.training.optimizers import Optimizers
from ringfold.torch.training.parameter_watch import Look, ParameterWatch
from ringfold.torch.training.parameters import TorchParameters
from ringfold.torch.training.sparsity import sparse_tables
from ringfold.torch.training.tensors import local
from ringfold.torch.training.trained import Trained
from ringfold.values.leaves import kind_of


class _Mark(NamedTuple):
    parameters: Look
    plain_digest: int
    buffers: Values
    settings: list[dict[str, Any]]


class TorchTrainee(Trainee):
    gradients: Averager

    def __init__(self, model: nn.Module, others: Sequence[Any]) -> None:
        given = [model, *others]
        named = [
            (f"{index}.{path}", module)
            for index, each in enumerate(given)
            if isinstance(each, nn.Module)
            for path, module in each.named_modules()
        ]
        self.modules = modules = [module for _, module in named]
        _check_batch_norms(named)
        sharding.check_wrappers(modules)
        sharding.reshard(modules)
        slots = _slots(given, sparse_tables(modules))
        for scaler in (each for each in others if isinstance(each, torch.amp.GradScaler)):
            # It makes its scale on first use, which a hot spare may never come to.
            scaler.scale(torch.zeros((), device=slots[0].parameter.device if slots else None))
        self.optimizers = Optimizers(given, slots)
        self.division = sharding.division_of(modules)
        self.gradients = Averager(slots)
        self.buffers = buffers = ModuleBuffers(named)
        self.default_seed = torch.initial_seed()
        dense = [local(s.parameter) for s in slots if s.parameter.layout == torch.strided]
        self.specs = [kind_of(each).spec(each) for each in dense]
        self._model, self._given, self._slots = model, given, slots
        self._trained = Trained(slots, self.optimizers.given)
        self._parameters = ParameterWatch(given)
        self._mark: _Mark | None = None

        # A parameter that only an optimizer knows is in no state dict.
        apart = [each for each in given if not isinstance(each, torch.optim.Optimizer)]
        known = {id(tensor) for each in apart for _, tensor in holders.tensors_in(each)}
        loose = {slot.name: slot.parameter for slot in slots if id(slot.parameter) not in known}
        self.registry = holders.registry_of([*given, loose], is_for_checkpoints=True)
        model_item, *rest = self.registry.items
        # A backward pass outside a step may leave gradients that the script will never use.
        trained = Item(
            "trained", Placement.SAME, self._trained.save, self._trained.load, is_strict=False
        )
        self.registry.items = [self._resharding(model_item), trained, *rest, buffers.unsaved]
        self.registry.check_can_be_sent()

    def train_apart(self, *, extrapolates: bool) -> TorchParameters:
        """What follows the parameters, such as a moving average, takes rank 0's at a check."""
        merged = {id(slot.parameter) for slot in self._slots}
        frozen = {id(slot.parameter) for slot in self._slots if not slot.parameter.requires_grad}
        placements = {"trained": Placement.SITE}
        for index, each in enumerate(self._given):
            name = f"stateful[{index}]" if index else self.registry.items[0].name
            held = {id(tensor) for _, tensor in holders.tensors_in(each)}
            if isinstance(each, torch.optim.Optimizer | torch.amp.GradScaler):
                placements[name] = Placement.SITE
            elif held & frozen or not held & merged:
                placements[name] = Placement.RANK_0
        self.registry.items = [
            item
            if item.placement is Placement.OWN
            else replace(item, placement=placements.get(item.name, item.placement))
            for item in self.registry.items
        ]
        return TorchParameters(self._slots, self.modules)

    def mean_among_parts(self, x: Any) -> Any:
        return sharding.mean_over_mesh(self.modules, x)

    def reserve_for_state(self) -> None:
        """An optimizer that has yet to step has no moments, so their number is a guess."""
        super().reserve_for_state()
        for group in self._groups():
            moments = 2 if "betas" in group else int(bool(group.get("momentum")))
            trained = (
                local(p) for p in group["params"] if p.requires_grad and p.layout == torch.strided
            )
            specs = [kind_of(each).spec(each) for each in trained] * moments
            self.registry.codec.reserve(Heading(True, s.dtype.name, s.shape) for s in specs)

    def on_its_way(self) -> contextlib.AbstractContextManager[None]:
        return self.optimizers.ignoring_known_groups()

    def read_only_parts(self) -> Mapping[str, Any]:
        return holders.read_only_parts(self._given)

    def check_loop(self) -> None:
        sharding.reshard(self.modules)
        self._trained.check(self._model.named_parameters())

    def check_step(self) -> None:
        groups = self._groups()
        self._trained.check(("an optimizer's parameter", p) for g in groups for p in g["params"])

    def settings_digest(self) -> int:
        return self.optimizers.settings_digest()

    def hold_schedules(self) -> Callable[[], None]:
        return self.optimizers.hold_schedules()

    def stopping_schedules(self) -> contextlib.AbstractContextManager[None]:
        return self.optimizers.stopping_schedules()

    def mark(self) -> None:
        settings = [_settings_of(group) for group in self._groups()]
        self._mark = _Mark(
            self._parameters.look(), self._plain_digest(), self.buffers.copies(), settings
        )

    @contextlib.contextmanager
    def at_mark(self, *, may_be_updated: bool) -> Iterator[bool]:
        """Before its update a step may change buffers and learning rates, which are put back."""
        mark, groups = self._mark, self._groups()
        if (
            mark is None
            or may_be_updated
            or self.gradients.is_accumulating
            or len(groups) != len(mark.settings)
            or self._parameters.have_changed_since(mark.parameters)
            or self._plain_digest() != mark.plain_digest
        ):
            yield False
            return

        def put(buffers: Values, settings: Sequence[dict[str, Any]]) -> None:
            self.buffers.write(buffers)
            for group, each in zip(groups, settings, strict=True):
                group.update(each)

        present = self.buffers.copies(), list(map(dict, groups))
        put(mark.buffers, mark.settings)
        try:
            yield True
        finally:
            put(*present)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers.given for group in each.param_groups]

    def _plain_digest(self) -> int:
        return digest_of(self.registry.codec.pack(self.read_only_parts()))

    def _resharding(self, item: Item) -> Item:
        def load(state: Any) -> None:
            sharding.reshard(self.modules)
            item.load(state)

        return replace(item, load=load)


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in group.items()}


def _check_batch_norms(modules: Sequence[tuple[str, nn.Module]]) -> None:
    for path, module in modules:
        if isinstance(module, nn.SyncBatchNorm):
            raise TypeError(
                f"{path.partition('.')[2] or 'the model'} is a SyncBatchNorm, but no worker sees "
                "a whole batch at once. Use GroupNorm, or BatchNorm with a micro_batch that is "
                "large enough"
            )


def _slots(given: Sequence[Any], tables: set[int]) -> list[Slot]:
    """The model's parameters, and any that an optimizer has. A teacher or an EMA has neither."""
    found: dict[int, Slot] = {}
    for index, each in enumerate(given):
        if index and isinstance(each, nn.Module):
            continue
        for path, tensor in holders.tensors_in(each, f"stateful[{index}]" if index else "model"):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{path} is lazy: run one forward pass before you make an Elastic")
            is_trained = isinstance(tensor, nn.Parameter) or tensor.requires_grad
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            if is_trained and tensor.is_leaf and is_inexact:
                found.setdefault(id(tensor), Slot(path, tensor, id(tensor) in tables))
    return list(found.values())
