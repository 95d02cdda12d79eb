"""Where results come from. A buffer returns when the last array that views it is gone."""

import os

from ringfold import _native
from ringfold.values.dtypes import Array, Spec

IDLE_LIMIT_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
IDLE_LIMIT_ON_NEW_SIZE_BYTES = min(256 << 20, IDLE_LIMIT_BYTES)
IDLE_SECONDS = 10.0

pool = _native.Pool(IDLE_LIMIT_BYTES, IDLE_LIMIT_ON_NEW_SIZE_BYTES)
pool.serve_results()


def allocate(spec: Spec) -> Array:
    return _native.allocate(spec.shape, spec.dtype)
