"""Gives each worker of a host its own GPUs.

Frameworks take GPU 0, or all that they can see. LOCAL_RANK is no remedy, since Accelerate then
wraps the model in DDP. So each worker sees only its own.
"""

import contextlib
import os
import subprocess

VARIABLE = "CUDA_VISIBLE_DEVICES"

_LISTING_SECONDS = 30


def visible() -> list[str]:
    """As `VARIABLE` would name them."""
    if VARIABLE in os.environ:
        names = [name.strip() for name in os.environ[VARIABLE].split(",")]
        return [name for name in names if name and not name.startswith("-")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, check=True, timeout=_LISTING_SECONDS)
        # The driver's indices may have gaps in a container, and CUDA's have none.
        return [str(number) for number in range(len(listing.stdout.split()))]
    return []


def share_of(rank: int, workers: int, gpus: list[str]) -> list[str]:
    """All get as many, since their states must be sharded alike. Too few are used in turn."""
    each = len(gpus) // workers
    return gpus[rank * each : (rank + 1) * each] if each else [gpus[rank % len(gpus)]]
