"""Each row of the table of expressions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ringfold.jax import Expression


def traced(check):
    jax.jit(check).trace(jnp.ones((2, 3)))


def test_the_default_is_invalid_and_answers_nothing():
    expression = Expression()
    assert expression.kind == str(expression) == "invalid"
    for ask in (expression.as_op, expression.resolve_constant, lambda: expression.shape):
        with pytest.raises(ValueError, match="invalid"):
            ask()


def test_a_constant():
    def check(_):
        expression = Expression.of(np.arange(3, dtype=np.int32))
        assert (str(expression), expression.shape) == ("constant", (3,))
        assert expression.resolve_constant().tolist() == [0, 1, 2]
        assert isinstance(expression.as_op(), jax.core.Tracer)

    traced(check)


def test_an_op_resolves_only_if_it_depends_on_no_parameter():
    def check(x):
        expression = Expression.of(x)
        assert (str(expression), expression.shape) == ("xla_op", (2, 3))
        assert expression.as_op() is x and expression.resolve_constant() is None
        assert Expression.of(x.sum() + 4).resolve_constant() is None
        assert Expression.of(jnp.arange(3).sum() + 4).resolve_constant() == 7
        assert Expression.of(jnp.divmod(jnp.array([9, 5]).max(), 4)[1]).resolve_constant() == 1

    traced(check)


def test_a_resource():
    def check(x):
        for reference in (jax.new_ref(x), outside):
            expression = Expression.of(reference)
            assert (str(expression), expression.shape) == ("resource", ())
            assert expression.resolve_constant() is None
            with pytest.raises(ValueError, match="resource"):
                expression.as_op()

    outside = jax.new_ref(jnp.zeros(3))
    traced(check)


def test_a_resource_with_a_known_value_until_it_is_written():
    def check(x):
        reference = jax.new_ref(jnp.arange(3.0))
        expression = Expression.of(reference)
        x += reference[...]
        assert expression.shape == (3,) and expression.resolve_constant().tolist() == [0, 1, 2]
        with pytest.raises(ValueError, match="resource"):
            expression.as_op()
        reference[...] = x[0]
        assert expression.shape == () and expression.resolve_constant() is None

    traced(check)


def test_a_constant_is_not_narrowed_in_silence():
    with pytest.raises(TypeError, match="would narrow int64"):
        Expression.of(np.array([2**40])).as_op()
