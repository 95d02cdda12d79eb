"""Checks that a framework has the private names by which an adapter enters its loop."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any


def require(framework: ModuleType, tested: str, names: Mapping[Any, str]) -> None:
    """`names` has, for each class, words such as `_method(first,second)` or `_attribute`.

    An attribute counts if the class has it, or if one of its methods mentions it.
    """
    lacking = [
        f"{owner.__name__}.{word}"
        for owner, words in names.items()
        for word in words.split()
        if not _has(owner, word)
    ]
    if lacking or framework.__version__.split(".")[0] != tested.split(".")[0]:
        raise _unknown(framework, tested, f", which lacks {', '.join(lacking)}" if lacking else "")


@contextlib.contextmanager
def importing(framework: ModuleType, tested: str) -> Iterator[None]:
    """For the imports of private names."""
    try:
        yield
    except ImportError as error:
        raise _unknown(framework, tested, f" ({error})") from None


def _unknown(framework: ModuleType, tested: str, detail: str) -> ImportError:
    return ImportError(
        f"Ringfold does not know {framework.__name__} {framework.__version__}{detail}. It has been "
        f"tested with {tested}: install that release, or a newer Ringfold"
    )


def _has(owner: Any, word: str) -> bool:
    name, is_method, parameters = word.removesuffix(")").partition("(")
    if not is_method:
        return hasattr(owner, name) or name in _mentioned_by(owner)
    if not callable(method := getattr(owner, name, None)):
        return False
    found = [each for each in inspect.signature(method).parameters if each != "self"]
    return found == list(filter(None, parameters.split(",")))


@functools.cache
def _mentioned_by(owner: type) -> set[str]:
    own = (each for kind in owner.__mro__ for each in vars(kind).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, own))
    return {name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names}
