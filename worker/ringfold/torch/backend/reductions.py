"""torch's `ReduceOp`s, as Gloo and NCCL define them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold.values.dtypes import Array

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


@dataclass(frozen=True)
class Reduction:
    op: str
    factor: float | Tensor | None = None
    """What each worker first multiplies its own input by."""
    divisor: int | None = None
    """For a mean of integers, which is their sum divided and rounded towards zero."""

    @classmethod
    def of(cls, opts: Any, tensors: list[Tensor], size: int) -> "Reduction":
        op = getattr(opts, "reduceOp", None)
        name = "SUM" if op is None else op.op.name
        if name not in _OPS:
            raise ValueError(f"the ringfold backend has no ReduceOp.{name}")
        are_bools = all(tensor.dtype == torch.bool for tensor in tensors)
        are_floats = all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        if name == "PREMUL_SUM":
            if op is None or not are_floats:
                raise TypeError("ReduceOp.PREMUL_SUM is for floats")
            return cls("sum", factor=op.factor)
        if name == "AVG" and not are_floats and not are_bools:
            return cls("sum", divisor=size)
        return cls("or" if name == "SUM" and are_bools else _OPS[name])

    @property
    def name(self) -> str | None:
        """The workers compare it, since the op alone does not tell this call from a sum."""
        return None if self.divisor is None else "integer mean"

    def operand(self, tensor: Tensor) -> Tensor:
        if self.factor is not None:
            factor = self.factor
            return tensor.detach() * (factor.item() if isinstance(factor, Tensor) else factor)
        is_narrow = self.divisor is not None and not tensor.is_floating_point()
        return tensor.long() if is_narrow else tensor  # Narrower integers would overflow.

    def finished(self, total: Array) -> Array:
        if self.divisor is None:
            return total
        if total.dtype.kind != "i":
            return total / self.divisor
        mean: Array = (total - np.fmod(total, self.divisor)) // self.divisor
        return mean
