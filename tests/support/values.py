"""Descriptions of values, from which the test and every worker build the same arrays."""

from dataclasses import dataclass, replace

import jax
import ml_dtypes
import numpy as np
from hypothesis import strategies as st

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SMALL_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FLOATS = [*SMALL_FLOATS, "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]

OPS = {
    "sum": (np.add, INTEGERS + FLOATS + COMPLEX),
    "mean": (np.add, FLOATS + COMPLEX),
    "prod": (np.multiply, DTYPES),
    "min": (np.minimum, ["bool", *INTEGERS, *FLOATS]),
    "max": (np.maximum, ["bool", *INTEGERS, *FLOATS]),
    "and": (np.bitwise_and, ["bool", *INTEGERS]),
    "or": (np.bitwise_or, ["bool", *INTEGERS]),
    "xor": (np.bitwise_xor, ["bool", *INTEGERS]),
}


def _read_only(array):
    array.flags.writeable = False
    return array


def _misaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def _on_jax(array):
    with jax.enable_x64(True):
        return jax.numpy.asarray(array)


LAYOUTS = {
    "plain": lambda a: a,
    "fortran": lambda a: a.copy(order="F"),
    "strided": lambda a: np.stack([a, a], axis=-1)[..., 0],
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()) if a.dtype.isbuiltin == 1 else a,
    "read-only": _read_only,
    "misaligned": _misaligned,
    "jax": _on_jax,
}


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class Leaf:
    dtype: str
    shape: tuple
    layout: str = "plain"
    seed: int = 0

    def numbers(self, rank):
        """Small floats, whose sums and products are exact in any order, and integers that wrap."""
        dtype, random = dtype_named(self.dtype), np.random.default_rng([self.seed, rank])
        if self.dtype in INTEGERS:
            limits = np.iinfo(dtype)
            return random.integers(limits.min, limits.max, self.shape, dtype, endpoint=True)
        real, imaginary = random.integers(-3, 4, (2, *self.shape))
        if self.dtype == "bool":
            return np.asarray(real > 0)
        return np.asarray(real + 1j * imaginary if self.dtype in COMPLEX else real).astype(dtype)

    def value(self, rank):
        return LAYOUTS[self.layout](self.numbers(rank))

    def with_rows(self, rows):
        return replace(self, shape=(rows, *self.shape))


def trees(dtypes=DTYPES):
    short = st.lists(st.integers(0, 5), max_size=3).map(tuple)
    long = st.tuples(st.integers(1000, 200_000))  # Up to many tiles and slices.
    leaves = st.builds(
        Leaf,
        st.sampled_from(dtypes),
        short | long,
        st.sampled_from(list(LAYOUTS)),
        st.integers(0, 1000),
    )

    def containers(children):
        lists = st.lists(children, max_size=3)
        return lists | lists.map(tuple) | st.dictionaries(st.text("abc"), children, max_size=3)

    return st.recursive(leaves, containers, max_leaves=5)


def reduction(op, arrays):
    """What NumPy makes of it, with small floats accumulated in float32."""
    dtype = arrays[0].dtype
    wide = np.dtype(np.float32) if dtype.name in SMALL_FLOATS else dtype
    total = OPS[op][0].reduce(np.stack(arrays).astype(wide), dtype=wide)
    if op == "mean" and dtype.name in COMPLEX:
        total = total.real / len(arrays) + 1j * (total.imag / len(arrays))
    elif op == "mean":
        total = total / len(arrays)
    return np.asarray(total).astype(dtype)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        mine, theirs = np.asarray(mine), np.asarray(theirs)
        assert (mine.dtype.name, mine.shape) == (theirs.dtype.name, theirs.shape)
        if mine.dtype.name in SMALL_FLOATS:
            mine, theirs = mine.astype(np.float32), theirs.astype(np.float32)
        np.testing.assert_array_equal(mine, theirs)
