"""Averages gradients in buckets while the backward pass runs.

Local gradients stay intact until the pass ends. A last call then tells every worker who is left,
and any bucket that ran among others is sent again. So a pass has one set of contributors, and
nothing is computed twice.

Autograd's threads run the hooks, one for each device, while the loop's thread waits in `backward`.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringfold.elastic.exchange import Pending
from ringfold.elastic.shares import Members, Share, Weights, correction
from ringfold.elastic.steps import Steps
from ringfold.torch.training import buckets
from ringfold.torch.training.buckets import Bucket, Slot
from ringfold.torch.training.hooks import ParameterHooks, after_backward
from ringfold.torch.training.module_buffers import ModuleBuffers


class Reducer:
    def __init__(self, steps: Steps, slots: Sequence[Slot], buffers: ModuleBuffers) -> None:
        self.is_syncing = True
        self._steps, self._exchange = steps, steps.exchange
        self._buffers = buffers
        self._slots = slots[::-1]  # Roughly as their gradients come.
        self._hooks = {slot: self._hook(slot) for slot in slots}
        self._trained: list[Slot] = []
        self._buckets: list[Bucket] = []
        self._lock = threading.Lock()
        self._share: Share | None = None
        self._weights: Weights | None = None
        """Those that were given for the next pass."""
        self._passes: list[tuple[Share, Weights]] = []
        """Those that have yet to be averaged."""
        self._size = 0
        """How many members they were scaled for."""
        self._factor: float | None = None
        """What scales this worker's gradients. It is None outside a pass."""
        self._sent: list[Pending] = []
        self._averaged: set[Share] = set()

    @property
    def is_accumulating(self) -> bool:
        return bool(self._passes)

    def begin_step(self) -> None:
        self._passes, self._averaged = [], set()
        for slot, hooks in self._hooks.items():
            if hooks.are_lost:
                hooks.remove()
                self._hooks[slot] = self._hook(slot)

    def begin_batch(self, share: Share) -> None:
        self._share, self._weights, self._factor = share, None, None
        if share.is_empty:
            self._buffers.hold()

    def end_batch(self) -> None:
        self._share = None
        self._buffers.release()

    def weigh(self, weights: Weights) -> None:
        self._weights = weights

    def scale(self, gradient: Tensor) -> Tensor:
        """A gradient on its way into `.grad`. Outside the loop it stays this worker's own."""
        if self._share is None:
            return gradient
        with self._lock:
            factor = self._begin_pass(self._share) if self._factor is None else self._factor
        if factor == 1:
            return gradient
        # What has no weight must not count even if it is NaN, and must mark no row as used.
        return gradient * factor if factor else torch.zeros_like(gradient)

    def average(self) -> None:
        """Sends what is left, and replaces the gradients by their means."""
        starts: list[Callable[[], Pending]] = [
            functools.partial(self._send, number) for number in range(len(self._buckets))
        ]
        self._buffers.restore()
        if self._buffers:
            starts.append(self._buffers.start_broadcast)
        with self._steps.rescuing():
            sent, self._sent = self._sent, []
            values, census, members = self._settle(starts, sent)
        if self._buffers:
            self._buffers.take(values.pop())
        scale = correction([weights for _, weights in self._passes], self._size, members)
        with torch.no_grad():
            for bucket, means, its_census in zip(self._buckets, values, census, strict=True):
                bucket.take(means, its_census, scale)
        for share in {share for share, _ in self._passes} - self._averaged:
            share.contributors = members
            self._averaged.add(share)
        self._passes = []

    def close(self) -> None:
        self._share = None
        for hooks in self._hooks.values():
            hooks.remove()

    def _hook(self, slot: Slot) -> ParameterHooks:
        def scale(gradient: Tensor) -> Tensor:
            slot.is_autograds = slot.is_autograds or slot.parameter.grad is None
            return self.scale(gradient)

        return ParameterHooks(slot.parameter, scale, functools.partial(self._note_arrival, slot))

    def _begin_pass(self, share: Share) -> float:
        members = self._exchange.members
        weights = self._weights or share.weights.among(members)
        if not self._passes:
            self._size = len(members)
        self._passes.append((share, weights))
        self._weights, self._factor, self._sent = None, weights.factor(self._size), []

        trained = [slot for slot in self._slots if slot.parameter.requires_grad]
        if trained != self._trained:
            self._trained, self._buckets = trained, buckets.into_buckets(trained)
        for slot in trained:
            slot.arrivals = 0
        for bucket in self._buckets:
            bucket.open()
        after_backward(self._end_pass)
        return self._factor

    def _note_arrival(self, slot: Slot) -> None:
        if self._factor is None:
            return
        with self._lock:
            slot.arrivals += 1
            slot.is_new = slot.is_stale = True
            while self.is_syncing and (number := len(self._sent)) < len(self._buckets):
                if not self._buckets[number].is_complete():
                    break
                self._sent.append(self._send(number))

    def _end_pass(self) -> None:
        self._factor = None
        for slot in self._trained:
            slot.most_arrivals = max(slot.most_arrivals or 0, slot.arrivals)
        if self.is_syncing:
            self.average()

    def _send(self, number: int) -> Pending:
        return self._exchange.start_mean(self._buckets[number].gradients(), f"gradients {number}")

    def _settle(
        self, starts: Sequence[Callable[[], Pending]], sent: list[Pending]
    ) -> tuple[list[Any], list[Any], Members]:
        """Repeats calls until all have run among the same members, on their final inputs."""
        values: list[Any] = [None] * len(starts)
        parties: list[Members] = [()] * len(starts)
        calls = dict(enumerate([*sent, *(start() for start in starts[len(sent) :])]))
        while True:
            own = [bucket.census() for bucket in self._buckets]
            last = self._exchange.start_union(own, "gradients in use")
            while calls:
                number = min(calls)
                values[number], parties[number] = calls.pop(number)()
            census, members = last()
            stale = {number for number, each in enumerate(census) if buckets.is_stale(each)}
            for number, start in enumerate(starts):
                if parties[number] != members or number in stale:
                    values[number] = None  # Its memory serves the new call.
                    calls[number] = start()
            if not calls:
                return values, census, members
