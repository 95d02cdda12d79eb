"""Keeps a thread's calls in order, within a program and from one program to the next."""

import atexit
import contextlib
import contextvars
import time
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import dispatch, effects

from ringfold import _native
from ringfold.calls.queue import CallQueue
from ringfold.jax import failures
from ringfold.member import enrolment

_POLL_SECONDS = 0.002
_EXIT_SECONDS = 5.0


class _Order(effects.Effect):
    """Keeps a thread's calls in program order, over all its groups."""

    def __str__(self) -> str:
        return "ringfold"


class _NeedsToken(effects.Effect):
    """A program that is compiled ahead of time drops its token, unless it has an effect like this,
    which is not ordered."""

    def __str__(self) -> str:
        return "ringfold's token"


ORDER = _Order()
EFFECTS = frozenset({ORDER, _NeedsToken()})
effects.ordered_effects.add_type(_Order)
effects.shardable_ordered_effects.add_type(_Order)
for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_Order)
    _allowed.add_type(_NeedsToken)


_raises_failures = contextvars.ContextVar("ringfold_raises_failures", default=False)
_first_token: contextvars.ContextVar[Any] = contextvars.ContextVar("ringfold_token", default=None)
_fresh_tokens: dict[tuple[Any, ...], Any] = {}
"""By devices. Making one takes longer than a small call does."""
traced_queues: weakref.WeakSet[CallQueue] = weakref.WeakSet()
"""Those of the groups that compiled programs call."""


def await_programs(deadline: float | None = None) -> None:
    """Waits for this thread's jitted calls. A failed program's results keep its error.

    A TPU's program goes on after a call has failed, so there the error is raised here.
    """
    tokens = dispatch.runtime_tokens
    token: Any = tokens.current_tokens.get(ORDER)
    if token is None:
        return
    if token is _first_token.get():  # The program has raised its error already, at its dispatch.
        del tokens.current_tokens[ORDER]
        failures.unreported.clear()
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
        failures.unreported.clear()
        if _raises_failures.get() and deadline is None:
            raise
    if failures.unreported and deadline is None:
        failures.unreported.pop().raise_again()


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


def _unpoisoned_token(tokens: Any, effect: Any, devices: Any) -> Any:
    """A failed program's token would make JAX skip the calls of every later one.

    Dropping it only if it has failed by now would let timing choose which calls each worker
    skips, and so pair different calls. So a program is dispatched once the last has finished.
    """
    if effect is not ORDER:
        return _token_input(tokens, effect, devices)
    _native.watch_interrupts()
    for queue in traced_queues:
        queue.check_not_interrupting()  # The program may run on another thread.
    await_programs()
    # The old token has done its work, and JAX cannot always move it to this program's devices.
    if (token := _fresh_tokens.get(place := tuple(devices))) is None:
        tokens.current_tokens.pop(ORDER, None)
        token = _fresh_tokens[place] = _token_input(tokens, effect, devices)
    tokens.current_tokens[ORDER] = token
    _first_token.set(token)
    return token


_token_input = dispatch.RuntimeTokenSet.get_token_input
dispatch.RuntimeTokenSet.get_token_input = _unpoisoned_token  # type: ignore[method-assign,assignment]
