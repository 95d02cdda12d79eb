"""Random numbers that depend on what is computed, and never on who computes it or in which run."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash


def derive(*parts: int | str | None) -> int:
    """A seed of 31 bits, which every library takes."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 33


def numpy_seed() -> int:
    """A number that follows from `numpy.random.seed`, or 0 if the script has not called that."""
    if np.random.get_bit_generator().seed_seq is not None:  # type: ignore[attr-defined]
        return 0
    return derive(repr(np.random.get_state(legacy=False)["state"]))


class Generators:
    """The global generators of Python, of NumPy, and of torch if the script has imported it."""

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            # torch.manual_seed would queue work for every kind of device that has yet to start.
            torch.default_generator.manual_seed(seed)
            if device := _accelerator():
                getattr(device, "manual_seed_all", device.manual_seed)(seed)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """The script's own random numbers then go on as if nothing had drawn any."""
        with contextlib.ExitStack() as restoring:
            restoring.callback(random.setstate, random.getstate())
            restoring.callback(np.random.set_state, np.random.get_state(legacy=False))
            for holder in filter(None, (sys.modules.get("torch"), _accelerator())):
                restoring.callback(holder.set_rng_state, holder.get_rng_state())
            self.seed(seed)
            yield


def _accelerator() -> Any:
    """torch's module for its kind of GPU, once that is in use."""
    torch = sys.modules.get("torch")
    if torch is None or (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return module if getattr(module, "is_initialized", module.is_available)() else None
