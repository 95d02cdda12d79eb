"""Where results come from. A buffer returns when the last array that views it is gone."""

import ctypes
import mmap
import os

import numpy as np

from ringfold import _native
from ringfold.values.dtypes import Array, Spec

IDLE_LIMIT_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
IDLE_LIMIT_ON_NEW_SIZE_BYTES = min(256 << 20, IDLE_LIMIT_BYTES)
IDLE_SECONDS = 10.0

pool = _native.Pool(IDLE_LIMIT_BYTES, IDLE_LIMIT_ON_NEW_SIZE_BYTES)

_HUGE_PAGE_BYTES = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(array: Array) -> None:
    """For fresh memory that is not the pool's, whose small pages take long to touch."""
    if array.nbytes >= 2 * _HUGE_PAGE_BYTES:
        lead = -array.ctypes.data % _HUGE_PAGE_BYTES
        length = (array.nbytes - lead) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        _madvise(array.ctypes.data + lead, length, mmap.MADV_HUGEPAGE)


def allocate(spec: Spec) -> Array:
    return np.ndarray(spec.shape, spec.dtype, pool.take(spec.nbytes))  # type: ignore[arg-type]
