"""Finds the values that a trace already knows."""

from typing import Any

import jax
from jax._src import core


def constant_of(value: Any, known: dict[int, Any] | None = None) -> Any:
    """Walks a tracer's equations down to literals. None if it meets a parameter or an effect."""
    if not isinstance(value, core.Tracer):
        return value
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = _evaluate(value, known)
    return known[id(value)]


def _evaluate(tracer: Any, known: dict[int, Any]) -> Any:
    equation = getattr(tracer, "parent", None)
    if equation is None:
        closed_over = tracer.get_const() if hasattr(tracer, "get_const") else None
        return constant_of(closed_over, known)
    operands = [constant_of(operand, known) for operand in equation.in_tracers]
    if equation.effects or any(operand is None for operand in operands):
        return None
    primitive = equation.primitive
    with jax.ensure_compile_time_eval(), core.eval_context():
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results[equation.outvars.index(tracer.val)] if primitive.multiple_results else results


def unwritten_value(reference: Any) -> Any:
    """What a reference was made from in the program being traced, while only reads have met it."""
    tracer = getattr(reference, "_refs", reference)
    creation = getattr(tracer, "parent", None)
    if creation is None or tracer._trace is not core.trace_ctx.trace:
        return None  # Inside a loop's body, a write may be yet to be traced.
    for equation in tracer._trace.frame.get_eqns():
        if any(atom is tracer.val for atom in equation.invars) and equation.primitive.name != "get":
            return None
    return constant_of(creation.in_tracers[0])
