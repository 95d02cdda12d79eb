"""The layout of JAX's devices. This is the contract's only import of JAX, and a late one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringfold_protos.errors import TopologyError


def layout(devices: Sequence[Any] | None) -> tuple[list[int], list[list[list[int]]]]:
    """The mesh shape and the device coordinates."""
    if devices is None:
        import jax

        devices = jax.devices()
    by_process = defaultdict(list)
    for device in sorted(devices, key=lambda device: (device.process_index, device.id)):
        by_process[device.process_index].append(device)
    tasks = list(by_process.values())
    if len(counts := sorted(set(map(len, tasks)))) != 1:
        raise TopologyError(f"every JAX process must have as many devices, but they have {counts}")

    # GPUs may have coordinates too, but only within their own host.
    if all(hasattr(d, "coords") and getattr(d, "platform", "") != "gpu" for d in devices):
        if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
            raise TopologyError("the devices span several TPU slices: pass those of one")
        places = np.array(
            [[[*d.coords, getattr(d, "core_on_chip", 0)] for d in task] for task in tasks]
        )
        places -= places.min(axis=(0, 1))  # Part of a slice need not start at its origin.
    else:
        places = np.array([[[t, 0, 0, d] for d in range(counts[0])] for t in range(len(tasks))])
    return (places.max(axis=(0, 1)) + 1).tolist(), places.tolist()
