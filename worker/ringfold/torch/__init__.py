"""Importing this registers the backend "ringfold" for `torch.distributed.init_process_group`.

Elastic jobs go without DDP, whose buckets a joiner could not match. They attach a `Group`, and
use `sync` and `average_gradients`.
"""

from ringfold.torch import backend as _backend
from ringfold.torch.gradients import average_gradients
from ringfold.torch.state import sync

_backend.register()

__all__ = ["average_gradients", "sync"]
