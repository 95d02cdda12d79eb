"""Shortens the dispatch of a program that makes calls, when it runs on one CPU device.

JAX's dispatcher in C++ takes no program with an ordered effect. The one in Python finds the
executable and checks each argument's placement anew every time, which takes far longer than a
small call does. So this remembers both for as long as the arguments stay where they were.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax._src import config, pjit
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla

from ringfold.jax.compat.ordering import ORDER


class _Dispatch(NamedTuple):
    key: Any
    execute: Callable[..., Any]
    compiled: Any


_latest: weakref.WeakKeyDictionary[Any, _Dispatch] = weakref.WeakKeyDictionary()
_general_call = pjit._pjit_call_impl_python


def install() -> None:
    pjit._pjit_call_impl_python = _call_program


def _call_program(*arguments: Any, jaxpr: Any, **options: Any) -> Any:
    if ORDER not in jaxpr.effects:
        return _general_call(*arguments, jaxpr=jaxpr, **options)
    places = list(map(_place_of, arguments))
    key = places, options, config.trace_context()
    if (known := _latest.get(jaxpr)) is not None and known.key == key:
        return known.execute(*arguments), known.compiled, None, []
    _, compiled, profiler, constants = found = _general_call(*arguments, jaxpr=jaxpr, **options)
    if profiler is None and not constants and (execute := _lean_execution(compiled, places)):
        _latest[jaxpr] = _Dispatch(key, execute, compiled)
    return found


def _place_of(x: Any) -> Any:
    """A tuple only for an array that an executable can take as it is."""
    if type(x) is ArrayImpl and not x.is_deleted():
        return x.sharding, x._committed, x._pjrt_layout  # type: ignore[attr-defined]
    if hasattr(x, "_base_array"):  # A random key.
        return [type(x), _place_of(x._base_array)]
    return [type(x), getattr(x, "sharding", None)]


def _lean_execution(compiled: Any, places: Sequence[Any]) -> Callable[..., Any] | None:
    """JAX's own execution, which passes on as they are the arguments that lie in their place."""
    execute = compiled.unsafe_call
    if not isinstance(execute, pxla.ExecuteReplicated) or execute.mut:
        return None
    shardings, layouts = compiled._in_shardings, compiled._dispatch_in_layouts
    if [device.platform for device in execute._local_devices] != ["cpu"] or any(layouts):
        return None
    kept = (place for index, place in enumerate(places) if index in execute.kept_var_idx)
    moved = [
        (index, sharding)
        for index, (place, sharding) in enumerate(zip(kept, shardings, strict=True))
        if not isinstance(place, tuple) or place[0] != sharding or not _is_row_major(place[2])
    ]

    def place_inputs(inputs: list[Any]) -> list[Any]:
        for index, sharding in moved:
            inputs[index] = pxla.cc_shard_arg(inputs[index], sharding, None)
        return inputs

    lean: Callable[..., Any] = copy.copy(execute)
    lean.in_handler = place_inputs  # type: ignore[attr-defined]
    return lean


def _is_row_major(layout: Any) -> bool:
    order = list(layout._xla_layout().minor_to_major())
    return order == sorted(order, reverse=True)
