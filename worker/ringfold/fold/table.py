"""The table of kernels for one reducer, dtype and compression. It imports JAX only to compile."""

import functools
import threading

from ringfold.fold import cache
from ringfold.fold.folds import Fold
from ringfold.fold.ops import Op, plain_name
from ringfold.process import environment
from ringfold.values.dtypes import Dtype

_compiling = threading.Lock()


def fold_for(op: Op, dtype: Dtype, compress: str | None) -> Fold:
    """Compiles on first use. Raises `TypeError` if the op cannot reduce `dtype`."""
    with _compiling:
        return (
            _built_in(plain_name(op), dtype, compress and plain_name(compress))
            if isinstance(op, str)
            else _compiled(op, dtype, compress)
        )


@functools.lru_cache(maxsize=256)
def _built_in(op: str, dtype: Dtype, compress: str | None) -> Fold:
    if not environment.allows_direct_kernels():
        return _compiled(op, dtype, compress)
    title = f"{op} of {dtype}" + (f" compressed to {compress}" if compress else "")
    if (fold := cache.load(title)) is None:
        cache.store(title, fold := _compiled(op, dtype, compress))
    return fold


def _compiled(op: Op, dtype: Dtype, compress: str | None) -> Fold:
    from ringfold.fold.compiling import compile_fold
    from ringfold.fold.tracing import trace

    return compile_fold(trace(op, dtype), dtype, compress)
