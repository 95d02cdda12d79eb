"""PyTorch. Importing this registers the backend "ringfold" for `init_process_group`.

The backend's jobs have a fixed size. For one that survives a lost worker, use `Elastic`.
"""

from ringfold.torch.backend.registration import register as _register
from ringfold.torch.training.elastic import Elastic
from ringfold.torch.training.gradients import average_gradients
from ringfold.torch.training.sync import sync

_register()

__all__ = ["Elastic", "average_gradients", "sync"]
