"""Adds up a worker's gradients in `.grad`, and sends them in buckets during the last backward pass.

The results go to separate memory, so the local sums stay intact until they are taken. The last
bucket waits for the round's closing call, which says whether the round counts.

Autograd's threads run the hooks, one for each device, while the loop's thread waits in `backward`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringfold.api.communicator import Team
from ringfold.elastic.trainee import Gradients, Passes
from ringfold.torch.training import buckets
from ringfold.torch.training.buckets import Bucket, Census, Slot
from ringfold.torch.training.hooks import ParameterHooks, after_backward
from ringfold.torch.training.tensors import local
from ringfold.values.dtypes import Array

_Mark = tuple[Tensor | None, int]
"""A gradient, and its version."""

# glibc gives any larger block a mapping of its own.
_LARGEST_IN_HEAP_BYTES = 32 << 20


class Averager(Gradients):
    are_in_model = True

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots[::-1]  # Roughly as their gradients come.
        self._trained: list[Slot] = []
        self._buckets: list[Bucket] = []
        self._lock = threading.Lock()
        self._passes: Passes | None = None
        self._factor: float | None = None
        """What scales this worker's gradients. It is None outside a backward pass."""
        self._sent: list[Callable[[], dict[str, Tensor]]] = []
        self._marks: list[_Mark] = []
        """The slots' gradients as the last backward pass left them, while there are sums."""
        self._is_guarded = False
        """Whether it is an error for the script to change them."""
        self._pin: Tensor | None = None

    @property
    def may_overflow(self) -> bool:
        trained = (slot.parameter for slot in self._slots if slot.parameter.requires_grad)
        return any(parameter.dtype == torch.float16 for parameter in trained)

    def connect(self, team: Team) -> None:
        self._team = team

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for slot in self._slots:
                arrived = functools.partial(self._note_arrival, slot)
                held.callback(ParameterHooks(slot.parameter, self.scale, arrived).remove)
            yield

    def scale(self, gradient: Tensor) -> Tensor:
        """A gradient on its way into `.grad`. Outside the loop it stays this worker's own."""
        if self._passes is None:
            return gradient
        with self._lock:
            factor = self._begin_pass(self._passes) if self._factor is None else self._factor
        if factor == 1:
            return gradient
        # What has no weight must not count even if it is NaN, and must mark no row as used.
        return gradient * factor if factor else torch.zeros_like(gradient)

    def begin_sums(self) -> None:
        self._is_guarded, self._marks = True, self._current_marks()

    @contextlib.contextmanager
    def computing(self, passes: Passes) -> Iterator[None]:
        self._passes, self._factor = passes, None
        self._count_arrivals_afresh()
        try:
            yield
        finally:
            self._passes = None

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        passes, self._passes = self._passes, None
        held = [(slot.parameter, slot.parameter.grad) for slot in self._slots]
        for parameter, _ in held:
            parameter.grad = None
        try:
            yield
        finally:
            self._passes = passes
            for parameter, gradient in held:
                parameter.grad = gradient

    def send_buckets(self) -> None:
        self._prepare_sums()
        while self._has_early_bucket():
            self._send_next()

    def last_bucket(self) -> tuple[Any, Census]:
        gradients = self._buckets[-1].gradients() if self._buckets and not self._is_alone else {}
        return gradients, buckets.census_of(self._trained)

    def are_final(self, flags: Census) -> bool:
        return self._is_alone or not buckets.is_stale(flags)

    def recall(self) -> None:
        self._sent = []

    def take(self, last_bucket: Any, flags: Census, scale: float) -> None:
        means = dict(last_bucket)
        for bucket_means in (
            [each.gradients for each in self._buckets] if self._is_alone else self._sent
        ):
            means |= bucket_means()
        self._pin = None if self._is_alone else _topmost_in_heap(self._marks)
        buckets.take_means(self._trained, means, flags, scale)
        self._count_arrivals_afresh()
        self.abandon()

    @torch.no_grad()
    def rescale(self, factors_for: Callable[[Sequence[int]], Array]) -> None:
        for parameter in (slot.parameter for slot in self._slots):
            if parameter.grad is None:
                continue
            own = local(parameter.grad)
            factors = torch.from_numpy(factors_for(own.shape)).to(own.device, own.dtype)
            if own.layout == torch.strided:
                own.mul_(factors)
            else:
                parameter.grad = own * factors
        self._marks = self._marks and self._current_marks()

    def abandon(self) -> None:
        self._sent, self._marks = [], []
        self.is_accumulating = self._is_guarded = False
        for slot in self._trained:
            slot.put_back()

    @property
    def _is_alone(self) -> bool:
        """Its own sums are then the mean, and need no copy."""
        return len(self._team.members) == 1

    def _prepare_sums(self) -> None:
        """Before gradients are added to them, or sent."""
        self._check_marks()
        if self.is_accumulating:
            return
        trained = [slot for slot in self._slots if slot.parameter.requires_grad]
        if trained != self._trained:
            self._trained, self._buckets = trained, buckets.into_buckets(trained)
        for slot in trained:
            slot.set_aside()
        self.is_accumulating, self._marks = True, self._current_marks()

    def _begin_pass(self, passes: Passes) -> float:
        self._prepare_sums()
        for wait in self._sent:  # The pump must not read what this pass is about to change.
            wait()
        self._marks = []
        self._factor = passes.begin_pass()
        after_backward(functools.partial(self._end_pass, passes))
        return self._factor

    def _note_arrival(self, slot: Slot) -> None:
        if self._factor is None or self._passes is None:
            return
        with self._lock:
            slot.arrivals += 1
            slot.is_new = slot.is_stale = True
            while self._passes.is_last() and self._has_early_bucket():
                if not self._buckets[len(self._sent)].is_complete():
                    break
                self._send_next()

    def _end_pass(self, passes: Passes) -> None:
        self._factor, self._marks = None, self._current_marks()
        for slot in self._trained:
            slot.most_arrivals = max(slot.most_arrivals or 0, slot.arrivals)
        passes.end_pass()

    def _count_arrivals_afresh(self) -> None:
        for slot in self._slots:
            slot.arrivals = 0
        for bucket in self._buckets:
            bucket.open()

    def _has_early_bucket(self) -> bool:
        return len(self._sent) < len(self._buckets) - 1 and not self._is_alone

    def _send_next(self) -> None:
        number = len(self._sent)
        gradients = self._buckets[number].gradients()
        self._sent.append(self._team.start_mean(f"bucket {number}", gradients))

    def _current_marks(self) -> list[_Mark]:
        gradients = (slot.parameter.grad for slot in self._slots)
        return [(each, 0 if each is None else each._version) for each in gradients]

    def _check_marks(self) -> None:
        pairs = zip(self._slots, self._marks, self._current_marks(), strict=False)
        for slot, (gradient, version), (now, now_version) in pairs:
            if gradient is now and version == now_version:
                continue
            if self._is_guarded:
                raise RuntimeError(
                    f"the gradient of {slot.name} was changed inside the loop over the step's "
                    "micro-batches, where only backward may change it. Call zero_grad and clip "
                    "outside that loop, and pass gradients from torch.autograd.grad to step.add"
                )
            if now is None or not local(now).any():
                slot.carried, slot.is_new = None, False  # The script has cleared it.


def _topmost_in_heap(marks: Sequence[_Mark]) -> Tensor | None:
    """While it lives, the heap cannot shrink when the other local sums are freed.

    The next backward pass would otherwise spend a third of its time on faulting those pages in.
    """
    dense = (g for g, _ in marks if type(g) is Tensor and g.is_cpu and g.layout == torch.strided)
    in_heap = (each for each in dense if each.nbytes < _LARGEST_IN_HEAP_BYTES)
    return max(in_heap, key=Tensor.data_ptr, default=None)
