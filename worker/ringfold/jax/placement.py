"""Which of a program's devices hold which bytes of a call's leaves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ringfold.collectives.shards import Shard
from ringfold.jax.compat.lowering import Devices
from ringfold.values.dtypes import Spec

# Sharing out a smaller leaf would cost the devices a collective of their own, and save nothing.
_SMALLEST_SPLIT_BYTES = 16 << 10


@dataclass(frozen=True)
class Leaf:
    """Devices are numbered among this process's, in the mesh's order."""

    spec: Spec
    """That of each shard, as the other workers see it."""
    shards: tuple[Shard, ...]
    input: Spec
    output: Spec
    """With `input`, what each device holds."""
    copies: tuple[tuple[int, int], ...]
    """Each device that receives nothing, and the device whose result it gets a copy of."""


def under_shard_map(devices: Devices, given: Spec, result: Spec, varying: Sequence[str]) -> Leaf:
    """Each device's value meets that of the same position on the other workers.

    Devices that differ only along axes that are not `varying` hold one value, which is sent once.
    """
    mesh = devices.mesh
    axes = [index for index, name in enumerate(mesh.axis_names) if name in varying]
    positions = np.transpose(np.unravel_index(devices.local, mesh.axis_sizes))[:, axes]
    keys = list(map(tuple, positions.tolist()))
    senders = {key: keys.index(key) for key in sorted(set(keys))}
    part = ""
    if any(mesh.axis_sizes[axis] > 1 for axis in axes):
        sizes = ", ".join(f"{mesh.axis_names[axis]}={mesh.axis_sizes[axis]}" for axis in axes)
        is_every = len(senders) == math.prod(mesh.axis_sizes[axis] for axis in axes)
        part = f"in {'each shard' if is_every else f'the shards {list(senders)}'} of ({sizes})"
    return Leaf(
        replace(given, part=part),
        tuple(Shard((sender,), (sender,)) for sender in senders.values()),
        given,
        result,
        tuple((device, senders[key]) for device, key in enumerate(keys) if senders[key] != device),
    )


def under_jit(devices: Devices, given: Spec, result: Spec, *, is_elementwise: bool) -> Leaf:
    """The compiler chooses shardings only after lowering, so the call asks for one of its own.

    Each device gets an equal run of the array's elements, or else all of them. The bytes then go
    out in row-major order, as an eager call's do, whatever the sharding on each worker.
    """
    count, local = devices.mesh.size, tuple(range(len(devices.local)))
    spans_processes = len(local) < count

    def held(spec: Spec) -> Spec:
        run, remainder = divmod(math.prod(spec.shape), count)
        may_split = is_elementwise or not spans_processes
        splits = may_split and not remainder and spec.nbytes >= _SMALLEST_SPLIT_BYTES
        return replace(spec, shape=(run,)) if splits else spec

    own_input, own_output, spec = held(given), held(result), given
    if spans_processes and own_input != given:
        part = f"the parts {list(devices.local)} of {count} of {list(given.shape)}"
        spec = replace(given, shape=(own_input.shape[0] * len(local),), part=part)
    shard = Shard(local if own_input != given else (0,), local if own_output != result else (0,))
    copies = tuple((device, 0) for device in local if device not in shard.output_devices)
    return Leaf(spec, (shard,), own_input, own_output, copies)
