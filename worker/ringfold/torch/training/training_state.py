"""A model with its optimizers and the like, as a job's state."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ringfold.elastic.handover import Incoming, unique
from ringfold.torch.training import holders, manifests, sharding
from ringfold.torch.training.buckets import Slot
from ringfold.torch.training.module_buffers import ModuleBuffers, Values
from ringfold.torch.training.sparsity import sparse_tables
from ringfold.torch.training.tensors import local
from ringfold.torch.training.trained import Trained
from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of


class TrainingState:
    def __init__(self, model: nn.Module, others: Sequence[Any]) -> None:
        given = [model, *others]
        self.modules = [
            (f"{index}.{path}", module)
            for index, each in enumerate(given)
            if isinstance(each, nn.Module)
            for path, module in each.named_modules()
        ]
        self.buffers = ModuleBuffers(self.modules)
        self.slots = _slots(given, sparse_tables(module for _, module in self.modules))
        # A parameter that only an optimizer knows is in no state dict.
        apart = [each for each in given if not isinstance(each, torch.optim.Optimizer)]
        known = {id(tensor) for each in apart for _, tensor in holders.tensors_in(each)}
        loose = {s.name: s.parameter for s in self.slots if id(s.parameter) not in known}
        self._holders: list[Any] = [*given, loose]
        self._optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
        self._trained = Trained([slot.parameter for slot in self.slots], self._optimizers)
        self._marked: Values = {}
        self.lines: Sequence[str] = holders.describe(self._holders)
        dense = [local(s.parameter) for s in self.slots if s.parameter.layout == torch.strided]
        self.specs = [kind_of(each).spec(each) for each in dense]
        names = self.export()[1]  # Refuses now what could not be sent later.
        weights = dict(model.named_parameters())
        self._weight_numbers = {number for number, name in enumerate(names) if name in weights}

    def is_ready(self) -> bool:
        return holders.are_ready()

    def export(self) -> tuple[bytes, dict[str, Array]]:
        """The model's arrays have the names of its state dict, so other tools can read them."""
        states = holders.states_of([*self._holders, self._trained])
        manifest, arrays, paths = manifests.pack(states, by_index=True)
        keys = {f"stateful[0][{key!r}]": key for key in states[0]}
        names = unique([keys.get(path, path) for path in paths])
        return manifest, dict(zip(names, arrays, strict=True))

    def allocate(self, manifest: bytes) -> Incoming:
        received = manifests.Unpacker(manifest, pooled=self._weight_numbers)

        def load() -> None:
            sharding.reshard([module for _, module in self.modules])
            *states, trained = holders.unpack(self._holders, received)
            self._trained.load_state_dict(trained)
            holders.load(self._holders, states)
            self.buffers.note_agreement()

        return Incoming(received.arrays, load)

    def mark(self) -> None:
        self._marked = self.buffers.copies()

    def rewind(self, *, may_be_updated: bool) -> bool:
        """Until the gradients are averaged, a step is taken to have changed only buffers."""
        if not may_be_updated:
            self.buffers.write(self._marked)
        return not may_be_updated

    def check_model(self) -> None:
        sharding.reshard([module for _, module in self.modules])
        self._trained.check(self._holders[0].named_parameters())

    def check_optimizers(self) -> None:
        for optimizer in self._optimizers:
            groups = optimizer.param_groups
            self._trained.check(
                ("an optimizer's parameter", p) for g in groups for p in g["params"]
            )

    def settings_digest(self) -> int:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return zlib.crc32(repr([float(group.get("lr") or 0) for group in groups]).encode())

    def has_drifted(self) -> bool:
        return self.buffers.has_drifted()

    def align(self) -> None:
        self.buffers.take(self.buffers.start_broadcast()()[0])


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
            if (
                is_trained
                and tensor.is_leaf
                and (tensor.is_floating_point() or tensor.is_complex())
            ):
                found.setdefault(id(tensor), Slot(path, tensor, id(tensor) in tables))
    return list(found.values())
