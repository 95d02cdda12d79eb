"""Where results come from. A buffer returns when the last array that views it is gone."""

import contextlib
import mmap
from collections.abc import Iterable, Iterator

from ringfold import _native
from ringfold.process import memory
from ringfold.values.dtypes import Array, Spec

IDLE_SECONDS = 10.0
_SHARE_OF_MEMORY = 8
_IDLE_LIMIT_ON_NEW_SIZE_BYTES = 256 << 20

pool = _native.result_pool
_users: set[object] = set()


def allocate(spec: Spec) -> Array:
    return _native.allocate(spec.shape, spec.dtype)


def fault_in(specs: Iterable[Spec]) -> None:
    """Leaves such buffers idle in the pool, with their pages already mapped."""
    for array in list(map(allocate, specs)):
        array.reshape(-1).view("u1")[:: mmap.PAGESIZE] = 0


@contextlib.contextmanager
def keeping_buffers() -> Iterator[None]:
    """Each open group is inside this. With none, the pool keeps no idle buffer."""
    _users.add(user := object())
    _set_limits()
    try:
        yield
    finally:
        _users.remove(user)
        _set_limits()


def _set_limits() -> None:
    limit = memory.limit_bytes() // _SHARE_OF_MEMORY
    limit = limit if _users else 0
    pool.set_limits(limit, min(limit, _IDLE_LIMIT_ON_NEW_SIZE_BYTES))
