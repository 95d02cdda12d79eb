"""`average_gradients`, for an elastic loop that is written by hand."""

from typing import Any

import torch

from ringfold.api.communicator import Exchanged, GroupCommunicator
from ringfold.api.group import Group
from ringfold.torch.training.buckets import Bucket, Slot, census_of, take_means
from ringfold.torch.training.sparsity import sparse_tables


def average_gradients(group: Group, model: torch.nn.Module, *, compress: str | None = None) -> None:
    """Replaces each parameter's gradient by its mean over the group, in place and in one call.

    A gradient that this worker lacks counts as zeros, and stays None only if all lack it. One that
    is sparse wherever it exists stays sparse. After an error the gradients are as they were.
    """
    tables = sparse_tables(model.modules())
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    slots = [Slot(name, p, id(p) in tables, keeps_memory=True) for name, p in trained]
    exchanged: Exchanged[Any] = GroupCommunicator(group, compress, is_strict=True).exchange(
        "gradients", mean=Bucket(slots).gradients(), union=census_of(slots)
    )
    take_means(slots, exchanged.mean(1.0), exchanged.union, 1.0)
