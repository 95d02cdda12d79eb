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
_LARGEST_NIBBLE = 7
_NAN_NIBBLE = -8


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


@dataclass(frozen=True)
class Nibbles:
    """As `BlockScaled`, with two numbers in a byte. One code stands for all that is not finite."""

    scale_dtype: Dtype
    storage: Dtype = np.dtype(np.int8)  # noqa: RUF009 (dtypes are immutable)

    @property
    def block(self) -> tuple[int, int]:
        return BLOCK_ELEMENTS, BLOCK_ELEMENTS // 2 + self.scale_dtype.itemsize

    def decode(self, stored: jax.Array, dtype: Dtype) -> jax.Array:
        pairs, scale_bytes = jnp.split(stored.reshape(-1, self.block[1]), [BLOCK_ELEMENTS // 2], 1)
        scales = jax.lax.bitcast_convert_type(scale_bytes, self.scale_dtype)
        codes = jnp.concatenate([pairs >> 4, pairs << 4 >> 4], axis=1)
        numbers = codes.astype(self.scale_dtype) * scales[:, None]
        return jnp.where(codes == _NAN_NIBBLE, jnp.nan, numbers).ravel().astype(dtype)

    def encode(self, numbers: jax.Array) -> jax.Array:
        blocks = numbers.reshape(-1, BLOCK_ELEMENTS)
        largest = jnp.where(jnp.isfinite(blocks), jnp.abs(blocks), 0).max(axis=1)
        scales = jnp.maximum(largest / _LARGEST_NIBBLE, np.finfo(blocks.dtype).tiny)
        codes = jnp.rint(blocks * (1 / scales)[:, None])
        codes = jnp.where(jnp.isfinite(blocks), codes, _NAN_NIBBLE).astype(self.storage)
        high, low = jnp.split(codes, 2, axis=1)
        scale_bytes = jax.lax.bitcast_convert_type(scales, self.storage)
        return jnp.concatenate([high << 4 | low & 15, scale_bytes], axis=1).ravel()


@dataclass(frozen=True)
class Remainder(Plain):
    """Stores how far each number is from what `codec` makes of it."""

    codec: "Codec"

    def encode(self, numbers: jax.Array) -> jax.Array:
        remainder = numbers - self.codec.decode(self.codec.encode(numbers), numbers.dtype)
        return jnp.where(jnp.isfinite(remainder), remainder, 0).astype(self.storage)


Codec = Plain | BlockScaled | Nibbles


def codec_for(compress: str, partial_dtype: Dtype) -> Codec:
    if compress == "bf16":
        return Bfloat16()
    return BlockScaled(partial_dtype) if compress == "int8" else Nibbles(partial_dtype)
