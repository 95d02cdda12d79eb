"""How much memory this process may use, and how much of it the processor can cache."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of the cgroups that the process is in."""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits(root), 2**63)


@functools.cache
def cache_bytes() -> float:
    """The size of the last-level cache, or infinity if Linux does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max(
        (int(size.read_text().removesuffix("K\n")) << 10 for size in sizes), default=math.inf
    )


def _limits(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            mount, names = root / "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A parent's limit binds too, and a container sees its own cgroup at the top of the mount.
        own = Path(path.lstrip("/"))
        for file in (mount / folder / name for folder in (own, *own.parents) for name in names):
            with contextlib.suppress(OSError, ValueError):  # With no limit, it says "max".
                yield int(file.read_text())
