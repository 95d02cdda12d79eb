"""An operand, as it is seen while a program is traced."""

import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ringfold.jax.compat import constants

Kind = Literal["invalid", "constant", "xla_op", "resource"]


class Expression:
    """A constant, a traced value ("xla_op") or a `jax.Ref` ("resource"). Make one with `of`.

    `Expression()` is invalid, and raises `ValueError` when it is asked anything but its kind.
    """

    def __init__(self) -> None:
        self._kind: Kind = "invalid"
        self._value: Any = None

    @classmethod
    def of(cls, value: Any) -> "Expression":
        if isinstance(value, cls):
            return value
        expression = cls()
        expression._kind, expression._value = _kind_of(value), value
        return expression

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def shape(self) -> tuple[int, ...]:
        """A resource has the shape of its handle, (), unless its value is known."""
        self._require_valid()
        value = self.resolve_constant() if self._kind == "resource" else self._value
        return tuple(getattr(value, "shape", ()))

    def as_op(self) -> jax.Array:
        """The value inside the program that is being traced."""
        self._require_valid()
        if self._kind == "resource":
            raise ValueError("a resource is no op: read it first, as ref[...]")
        if self._kind == "xla_op":
            traced: jax.Array = self._value
            return traced
        _check_not_narrowed(self._value)
        if getattr(self._value, "dtype", None) == jax.dtypes.float0:
            nothing: jax.Array = self._value  # JAX itself keeps these as NumPy arrays.
            return nothing
        return jnp.copy(self._value)

    def resolve_constant(self) -> Any:
        """The value, if it depends on none of the program's parameters, and else None."""
        self._require_valid()
        if self._kind == "constant":
            return self._value
        resolve = constants.unwritten_value if self._kind == "resource" else constants.constant_of
        return None if (value := resolve(self._value)) is None else np.asarray(value)

    def __str__(self) -> str:
        return self._kind

    def __repr__(self) -> str:
        return f"<Expression {self._kind}>"

    def _require_valid(self) -> None:
        if self._kind == "invalid":
            raise ValueError("the expression is invalid: make one with Expression.of(value)")


def _kind_of(value: Any) -> Kind:
    if isinstance(value, jax.Ref):
        return "resource"
    if isinstance(value, jax.core.Tracer):
        return "xla_op"
    if isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
        return "constant"
    raise TypeError(f"a {type(value).__name__} cannot be sent: pass arrays, numbers and references")


def _check_not_narrowed(value: Any) -> None:
    if not isinstance(value, np.ndarray | np.generic):
        return
    narrow = jax.dtypes.canonicalize_dtype(value.dtype)
    with np.errstate(over="ignore"):
        if narrow != value.dtype and not np.array_equal(value.astype(narrow), value, True):
            raise TypeError(f"JAX would narrow {value.dtype} to {narrow}: enable jax_enable_x64")
