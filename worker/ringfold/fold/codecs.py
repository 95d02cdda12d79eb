"""How a tile of numbers is stored: as it is, or compressed."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ringfold.fold.forms import BLOCK_ELEMENTS
from ringfold.values.dtypes import Dtype

_LARGEST_CODE = 126
_INFINITY_CODE = 127
_NAN_CODE = -128


@dataclass(frozen=True)
class Plain:
    """One element of `storage` for each number."""

    storage: Dtype

    @property
    def block(self) -> tuple[int, int]:
        """The elements and the bytes of a block."""
        return 1, self.storage.itemsize

    def decode(self, stored: jax.Array, dtype: Dtype) -> jax.Array:
        return stored.astype(dtype)

    def encode(self, numbers: jax.Array) -> jax.Array:
        return numbers.astype(self.storage)


@dataclass(frozen=True)
class Bfloat16(Plain):
    """Compression to bfloat16, with no subnormal code and only one NaN.

    Every worker decodes a finished chunk for itself. CPUs and kernel paths differ on just those
    values, so without them all get the same bits.
    """

    storage: Dtype = np.dtype(jnp.bfloat16)  # noqa: RUF009 (dtypes are immutable)

    def encode(self, numbers: jax.Array) -> jax.Array:
        # This rounds and flushes, so the conversions after it are exact, even from float64.
        normal = jax.lax.reduce_precision(numbers, exponent_bits=8, mantissa_bits=7)
        return (
            jnp.where(jnp.isnan(numbers), jnp.nan, normal).astype(np.float32).astype(self.storage)
        )


@dataclass(frozen=True)
class BlockScaled:
    """Each block is a scale and a byte a number. Three codes stand for NaN and the infinities."""

    scale_dtype: Dtype
    storage: Dtype = np.dtype(np.int8)  # noqa: RUF009 (dtypes are immutable)

    @property
    def block(self) -> tuple[int, int]:
        return BLOCK_ELEMENTS, BLOCK_ELEMENTS + self.scale_dtype.itemsize

    def decode(self, stored: jax.Array, dtype: Dtype) -> jax.Array:
        blocks = stored.reshape(-1, self.block[1])
        scales = jax.lax.bitcast_convert_type(blocks[:, BLOCK_ELEMENTS:], self.scale_dtype)
        codes = blocks[:, :BLOCK_ELEMENTS].astype(self.scale_dtype)
        largest = np.finfo(self.scale_dtype).max  # The scale's rounding must not reach past it.
        numbers = jnp.clip(codes * scales[:, None], -largest, largest)
        numbers = jnp.where(jnp.abs(codes) == _INFINITY_CODE, codes * jnp.inf, numbers)
        return jnp.where(codes == _NAN_CODE, jnp.nan, numbers).ravel().astype(dtype)

    def encode(self, numbers: jax.Array) -> jax.Array:
        blocks = numbers.reshape(-1, BLOCK_ELEMENTS)
        magnitudes = jnp.where(jnp.isfinite(blocks), jnp.abs(blocks), 0)
        scales = jnp.maximum(magnitudes.max(axis=1) / _LARGEST_CODE, np.finfo(blocks.dtype).tiny)
        # Infinities are clipped to their own codes, since no finite number gets past the largest.
        codes = jnp.clip(jnp.rint(blocks * (1 / scales)[:, None]), -_INFINITY_CODE, _INFINITY_CODE)
        codes = jnp.where(jnp.isnan(blocks), _NAN_CODE, codes).astype(self.storage)
        scale_bytes = jax.lax.bitcast_convert_type(scales, self.storage)
        return jnp.concatenate([codes, scale_bytes], axis=1).ravel()


Codec = Plain | BlockScaled


def codec_for(compress: str, partial_dtype: Dtype) -> Codec:
    return Bfloat16() if compress == "bf16" else BlockScaled(partial_dtype)
