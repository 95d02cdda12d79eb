"""One kernel: its function, and the two paths on which the pump can run it.

On the direct path the pump calls XLA's machine code through a function pointer, a tile at a time.
That rests on XLA's internals, so each kernel is first checked against an ordinary execution. One
that cannot be loaded, or that differs, is replaced by an ordinary execution for each slice.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ringfold import _native
from ringfold.fold import xla
from ringfold.fold.codecs import Codec
from ringfold.fold.folds import Kernel, shape_of
from ringfold.fold.forms import BLOCK_ELEMENTS
from ringfold.fold.tracing import TracedReducer
from ringfold.process import environment
from ringfold.values.dtypes import Array, Dtype, family

logger = logging.getLogger("ringfold")

# A call of a kernel costs a few nanoseconds, and a short array pays for a whole tile. One length
# serves all arrays, so an element's bits cannot depend on where a slice happens to end.
_TILE_BYTES = 2 << 10
# Ordinary executions are compiled for 1, 8, 64... tiles, and a slice is padded to the next.
_EXECUTION_GROWTH = 8


@dataclass(frozen=True)
class KernelSpec:
    """Decodes its sources, folds them, perhaps finishes the total, and encodes that."""

    reducer: TracedReducer
    sources: tuple[Codec, ...]
    target: Codec
    finishes: bool

    @property
    def tile_elements(self) -> int:
        return tile_elements(self.reducer.dtype)

    @property
    def shape(self) -> _native.KernelShape:
        blocks = [codec.block for codec in self.sources]
        return shape_of(blocks, self.target.block, self.tile_elements)

    def compute(self, contributors: jax.Array, *sources: jax.Array) -> jax.Array:
        """From the words of whole tiles of the sources to those of the target."""

        def reducer(terms: list[jax.Array], contributors: jax.Array) -> jax.Array:
            total: jax.Array = functools.reduce(self.reducer.fold, terms)
            finish = self.reducer.finish if self.finishes else None
            return finish(total, contributors) if finish else total

        terms = [
            codec.decode(_reinterpret(words, codec.storage), self.reducer.dtype)
            for codec, words in zip(self.sources, sources, strict=True)
        ]
        # It gets its own function in the module, so that its instructions can be labelled.
        total = jax.jit(reducer)(terms, contributors)
        return _reinterpret(self.target.encode(total), _word(self.target))

    def words(self, codec: Codec, tiles: int = 1) -> int:
        block_elements, block_bytes = codec.block
        return tiles * self.tile_elements // block_elements * block_bytes // codec.storage.itemsize


def tile_elements(dtype: Dtype) -> int:
    return max(_TILE_BYTES // dtype.itemsize, BLOCK_ELEMENTS)


@functools.lru_cache(maxsize=1024)
def compile_kernel(spec: KernelSpec) -> Kernel:
    if not environment.allows_direct_kernels():
        return _executed_kernel(spec, "RINGFOLD_DIRECT_KERNELS is 0")
    executable = compile_tiles(spec)
    try:
        code = executable.machine_code()
        native = code.load(spec.shape)
        _check(spec, native, executable)
    except Exception as error:  # Any part of XLA's internals may have moved.
        _warn_once(str(error))
        return _executed_kernel(spec, str(error))
    return Kernel(native, code)


@functools.lru_cache(maxsize=16)
def _warn_once(obstacle: str) -> None:
    logger.warning("a fold runs through XLA's runtime, which is slower, since %s", obstacle)


def compile_tiles(spec: KernelSpec, tiles: int = 1) -> xla.Executable:
    """Its parameters are those that native/xla/direct_kernel.h describes.

    Each operand is a cache line longer than a tile, and the tile is sliced out at an offset that
    is known only at run time. That makes XLA's code work at any address that suits the dtype.
    """

    def update(target: jax.Array, scalars: jax.Array, *lines: jax.Array) -> jax.Array:
        sources = [
            jax.lax.dynamic_slice(
                words, (scalars[1 + i],), (spec.words(codec, tiles),), allow_negative_indices=False
            )
            for i, (codec, words) in enumerate(zip(spec.sources, lines, strict=True))
        ]
        tile = spec.compute(scalars[3], *sources)
        return jax.lax.dynamic_update_slice(
            target, tile, (scalars[0],), allow_negative_indices=False
        )

    target, *sources = _operand_types(spec, tiles)
    parameters = [target, _array_type(4, np.dtype(np.int32)), *sources]
    return xla.Executable(update, parameters, spec.reducer.label, donates=[0])


def _operand_types(spec: KernelSpec, tiles: int) -> list[jax.ShapeDtypeStruct]:
    return [
        _array_type(spec.words(codec, tiles) + _words_per_line(codec), _word(codec))
        for codec in (spec.target, *spec.sources)
    ]


# The direct path.


def _check(spec: KernelSpec, kernel: _native.Kernel, executable: xla.Executable) -> None:
    """Compares the bits of the target, and of the words round it, at a few alignments."""
    random, codecs = np.random.default_rng(0), (spec.target, *spec.sources)
    for contributors, shift in ((2, 0), (3, 1), (7, -1)):
        lines = [_sample(random, spec, codec) for codec in codecs]
        starts = [shift * (i + 1) % _words_per_line(codec) for i, codec in enumerate(codecs)]
        scalars = np.array([*starts, 0][:3] + [contributors], np.int32)  # noqa: RUF005
        expected = executable.execute(lines[0].copy(), scalars, *lines[1:])
        target, *sources = (
            words[start:][: spec.words(codec)]
            for words, start, codec in zip(lines, starts, codecs, strict=True)
        )
        kernel.apply(target, sources, spec.tile_elements, contributors)
        if lines[0].tobytes() != expected.tobytes():
            raise ValueError("a direct call gives other bits than an ordinary execution")


def _sample(random: np.random.Generator, spec: KernelSpec, codec: Codec) -> Array:
    """An operand that starts on a cache line. Its floats are near 1, far from subnormal values."""
    word, count = _word(codec), spec.words(codec) + _words_per_line(codec)
    if family(codec.storage) == "integer" and codec.block[0] == 1:
        numbers = np.frombuffer(random.bytes(count * word.itemsize), word)
    elif codec.block[0] > 1:
        numbers = random.integers(48, 65, count)  # Any run of these bytes is a moderate scale.
    elif family(codec.storage) == "bool":
        numbers = random.integers(0, 2, count)
    else:
        real, imaginary = random.uniform(0.5, 2, (2, count)) * random.choice([-1, 1], (2, count))
        numbers = real + 1j * imaginary if family(codec.storage) == "complex" else real
    memory = np.empty(count * word.itemsize + xla.ALIGNMENT_BYTES, np.uint8)
    words = memory[-memory.ctypes.data % xla.ALIGNMENT_BYTES :][: count * word.itemsize].view(word)
    words[:] = numbers.astype(codec.storage).view(word)
    return words


# The path through XLA's runtime.


def _executed_kernel(spec: KernelSpec, obstacle: str) -> Kernel:
    # The same function as on the direct path, or XLA might fuse other products into its sums.
    executable = functools.cache(functools.partial(compile_tiles, spec))

    def execute(target: memoryview, sources: Sequence[memoryview], contributors: int) -> None:
        words, tiles = np.frombuffer(target, _word(spec.target)), 1
        while spec.words(spec.target, tiles) < words.size:
            tiles *= _EXECUTION_GROWTH
        result, *padded = (np.zeros(t.shape, t.dtype) for t in _operand_types(spec, tiles))
        for operand, source in zip(padded, sources, strict=True):
            operand.view(np.uint8)[: source.nbytes] = source
        scalars = np.array([0, 0, 0, contributors], np.int32)
        words[:] = executable(tiles).execute(result, scalars, *padded)[: words.size]

    return Kernel(_native.ExecutedKernel(spec.shape, execute), obstacle=obstacle)


# Words: the elements in which a kernel's operands are addressed.


def _word(codec: Codec) -> Dtype:
    """Small floats go as integers, since XLA would widen a whole buffer to take a slice of it."""
    is_small_float = family(codec.storage) == "float" and codec.storage.itemsize < 4
    return np.dtype(f"u{codec.storage.itemsize}") if is_small_float else codec.storage


def _words_per_line(codec: Codec) -> int:
    return xla.ALIGNMENT_BYTES // codec.storage.itemsize


def _reinterpret(array: jax.Array, dtype: Dtype) -> jax.Array:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)


def _array_type(length: int, dtype: Dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((length,), dtype)  # type: ignore[no-untyped-call]
