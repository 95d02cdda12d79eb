"""XLA carries only an error's text out of a program. This finds the error again."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from ringfold.jax import compat

_recent: collections.deque[tuple[str, Callable[[], NoReturn]]] = collections.deque(maxlen=64)


def remember(error: BaseException, raise_again: Callable[[], NoReturn]) -> str:
    """Returns the text for XLA to fail with. Any thread may call it."""
    text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
    _recent.appendleft((text, raise_again))
    return text


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    """Waits for the jitted calls made inside it, and raises a failed one's own Ringfold error.

    Outside it, the same failure is a `jax.errors.JaxRuntimeError` when a result is first used.
    """
    try:
        with compat.first_failure_raised():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as failure:
        compat.await_programs()
        for text, raise_again in list(_recent):
            if text in str(failure):
                raise_again()
        raise
