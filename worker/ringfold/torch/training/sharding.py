"""A model that is sharded over several workers, which then make up one replica."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from ringfold.elastic.assignment import Division
from ringfold.elastic.attaching import new_replica_number, replica_named
from ringfold.process.settings import Replica
from ringfold.torch.training.hooks import ParameterHooks, Scale
from ringfold.torch.training.tensors import is_dtensor
from ringfold.values.portable import Description, host_array, rebuilt
from ringfold.values.tree import flatten, unflatten

# One sample would not do for BatchNorm.
_LEAST_FOR_BATCH_NORM = 2


def check_wrappers(modules: Sequence[nn.Module]) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError("Elastic takes DistributedDataParallel's place: pass the model itself")
        if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
            raise TypeError("Elastic takes fully_shard, but not FullyShardedDataParallel")


def replica_of(model: nn.Module) -> Replica | None:
    """The workers of the largest mesh that its parameters lie on."""
    sharded: list[Any] = list(filter(is_dtensor, model.parameters()))
    meshes = [parameter.device_mesh for parameter in sharded]
    mesh = max(meshes, key=lambda each: each.size(), default=None)
    if mesh is None or mesh.size() == 1:
        return None
    number = torch.tensor(new_replica_number(), device=mesh.device_type)
    for axis in range(mesh.ndim):
        dist.all_reduce(number, dist.ReduceOp.MAX, mesh.get_group(axis))
    return replica_named(int(number), *_place_in(mesh))


def division_of(modules: Sequence[nn.Module]) -> Division:
    """FSDP's workers divide their replica's share. Tensor-parallel ones all take the same."""
    has_batch_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in modules)
    least = _LEAST_FOR_BATCH_NORM if has_batch_norm else 1
    mesh = _fsdp_mesh(modules)
    return Division(least=least) if mesh is None else Division(*_place_in(mesh), least)


def mean_over_mesh(modules: Sequence[nn.Module], x: Any) -> Any:
    """Of a small pytree, over FSDP's workers, in one call for each axis of their mesh."""
    (leaves, structure), mesh = flatten(x), _fsdp_mesh(modules)
    arrays = list(map(host_array, leaves))
    flat = np.concatenate([each.reshape(-1).astype(np.float64) for each in arrays])
    total = torch.from_numpy(flat / mesh.size()).to(mesh.device_type)
    for axis in range(mesh.ndim):
        dist.all_reduce(total, group=mesh.get_group(axis))
    means = np.split(total.cpu().numpy(), np.cumsum([each.size for each in arrays])[:-1])
    for index, (leaf, mean) in enumerate(zip(leaves, means, strict=True)):
        spec = (description := Description.of(leaf)).spec
        leaves[index] = rebuilt(mean.astype(spec.dtype).reshape(spec.shape), description, leaf)
    return unflatten(structure, leaves)


def _fsdp_mesh(modules: Sequence[nn.Module]) -> Any:
    groups = (
        group for unit in _units(modules) for group in unit._get_fsdp_state()._fsdp_param_groups
    )
    meshes = [group.mesh_info.mesh for group in groups]
    return max(meshes, key=lambda each: each.size(), default=None)


class UnshardedHooks:
    """FSDP's workers have shares of their own, so each scales before FSDP adds them up.

    Autograd sees only the unsharded parameters, and those appear in the first forward pass.
    """

    def __init__(self, modules: Sequence[nn.Module], scale: Scale) -> None:
        self._scale = scale
        self._known = {id(p) for module in modules for p in module.parameters(recurse=False)}
        self._hooks: list[ParameterHooks] = []
        self._handles = {
            unit: unit.register_forward_pre_hook(self._hook) for unit in _units(modules)
        }

    def close(self) -> None:
        for each in (*self._handles.values(), *self._hooks):
            each.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hook(self, unit: nn.Module, _: object) -> None:
        for parameter in unit.parameters():
            if id(parameter) not in self._known and parameter.is_floating_point():
                self._known.add(id(parameter))
                with torch.inference_mode(False):
                    self._hooks.append(ParameterHooks(parameter, self._scale))
        self._handles[unit].remove()


def reshard(modules: Sequence[nn.Module]) -> None:
    """After a forward pass, FSDP may leave the unsharded parameters in their modules."""
    for unit in _units(modules):
        unit.reshard()


def _units(modules: Sequence[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]


def _place_in(mesh: Any) -> tuple[int, int]:
    return mesh.mesh.flatten().tolist().index(dist.get_rank()), mesh.size()
