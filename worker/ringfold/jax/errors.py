"""`typed_errors`, which finds Ringfold's own error behind that of a failed program."""

import contextlib
from collections.abc import Iterator

import jax

from ringfold.jax import failures
from ringfold.jax.compat import ordering


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    """Waits for the jitted calls made inside it, and raises a failed one's own Ringfold error.

    Outside it, the same failure is a `jax.errors.JaxRuntimeError` when a result is first used.
    """
    try:
        with ordering.first_failure_raised():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        ordering.await_programs()
        for failure in list(failures.recent):
            if failure.text in str(error):
                failure.raise_again()
        raise
