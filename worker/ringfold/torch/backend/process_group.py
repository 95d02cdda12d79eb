"""The backend as a whole process group, for releases of torch that allow Python nothing else."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringfold.api.group import Group
from ringfold.torch.backend.collectives import Collectives
from ringfold.torch.backend.compat import hide_from_compiler
from ringfold.torch.backend.work import Work


@hide_from_compiler
class ProcessGroup(Collectives, dist.ProcessGroup):
    """It stands in for its own device backend, which is all that torch's Python asks of one."""

    supports_splitting = supports_coalescing = False

    def __init__(self, group: Group, name: str, devices: list[str]) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg]
        Collectives.__init__(self, group)
        self._name = name
        for device in devices:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, None)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    # These methods hide those of torch's class, and so must offer its other names and short forms.

    _allgather_base: Any = Collectives.all_gather_single
    _reduce_scatter_base: Any = Collectives.reduce_scatter_single
    allgather_into_tensor_coalesced: Any = Collectives.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = Collectives.reduce_scatter_single_coalesced
    alltoall_base: Any = Collectives.all_to_all_single

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        return super().allreduce(_listed(tensors), _options(opts, timeout, op=op))

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, root: Any = 0
    ) -> Work:
        return super().reduce(_listed(tensors), _options(opts, timeout, root, op))

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: Any = 0) -> Work:
        return super().broadcast(_listed(tensors), _options(opts, timeout, root))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        outputs = [outputs] if isinstance(inputs, Tensor) else outputs
        return super().allgather(outputs, _listed(inputs), _options(opts, timeout))

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = 0
    ) -> Work:
        outputs = [outputs] if isinstance(inputs, Tensor) else outputs
        return super().gather(outputs, _listed(inputs), _options(opts, timeout, root))

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = 0
    ) -> Work:
        inputs = [inputs] if isinstance(outputs, Tensor) else inputs
        return super().scatter(_listed(outputs), inputs, _options(opts, timeout, root))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        inputs = [inputs] if isinstance(outputs, Tensor) else inputs
        return super().reduce_scatter(_listed(outputs), inputs, _options(opts, timeout, op=op))

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return super().barrier(_options(opts, timeout))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(timeout, wait_all_ranks)


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _options(opts: Any, timeout: Any, root: int = 0, op: Any = None) -> Any:
    """A short form has a root, an op or a timeout in the place of the options."""
    if hasattr(opts, "timeout"):
        return opts
    if isinstance(opts, int):
        root = opts
    elif isinstance(opts, timedelta):
        timeout = opts
    elif opts is not None:
        op = opts
    op = dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else op
    return SimpleNamespace(rootRank=root, reduceOp=op, timeout=timeout or timedelta())
