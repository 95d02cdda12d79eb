"""PyTorch. Importing this registers the backend "ringfold" for `init_process_group`.

The backend's jobs have a fixed size. For one that survives a lost worker, use `Elastic`.
"""

from ringfold.torch import backend as _backend
from ringfold.torch.elastic.loop import Elastic
from ringfold.torch.gradients import average_gradients
from ringfold.torch.state import sync

_backend.register()

__all__ = ["Elastic", "average_gradients", "sync"]
