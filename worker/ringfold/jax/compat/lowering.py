"""The pieces of a lowering rule: custom calls, sharding annotations, and the program's devices."""

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import callback, config, core, dispatch, shard_map, sharding_impls
from jax._src.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from ringfold.jax.compat.ordering import ORDER

# Above the numbers that JAX gives to groups of its own.
_FIRST_SHARDING_GROUP = 2**30

CACHES_SHARDED_PROGRAMS = jax.__version_info__ >= (0, 12, 2)
"""jaxlib 0.10.2 crashes when it serializes a program that has a token and several devices."""

needs_devices = dispatch.prim_requires_devices_during_lowering.add
_outer_context: contextvars.ContextVar[Any] = contextvars.ContextVar("ringfold_outer_context")
_sharding_groups: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Devices:
    """Those that a program runs on, at the place of one call."""

    mesh: AbstractMesh
    is_manual: bool
    """Whether the call is inside `shard_map`, where each device has a value of its own."""
    tracks_variation: bool
    """Whether each value's type then says along which axes it varies."""
    processes: tuple[int, ...]
    """Which process has each device, in the mesh's order."""
    local: tuple[int, ...]
    """The positions of this process's devices in that order."""

    def varying_axes(self, aval: Any) -> list[str]:
        """Under `shard_map`, those along which the devices' values may differ."""
        axes = aval.manual_axis_type.varying | aval.manual_axis_type.unreduced
        return [name for name in self.mesh.axis_names if name in axes or not self.tracks_variation]


def devices_of(ctx: Any) -> Devices:
    context = ctx.module_context.axis_context
    is_manual = isinstance(context, sharding_impls.SPMDAxisContext)
    mesh = jax.sharding.get_abstract_mesh()
    if is_manual:
        mesh, context = context.mesh.abstract_mesh, _outer_context.get()
    elif mesh.size != context.num_devices or mesh.empty:
        mesh = AbstractMesh((context.num_devices,), ("ringfold",))
    if mesh.size > 1 and not is_manual and not config.use_shardy_partitioner.value:
        raise NotImplementedError("ringfold.jax needs jax_use_shardy_partitioner, or shard_map")
    kind = AxisType.Manual if is_manual else AxisType.Auto
    assignment = context.device_assignment or ()
    processes = tuple(device.process_index for device in assignment) or (0,) * mesh.size
    own = assignment[0].client.process_index() if assignment else 0
    return Devices(
        mesh.update_axis_types(dict.fromkeys(mesh.axis_names, kind)),
        is_manual,
        config._check_vma.value,
        processes,
        tuple(position for position, process in enumerate(processes) if process == own),
    )


def _lower_shard_map(ctx: Any, *operands: Any, **parameters: Any) -> Any:
    """JAX tells the rules inside `shard_map` nothing of the devices, so this passes that on."""
    axes, manual = parameters["mesh"].axis_names, parameters["newly_manual_axes"]
    if ORDER in parameters["jaxpr"].effects and set(axes) != set(manual):
        # XLA aborts the process when a token passes through such a region.
        raise NotImplementedError(
            f"ringfold.jax cannot be called in a shard_map over only some of the axes {axes}. "
            "Map all of them at once, or make the call outside it"
        )
    earlier = _outer_context.set(ctx.module_context.axis_context)
    try:
        return _shard_map_entry.rule(ctx, *operands, **parameters)
    finally:
        _outer_context.reset(earlier)


_shard_map_entry = mlir._lowerings[shard_map.shard_map_p]
mlir._lowerings[shard_map.shard_map_p] = dataclasses.replace(
    _shard_map_entry, rule=_lower_shard_map
)


def keep_out_of_cache(ctx: Any) -> None:
    """JAX never writes a program that has a host callback, even one that nothing calls."""
    ctx.module_context.add_host_callback(lambda: None)


def emit_function(
    ctx: Any, operands: Sequence[Any], function: Callable[..., Any], devices: Devices
) -> list[Any]:
    """Traces `function` on types that say nothing of shardings, and then restores the results'."""

    def bare(avals: Sequence[Any]) -> list[Any]:
        return [core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    with jax.sharding.use_abstract_mesh(devices.mesh), config._check_vma(False):
        inner = ctx.replace(avals_in=bare(ctx.avals_in), avals_out=bare(ctx.avals_out))
        results = mlir.lower_fun(function)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    pairs = zip(results, ctx.avals_out, strict=True)
    return [mlir.lower_with_sharding_in_types(ctx, result, aval) for result, aval in pairs]


def emit_propagation_barrier(ctx: Any, value: Any) -> list[Any]:
    """No sharding is inferred across it, in either direction."""
    no_direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return [sdy.PropagationBarrierOp(value, no_direction).result]


def emit_sharded_alike(ctx: Any, value: Any, like: Any) -> list[Any]:
    """Groups are counted for each module, so that one program always lowers to one text."""
    module = ctx.module_context.module
    group = _sharding_groups[module] = _sharding_groups.get(module, _FIRST_SHARDING_GROUP) + 1
    sdy.sharding_group(value, group)
    sdy.sharding_group(like, group)
    return [value]


def emit_in_place(ctx: Any, operands: Sequence[Any], target: str, **attributes: Any) -> list[Any]:
    """An ordered FFI call, with row-major operands."""
    token = core.abstract_token
    with_token = ctx.replace(avals_in=[token, *ctx.avals_in], avals_out=[token, *ctx.avals_out])
    rule = jax.ffi.ffi_lowering(target, has_side_effect=True)
    token_out, *results = rule(with_token, ctx.tokens_in.get(ORDER), *operands, **attributes)
    _pass_on(ctx, token_out)
    return results


def callback_can_fail_program(ctx: Any) -> bool:
    """On a TPU, XLA's source shows a program going on with unfilled buffers instead."""
    return "tpu" not in ctx.module_context.platforms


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
