"""Every unstable JAX import of the front end stands here."""

import atexit
import contextlib
import contextvars
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import callback, core, dispatch, effects
from jax.interpreters import mlir

from ringfold import _native
from ringfold.runtime import enrolment
from ringfold.runtime.queue import CallQueue

_POLL_SECONDS = 0.002
_EXIT_SECONDS = 5.0


class _Order(effects.Effect):
    """Keeps a thread's calls in program order, over all its groups."""

    def __str__(self) -> str:
        return "ringfold"


ORDER = _Order()
for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_Order)


_raises_failures = contextvars.ContextVar("ringfold_raises_failures", default=False)
traced_queues: weakref.WeakSet[CallQueue] = weakref.WeakSet()
"""Those of the groups that compiled programs call."""


def await_programs(deadline: float | None = None) -> None:
    """Waits for this thread's jitted calls. A failed program's results keep its error."""
    tokens = dispatch.runtime_tokens
    token: Any = tokens.current_tokens.get(ORDER)
    if token is None:
        return
    try:
        while deadline is not None and not token._buf.is_ready():
            if time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        del tokens.current_tokens[ORDER]
        tokens.output_runtime_tokens.clear()
        if _raises_failures.get() and deadline is None:
            raise


@atexit.register
def _close_before_jax_waits() -> None:
    """JAX's own exit hook, which runs later, waits for every program and raises its failure."""
    enrolment.close_all()
    await_programs(time.monotonic() + _EXIT_SECONDS)


@contextlib.contextmanager
def first_failure_raised() -> Iterator[None]:
    """Inside it, a failed program raises at the thread's next call, or else at the end."""
    await_programs()
    earlier = _raises_failures.set(True)
    try:
        yield
        await_programs()
    finally:
        _raises_failures.reset(earlier)


def _unpoisoned_token(tokens: Any, effect: Any, *arguments: Any, **options: Any) -> Any:
    """A failed program's token would make JAX skip the calls of every later one.

    Dropping it only if it has failed by now would let timing choose which calls each worker
    skips, and so pair different calls. So a program is dispatched once the last has finished.
    """
    if effect is ORDER:
        _native.watch_interrupts()
        for queue in traced_queues:
            queue.check_not_interrupting()  # The program may run on another thread.
        await_programs()
    return _token_input(tokens, effect, *arguments, **options)


_token_input = dispatch.RuntimeTokenSet.get_token_input
dispatch.RuntimeTokenSet.get_token_input = _unpoisoned_token  # type: ignore[method-assign,assignment]


def emit_in_place(ctx: Any, operands: Sequence[Any], target: str, **attributes: Any) -> list[Any]:
    """An ordered FFI call, with row-major operands."""
    token = core.abstract_token
    with_token = ctx.replace(avals_in=[token, *ctx.avals_in], avals_out=[token, *ctx.avals_out])
    rule = jax.ffi.ffi_lowering(target, has_side_effect=True)
    token_out, *results = rule(with_token, ctx.tokens_in.get(ORDER), *operands, **attributes)
    _pass_on(ctx, token_out)
    return results


def emit_through_host(ctx: Any, operands: Sequence[Any], function: Callable[..., Any]) -> list[Any]:
    """An ordered call of `function` on copies of the operands in host memory."""
    token = ctx.tokens_in.get(ORDER)
    results, token_out, _ = callback.emit_python_callback(
        ctx, function, token, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=True
    )
    _pass_on(ctx, token_out)
    return list(results)


def _pass_on(ctx: Any, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDER: token})))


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
