"""Which kind of source a script's data is."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ringfold.elastic.seeds import Generators
from ringfold.elastic.sources.base import Source
from ringfold.elastic.sources.indices import Indices, Permutations
from ringfold.elastic.sources.numbered import Listed, Numbered
from ringfold.elastic.sources.streams import Stream

if TYPE_CHECKING:
    from ringfold.elastic.sources.loading import Loadings


class Sources:
    """Makes them for one `Elastic`, and keeps what they share from loop to loop."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._loadings: Loadings | None = None

    def of(self, data: Any, *, is_read_once: bool = False) -> Source:
        if "torch" in sys.modules and isinstance(data, sys.modules["torch"].utils.data.DataLoader):
            from ringfold.elastic.sources import loaders, loading

            self._loadings = self._loadings or loading.Loadings()
            return loaders.loader_source(data, self._loadings)
        return _source_of(data, self._generators, is_read_once=is_read_once)

    def close(self) -> None:
        if self._loadings is not None:
            self._loadings.close()


def _source_of(data: Any, generators: Generators, *, is_read_once: bool) -> Source:
    if isinstance(data, Indices):
        return Permutations(data)
    if isinstance(data, Iterator) and not is_read_once:
        raise TypeError(
            f"a {type(data).__name__} is a stream that cannot be repeated, so no joiner or resumed "
            "job could find its place in it. Pass the iterable, or the generator's function"
        )
    if inspect.isgeneratorfunction(data):
        return Stream(_Generated(data), None, generators)
    if not isinstance(data, str | bytes | Mapping):
        if _is_sequence(data):
            if not len(data) and not is_read_once:
                raise ValueError(f"the {type(data).__name__} has no batches")
            kind = Listed if isinstance(data, list | tuple | np.ndarray) else Numbered
            return kind(data.__getitem__, len(data), generators)
        if isinstance(data, Iterable):
            return Stream(data, data, generators)
        if callable(data):
            return Numbered(data, None, generators)
    raise TypeError(
        "a source is a DataLoader, a ringfold.Indices, a sequence or an iterable of batches, or a "
        f"function of a batch's number, but not a {type(data).__name__}"
    )


def _is_sequence(data: Any) -> bool:
    """An `IterableDataset` may have a length, but its `__getitem__` gives no batch."""
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream


class _Generated:
    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return self._function()
