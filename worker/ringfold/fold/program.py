"""The fold: one XLA loop for each reducer, dtype and compression, whatever the array's size.

Each turn of the loop applies the kernel that the pump names to one tile, then calls the pump to
hand over the result and learn of the next tile. So a whole call is one XLA execution.
"""

import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ringfold.fold import xla
from ringfold.fold.codecs import Codec, Plain, codec_for
from ringfold.fold.reducer import Op
from ringfold.fold.tracing import TracedReducer, trace
from ringfold.schedules.steps import Form, Step
from ringfold.values.dtypes import Dtype, family

# A turn costs about 0.3 µs, so tiles are as large as stays in the nearest cache.
TILE_BYTES = 32 << 10

_compiling = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    sources: tuple[Codec, ...]
    target: Codec
    finishes: bool


class Fold:
    def __init__(self, reducer: TracedReducer, dtype: Dtype, compress: str | None) -> None:
        self.reducer = reducer
        self.tile_elements = TILE_BYTES // reducer.dtype.itemsize
        self.codecs: dict[Form, Codec] = {
            Form.RAW: Plain(dtype),
            Form.PARTIAL: Plain(reducer.dtype),
        }
        if compress:
            self.codecs[Form.CODED] = codec_for(compress, reducer.dtype)
        self._kernels = list(dict.fromkeys(filter(None, self._every_kernel())))
        self._storages = list(dict.fromkeys(_words(codec) for codec in self.codecs.values()))

        with xla.private_tracing(x64=True):
            pump = jax.ShapeDtypeStruct((1,), np.uint64)  # type: ignore[no-untyped-call]
            lowered = xla.lower(self._loop, pump, *map(xla.window_type, self._storages))
        module = lowered.compiler_ir()
        xla.stamp(module, "reducer", reducer.label)
        self.executable = xla.Executable(module, self._storages)

    def kernel_of(self, step: Step) -> int | None:
        """The number of the kernel that a step needs, or None if it only moves bytes."""
        sources = tuple(source.form for source in step.sources)
        kernel = self._kernel(sources, step.targets[0].form, step.finishes)
        return None if kernel is None else self._kernels.index(kernel)

    def _kernel(self, sources: tuple[Form, ...], target: Form, finishes: bool) -> Kernel | None:
        codecs = tuple(self.codecs[form] for form in sources)
        kernel = Kernel(codecs, self.codecs[target], finishes and self.reducer.finish is not None)
        return kernel if kernel.finishes or codecs != (kernel.target,) else None

    def _every_kernel(self) -> list[Kernel | None]:
        """All that any schedule needs, so that no new size or plan waits for the compiler."""
        raw, partial, coded = Form.RAW, Form.PARTIAL, Form.CODED
        if coded in self.codecs:
            pairs = [(coded, raw), (coded, partial), (coded, coded), (partial, raw)]
            results = [(partial, False), (coded, False), (coded, True)]
            singles = [(raw, coded, False), (partial, coded, False), (coded, raw, False)]
        else:
            pairs = list(itertools.product((raw, partial), (raw, partial)))
            results = [(partial, False), (raw, True)]
            singles = []
        singles.append((raw, raw, True))
        folds = [self._kernel(pair, *result) for pair in pairs for result in results]
        return folds + [self._kernel((source,), target, done) for source, target, done in singles]

    def _loop(self, pump: jax.Array, *windows: jax.Array) -> None:
        window_of = dict(zip(self._storages, windows, strict=True))

        def next_tile(result: jax.Array) -> Any:
            answer = jax.ShapeDtypeStruct((4,), np.int64)  # type: ignore[no-untyped-call]
            return jax.ffi.ffi_call(xla.NEXT_TILE, answer, has_side_effect=True)(pump, result)

        def read(codec: Codec, address: jax.Array) -> jax.Array:
            block_elements, block_bytes = codec.block
            itemsize = codec.storage.itemsize
            start = (address - xla.WINDOW_START) >> (itemsize.bit_length() - 1)
            length = self.tile_elements // block_elements * block_bytes // itemsize
            stored = jax.lax.dynamic_slice(
                window_of[_words(codec)], (start,), (length,), allow_negative_indices=False
            )
            if stored.dtype != codec.storage:
                stored = jax.lax.bitcast_convert_type(stored, codec.storage)
            return codec.decode(stored, self.reducer.dtype)

        def turn(kernel: Kernel, tile: jax.Array) -> Any:
            def reducer(terms: list[jax.Array], contributors: jax.Array) -> Any:
                total = functools.reduce(self.reducer.fold, terms)
                finish = self.reducer.finish if kernel.finishes else None
                return finish(total, contributors) if finish else total

            terms = [read(codec, tile[1 + i]) for i, codec in enumerate(kernel.sources)]
            # Its own function in the module, so that its instructions can be labelled.
            total = jax.jit(reducer)(terms, tile[3].astype(np.int32))
            return next_tile(kernel.target.encode(total))

        turns = [functools.partial(turn, kernel) for kernel in self._kernels]
        jax.lax.while_loop(
            lambda tile: tile[0] >= 0,
            lambda tile: jax.lax.switch(tile[0].astype(np.int32), turns, tile),
            next_tile(jnp.zeros(0, np.uint8)),
        )


def _words(codec: Codec) -> Dtype:
    """A window's dtype. XLA widens small floats where it moves them: here, a whole window."""
    is_small_float = family(codec.storage) == "float" and codec.storage.itemsize < 4
    return np.dtype(f"u{codec.storage.itemsize}") if is_small_float else codec.storage


def fold_for(op: Op, dtype: Dtype, compress: str | None) -> Fold:
    """Compiles on first use. Raises `TypeError` if the op cannot reduce `dtype`."""
    with _compiling:
        return _compiled(trace(op, dtype), dtype, compress)


_compiled = functools.lru_cache(maxsize=256)(Fold)
