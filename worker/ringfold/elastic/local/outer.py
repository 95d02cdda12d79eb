"""The merged copy of the model, and the outer optimizer that moves it.

It is in host memory. Every worker applies the same elementwise operations to the same sums, so all
have the same bits, whatever their devices.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ringfold.elastic.local.fragments import Index, index_of
from ringfold.elastic.local.settings import Local
from ringfold.elastic.trainee import Parameters
from ringfold.state.packing import Named, Packed
from ringfold.values.dtypes import Array, Spec, bytes_of, family
from ringfold.values.pool import allocate

_ELEMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Cut:
    """One fragment on its way to a merge."""

    fragment: int
    steps: int
    """Since its last."""
    spans: dict[str, slice]
    """Where each array's part lies in what is sent."""
    own: dict[str, Array] | None
    """The parts as they were, unless the merge ends before the next step."""


class _Remainder(NamedTuple):
    """What this worker's compression has left out of a fragment's mean change.

    It rides on the worker's next change, and so counts by a share of the weight that is not known
    beforehand. `carry` keeps whatever that share has not delivered.
    """

    values: Array
    """In bfloat16, since a rounding error needs few digits of its own."""
    gain: float
    """It makes up for the last share, but is at most 2, so that no share can make `values` grow."""


class Outer:
    def __init__(self, local: Local, parameters: Parameters, fragments: int) -> None:
        self.is_apart = False
        """Whether the worker's own parameters may have left the merged copy."""
        self.digest = 0
        """Of the copy as it was when they did, and of all that has been merged since."""
        self._lr, self._decay, self._steps = float(local.lr), float(local.momentum), local.steps
        self._parameters, self._fragments = parameters, fragments
        self._merged: dict[str, Array] = {}
        self._momentum: dict[str, Array] = {}
        self._remainders: dict[int, _Remainder] = {}

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {array.shape for array in self._merged.values()}

    def follow(self) -> None:
        """Before a step changes the parameters. Any that has just been thawed is merged too."""
        if not self.is_apart:
            self.is_apart, self.digest = True, 0
            self._merged.clear()
            self._parameters.note_start()
        if names := [name for name in self._parameters.trained() if name not in self._merged]:
            for name, values in self._parameters.read(dict.fromkeys(names, (...,))):
                if not np.isfinite(values).all():
                    raise ValueError(
                        f"{name} is not finite, so it cannot be merged. Either training has "
                        "diverged, or it is no parameter, and parameters= must leave it out"
                    )
                self._merged[name] = copy = np.array(values, order="C")
                self.digest = xxhash.xxh3_64_intdigest(bytes_of(copy).data, self.digest) >> 1

    def start_afresh(self) -> None:
        """From the worker's own parameters, which must be the same as all the others'."""
        self._merged.clear()
        self.follow()

    def cut(
        self, steps: Mapping[int, int], weights: Sequence[float], *, keeps: bool
    ) -> tuple[list[Cut], Array, dict[str, bool]]:
        """`steps` is as in `Cut`.

        It also returns the fragments' weighted changes, end to end, and which arrays have any.
        """
        self._follow_dtypes()
        cuts, end = [], 0
        has_changed = dict.fromkeys(sorted(self._merged) if steps else (), False)
        for fragment, count in steps.items():
            spans = {}
            for name, index in self._indices(fragment, self._merged).items():
                spans[name] = slice(end, end := end + self._merged[name][index].size)
            cuts.append(Cut(fragment, count, spans, {} if keeps else None))
        dtypes = (_wide(array.dtype) for array in self._merged.values())
        changes = allocate(Spec((end,), np.result_type(np.float32, *dtypes)))
        for cut, weight in zip(cuts, weights, strict=True):
            indices = self._indices(cut.fragment, cut.spans)
            for name, own in self._parameters.read(indices):
                change = changes[cut.spans[name]].reshape(own.shape)
                np.subtract(own, self._merged[name][indices[name]], change, dtype=changes.dtype)
                has_changed[name] = has_changed[name] or bool(change.flat[0] or change.any())
                if cut.own is not None:
                    cut.own[name] = own.astype(_wide(own.dtype))
            floats = _floats_of(changes, cut)
            if remainder := self._remainder_for(cut, floats):
                floats += np.multiply(remainder.values, remainder.gain, dtype=floats.dtype)
            floats *= weight
        return cuts, changes, has_changed

    def land(self, cut: Cut, total: Array, weight: float, unchanged: Container[str]) -> None:
        """Takes the sums of the workers' weighted changes and of their weights.

        The worker keeps what its own steps have changed since the cut, for the next merge.
        """
        indices, hashed = self._indices(cut.fragment, cut.spans), xxhash.xxh3_64(seed=self.digest)
        for name, index in indices.items():
            merged = self._merged[name][index]
            change = total[cut.spans[name]].reshape(merged.shape)
            if family(merged.dtype) != "complex":
                change = change.real
            momentum = [self._momentum_of(name)[index]] if self._decay else []
            if name in unchanged and weight and cut.steps:
                for each in (change, *momentum):
                    each[...] = 0  # It has been frozen, so not even a remainder may move it.
            for part, its_change, *its_momentum in _in_parts(merged, change, *momentum):
                mean = its_change / (weight or np.inf)
                part[...] = part + self._update(mean, cut.steps, *its_momentum)
                hashed.update(bytes_of(np.ascontiguousarray(part)).data)
        self.digest = hashed.intdigest() >> 1
        self._parameters.write(indices, dict(self._own_after(cut, indices)))

    def carry(self, cut: Cut, left_out: Array, own_weight: float, weight: float) -> None:
        """Takes what this worker's compression has left out of the sum that `land` took."""
        import ml_dtypes

        if not weight:
            return
        floats, share = _floats_of(left_out, cut), own_weight / weight
        floats /= weight
        if earlier := self._remainder_for(cut, floats):
            floats += np.multiply(earlier.values, 1 - earlier.gain * share, dtype=floats.dtype)
        gain = 1 / max(share, 0.5)
        self._remainders[cut.fragment] = _Remainder(floats.astype(ml_dtypes.bfloat16), gain)

    def stand_in(self, packed: Packed) -> None:
        """Whoever saves, sends or compares the state gets the merged copy."""
        if self.is_apart:
            for number, name in self._parameters.among(packed.leaves):
                if (merged := self._merged.get(name)) is not None:
                    leaf = packed.leaves[number]
                    packed.exchange(number, replace(leaf, value=merged, is_shared=True))

    def save_momentum(self) -> dict[str, Named]:
        return {
            name: Named(f"outer momentum of {name}", array, self._parameters.part(name))
            for name, array in sorted(self._momentum.items())
        }

    def load_momentum(self, saved: Mapping[str, Any]) -> None:
        self._momentum = {
            name: np.array(each)
            if isinstance(each, np.ndarray)
            else each.read(self._parameters.part(name))
            for name, each in saved.items()
            if self._decay
        }

    def _remainder_for(self, cut: Cut, floats: Array) -> _Remainder | None:
        """It is of no use if the fragment has gained an array since."""
        remainder = self._remainders.get(cut.fragment)
        return remainder if remainder and len(remainder.values) == len(floats) else None

    def _momentum_of(self, name: str) -> Array:
        if name not in self._momentum:
            self._momentum[name] = np.zeros_like(self._merged[name])
        return self._momentum[name]

    def _update(self, change: Array, steps: int, momentum: Array | None = None) -> Array:
        """Nesterov's. Momentum goes by steps, so a merge before its time adds no extra push."""
        lr, decay = self._lr, self._decay
        if momentum is None:
            return lr * change
        earlier, left = momentum.astype(change.dtype), decay ** (steps / self._steps)
        momentum[...] = left * earlier + change
        push: Array = lr * decay**2 * (1 - left) / (1 - decay) * earlier
        return push + lr * (1 + decay) * change

    def _own_after(self, cut: Cut, indices: Mapping[str, Index]) -> Iterator[tuple[str, Array]]:
        if cut.own is None:
            yield from ((name, self._merged[name][index]) for name, index in indices.items())
            return
        for name, own in self._parameters.read(indices):
            since = np.subtract(own, kept := cut.own.pop(name), out=kept)
            since += self._merged[name][indices[name]]
            yield name, since.astype(own.dtype, copy=False)

    def _follow_dtypes(self) -> None:
        """A first update may turn Python's float into an array's, or float32 into float64."""
        for name, spec in self._parameters.specs().items():
            if (merged := self._merged.get(name)) is None:
                continue  # It has been thawed since the update, and the next step follows it.
            if merged.shape != spec.shape:
                raise ValueError(
                    f"{name} has become a {spec} in a step, so it cannot be merged. Give it that "
                    "shape from the start"
                )
            for arrays in (self._merged, self._momentum) if merged.dtype != spec.dtype else ():
                if name in arrays:
                    arrays[name] = arrays[name].astype(spec.dtype)

    def _indices(self, fragment: int, names: Mapping[str, Any]) -> dict[str, Index]:
        shapes = ((name, self._merged[name].shape) for name in sorted(names))
        indices = ((name, index_of(shape, fragment, self._fragments)) for name, shape in shapes)
        return {name: index for name, index in indices if index}


def _wide(dtype: Any) -> Any:
    return np.float32 if dtype.itemsize < 4 else dtype


def _in_parts(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Views of arrays of one shape, so small that their temporaries stay in the cache."""
    count = arrays[0].size // _ELEMENTS_AT_ONCE + 1
    if count == 1:
        return iter([tuple(map(np.atleast_1d, arrays))])
    axis = int(np.argmax(arrays[0].shape or 0))
    return zip(*(np.array_split(np.atleast_1d(x), count, axis) for x in arrays), strict=True)


def _floats_of(flat: Array, cut: Cut) -> Array:
    spans = list(cut.spans.values()) or [slice(0, 0)]
    return flat[spans[0].start : spans[-1].stop].view(flat.real.dtype)
