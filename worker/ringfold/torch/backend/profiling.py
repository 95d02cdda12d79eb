"""Shows calls in `torch.profiler`, under names like Gloo's."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ringfold.torch.backend.work import Work


@contextlib.contextmanager
def profiled(word: str, tensors: list[torch.Tensor]) -> Iterator[Callable[[Work], Work]]:
    """Pass an unfinished call through what this yields, and its event lasts until it ends."""
    if not torch.autograd._profiler_enabled():
        yield lambda work: work
        return
    shapes = str([list(tensor.shape) for tensor in tensors])
    with torch.profiler.record_function(f"ringfold:{word}", shapes) as event:

        def follow(work: Work) -> Work:
            event._call_end_callbacks_on_future(work.get_future())
            return work

        yield follow
