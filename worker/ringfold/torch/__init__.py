"""Importing this registers the backend "ringfold" for `torch.distributed.init_process_group`.

Elastic jobs go without DDP, whose buckets a joiner could not match. They attach a `Group`, and
use `sync` and `average_gradients`.
"""

import torch.distributed as _dist

from ringfold.torch import backend as _backend
from ringfold.torch.elastic import average_gradients, sync

_dist.Backend.register_backend(
    _backend.NAME, _backend.create, extended_api=True, devices=["cpu", "cuda"]
)

__all__ = ["average_gradients", "sync"]
