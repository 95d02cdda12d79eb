"""Stands in for one object's methods or settings for a while, and leaves its class alone."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def shadowing(target: Any, **values: Any) -> Iterator[None]:
    own = vars(target)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(earlier)
