"""Lowers an operation to a custom call on the CPU, and to a host callback anywhere else."""

import collections
import functools
import hashlib
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ringfold import _native
from ringfold.jax import failures, placement
from ringfold.jax.compat import lowering as compat
from ringfold.jax.compat import ordering
from ringfold.jax.jit_call import JitCall
from ringfold.jax.operation import Operation
from ringfold.jax.sharded_call import ShardedCall
from ringfold.member.dispatcher import Dispatcher
from ringfold.values.dtypes import FLOAT0, Array, Spec, family
from ringfold.values.jax_arrays import is_key, spec_of

logger = logging.getLogger("ringfold")

Emit = Callable[[Any, Sequence[Any], "_Registration"], list[Any]]

_TARGETS = {JitCall: "ringfold_collective", ShardedCall: "ringfold_sharded_collective"}
jax.ffi.register_ffi_target(_TARGETS[JitCall], _native.jit_handler, platform="cpu")
jax.ffi.register_ffi_target(_TARGETS[ShardedCall], _native.sharded_jit_handler, platform="cpu")


def in_place(ctx: Any, *operands: Any, operation: Operation) -> list[Any]:
    return _lower(ctx, operands, operation, _emit_custom_call)


def through_host(ctx: Any, *operands: Any, operation: Operation) -> list[Any]:
    return _lower(ctx, operands, operation, _emit_callback)


def _lower(ctx: Any, operands: Sequence[Any], operation: Operation, emit: Emit) -> list[Any]:
    devices, inputs = compat.devices_of(ctx), list(map(spec_of, ctx.avals_in))
    if devices.mesh.size > 1:
        run = _across_devices(ctx.avals_in, operation, devices, emit)
    else:
        registration = _Registration.of(operation, inputs, lambda: JitCall(operation, inputs))
        if all(aval.dtype == spec.dtype for aval, spec in zip(ctx.avals_in, inputs, strict=True)):
            return emit(ctx, operands, registration)
        run = functools.partial(_call_p.bind, registration=registration, emit=emit)

    def program(*xs: Any) -> list[Any]:
        return list(map(_from_carrier, run(*map(_to_carrier, xs, inputs)), ctx.avals_out))

    return compat.emit_function(ctx, operands, program, devices)


def _to_carrier(x: Any, spec: Spec) -> Any:
    if is_key(x):
        return jax.random.key_data(x)
    return jnp.zeros(spec.shape, spec.dtype) if x.dtype == FLOAT0 else x.astype(spec.dtype)


def _from_carrier(x: Any, aval: Any) -> Any:
    if is_key(aval):
        return jax.random.wrap_key_data(x, dtype=aval.dtype)
    return np.zeros(aval.shape, FLOAT0) if aval.dtype == FLOAT0 else x.astype(aval.dtype)


# Several devices.


def _across_devices(
    avals: Sequence[Any], operation: Operation, devices: compat.Devices, emit: Emit
) -> Callable[..., Any]:
    mesh, inputs = devices.mesh, list(map(spec_of, avals))
    outputs = operation.outputs_for(inputs)
    varying = [devices.varying_axes(aval) for aval in avals] if devices.is_manual else None
    if varying is not None:
        leaves = list(
            map(placement.under_shard_map, [devices] * len(avals), inputs, outputs, varying)
        )
    else:
        place = functools.partial(placement.under_jit, is_elementwise=operation.is_elementwise)
        leaves = [place(devices, *specs) for specs in zip(inputs, outputs, strict=True)]
    registration = _Registration.of(
        operation,
        inputs,
        lambda: ShardedCall(operation, leaves, devices.local),
        layout=(mesh.shape_tuple, devices.processes, varying),
    )

    def on_each_device(*xs: Any) -> Any:
        position = jax.lax.axis_index(mesh.axis_names)
        return _call_p.bind(position, *xs, registration=registration, emit=emit)

    def partitions(held: Spec, whole: Spec) -> Any:
        return jax.P() if held == whole else jax.P(mesh.axis_names)

    def resharded(*xs: Any) -> list[Any]:
        """The barriers keep the call's own sharding from spreading to the rest of the program."""
        given = [_barrier_p.bind(x) for x in xs]
        results = jax.shard_map(
            on_each_device,
            mesh=mesh,
            in_specs=tuple(map(partitions, (leaf.input for leaf in leaves), inputs)),
            out_specs=list(map(partitions, (leaf.output for leaf in leaves), outputs)),
            check_vma=False,
        )(
            *(
                x if x.shape == leaf.input.shape else x.ravel()
                for x, leaf in zip(given, leaves, strict=True)
            )
        )
        results = [
            _barrier_p.bind(y.reshape(s.shape)) for y, s in zip(results, outputs, strict=True)
        ]
        return list(map(_sharded_like, results, xs))

    return on_each_device if devices.is_manual else resharded


def _sharded_like(result: Any, x: Any) -> Any:
    """`like` only tells the compiler which axis is which, and is never computed."""
    like = x
    if result.ndim > x.ndim:
        like = jnp.broadcast_to(x, result.shape)
    elif result.shape != x.shape:
        more_rows = [(0, len(result) - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
        like = jax.lax.pad(x, jnp.zeros((), x.dtype), more_rows)
    return _alike_p.bind(result, like)


# The call itself.


class _Registration:
    """Lets programs name a call by a number, which is a digest of all that the call does.

    One program thus always lowers to one text, and JAX's persistent cache can find it again.
    JAX drops this object with the last such program, even one that is still waiting to run. So the
    native entry then joins those that were dropped most recently, and lives on for a while.
    """

    _live: ClassVar[weakref.WeakValueDictionary[int, "_Registration"]] = (
        weakref.WeakValueDictionary()
    )
    _dropped: ClassVar[collections.deque[_native.JitRegistration]] = collections.deque(maxlen=4096)
    _groups: ClassVar[weakref.WeakKeyDictionary[Dispatcher, int]] = weakref.WeakKeyDictionary()
    _group_numbers = itertools.count()

    def __init__(self, number: int, call: JitCall | ShardedCall) -> None:
        self.number, self.call = number, call
        weakref.finalize(self, self._dropped.append, _native.JitRegistration(number, call))

    @classmethod
    def of(
        cls,
        operation: Operation,
        inputs: list[Spec],
        make_call: Callable[[], JitCall | ShardedCall],
        layout: object = None,
    ) -> "_Registration":
        if operation.dispatcher not in cls._groups:
            cls._groups[operation.dispatcher] = next(cls._group_numbers)
        signature = operation.prepared_for(inputs).collective.signature.named(operation.name)
        group = cls._groups[operation.dispatcher]
        text = repr(
            (group, signature, operation.place, operation.rows, list(map(str, inputs)), layout)
        )
        number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)
        return cls._live.get(number) or cls._live.setdefault(number, cls(number, make_call()))


def _emit_custom_call(ctx: Any, operands: Sequence[Any], registration: _Registration) -> list[Any]:
    ctx.module_context.add_keepalive(registration)
    if isinstance(registration.call, ShardedCall) and not compat.CACHES_SHARDED_PROGRAMS:
        compat.keep_out_of_cache(ctx)
    target = _TARGETS[type(registration.call)]
    return compat.emit_in_place(ctx, operands, target, call=np.int64(registration.number))


def _emit_callback(ctx: Any, operands: Sequence[Any], registration: _Registration) -> list[Any]:
    call, can_fail = registration.call, compat.callback_can_fail_program(ctx)

    def run(*inputs: Array) -> tuple[Array, ...]:
        # A program that has gone on after a failure must not send what it has computed since.
        end: list[Array] | failures.Failure | None = next(iter(failures.unreported.copy()), None)
        if end is None:
            _native.count_program_calls(1)
            end = call.run_on_host([np.asarray(x, order="C") for x in inputs])
            _native.count_program_calls(-1)
        if isinstance(end, list):
            return tuple(end)
        if not failures.unreported and not can_fail:
            logger.error(
                "a jitted call has failed, and its program's results are void: %s", end.text
            )
        failures.unreported.append(end)
        if can_fail:
            raise RuntimeError(end.text)
        return tuple(map(_void, call.outputs))

    return compat.emit_through_host(ctx, operands, run)


def _void(spec: Spec) -> Array:
    return np.full(
        spec.shape, np.nan if family(spec.dtype) in ("float", "complex") else 0, spec.dtype
    )


# These primitives exist only while an operation is being lowered.

_call_p: Any = Primitive("ringfold_call")
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(
    lambda *_, registration, emit: (
        [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in registration.call.outputs],
        {ordering.ORDER},
    )
)
mlir.register_lowering(
    _call_p, lambda ctx, *xs, registration, emit: emit(ctx, xs, registration), cacheable=False
)

_barrier_p: Any = Primitive("ringfold_propagation_barrier")
_barrier_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_barrier_p, compat.emit_propagation_barrier)

_alike_p: Any = Primitive("ringfold_sharded_alike")
_alike_p.def_abstract_eval(lambda x, like: x)
mlir.register_lowering(_alike_p, compat.emit_sharded_alike, cacheable=False)
