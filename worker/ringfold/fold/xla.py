"""The one module that touches XLA's internals: a private client, and what is in an executable.

The client is synchronous and apart from the user's, whose threads a fold could deadlock with
and whose backends it must not initialise.
"""

import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from google.protobuf import empty_pb2, proto
from jax._src import core
from jaxlib import xla_client
from jaxlib.mlir import ir

from ringfold import _native
from ringfold.fold import xla_executable_pb2
from ringfold.fold.folds import Argument, MachineCode
from ringfold.values.dtypes import Array

ALIGNMENT_BYTES = 64
"""XLA's machine code assumes that every buffer starts at a multiple of this."""

_COMPILE_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # A tile is too small to share between threads. The simplifier would turn a mean's division
    # into a product with the reciprocal, which rounds twice.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,algsimp",
    # XLA_FLAGS must not be able to drop a NaN or reorder a sum.
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
    "xla_allow_excess_precision": False,
}


@functools.cache
def _device() -> Any:
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


@contextmanager
def private_tracing(*, x64: bool) -> Iterator[None]:
    """Keeps this thread's JAX work off the user's devices, and apart from their settings."""
    with (
        _outside_traces(),
        jax.default_device(_device()),
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@contextmanager
def _outside_traces() -> Iterator[None]:
    """A first call can come from inside any transformation, and under any mesh."""
    axes = core.get_axis_env()
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        with core.eval_context(), jax.set_mesh(None):
            yield
    finally:
        core.trace_ctx.set_axis_env(axes)


def lower(function: Callable[..., Any], *arguments: Any, donates: Sequence[int] = ()) -> Any:
    traced = jax.jit(function, keep_unused=True, donate_argnums=donates).trace(*arguments)
    return traced.lower(lowering_platforms=("cpu",))


class Executable:
    """A compiled function of arrays, with one result.

    `label` becomes the `op_name` of the instructions of any inner function named `reducer`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Sequence[jax.ShapeDtypeStruct],
        label: str | None,
        donates: Sequence[int] = (),
    ) -> None:
        with private_tracing(x64=True):
            module = lower(function, *parameters, donates=donates).compiler_ir()
        _stamp(module, "reducer", label)
        options = xla_client.CompileOptions()
        options.env_option_overrides = list(_COMPILE_OPTIONS.items())
        self._loaded = _device().client.compile_and_load(
            module.operation.get_asm(enable_debug_info=True),
            xla_client.DeviceList((_device(),)),
            options,
        )

    def execute(self, *arguments: Array) -> Array:
        """An ordinary execution, through XLA's runtime."""
        with private_tracing(x64=True), jax.ensure_compile_time_eval():
            placed = [jax.device_put(each, _device(), may_alias=False) for each in arguments]
            results = self._loaded.execute_sharded(placed)
            return np.asarray(results.disassemble_into_single_device_arrays()[0][0])

    def hlo(self) -> str:
        return str(self._loaded.hlo_modules()[0].to_string())

    def machine_code(self) -> MachineCode:
        """For an executable that updates a slice of its first parameter. It raises for others."""
        serialized = io.BytesIO(_device().client.serialize_executable(self._loaded))
        proto.parse_length_prefixed(empty_pb2.Empty, serialized)  # The client's own header.
        compilation = xla_executable_pb2.Executable.FromString(serialized.read()).compilation
        memory = _Memory(compilation)
        launches, target_writers = [], []
        for thunk in compilation.sequence.thunks:
            kernel, grid = thunk.kernel, thunk.kernel.workgroups
            if (grid.x, grid.y, grid.z) != (1, 1, 1):
                raise ValueError(f"a thunk of kind {thunk.kind!r} needs XLA's runtime")
            arguments = [
                memory.argument(each.slice) for each in (*kernel.arguments, *kernel.results)
            ]
            launches.append((kernel.symbol, arguments))
            if any(memory.is_parameter(each.slice) for each in kernel.results):
                target_writers.append(kernel.symbol)
        # Anything but an update in place would rewrite the bytes round the slice, which belong to
        # others. No comparison of results could show that, since it writes the same values back.
        in_place = re.search(r"ROOT \S+ = \S+ dynamic-update-slice\(%?(param|Arg)", self.hlo())
        if len(target_writers) != 1 or not in_place:
            raise ValueError("XLA does not update the target in place")
        objects = [each.contents for each in compilation.objects]
        return MachineCode(objects, launches, bytes(memory.constants), memory.temporary_bytes)


class _Memory:
    """Places an executable's allocations among the buffers of a direct kernel."""

    def __init__(self, compilation: xla_executable_pb2.Compilation) -> None:
        self.constants = bytearray()
        self.temporary_bytes = 0
        self._places: dict[int, tuple[_native.Buffer, int]] = {}
        computations = compilation.module.module.computations
        literals = {i.id: i.literal for each in computations for i in each.instructions}
        definers = {b.id: b.defined_at.instruction for b in compilation.assignment.buffers}
        for allocation in compilation.assignment.allocations:
            whole_lines = allocation.bytes + -allocation.bytes % ALIGNMENT_BYTES
            if allocation.is_parameter:
                place = _native.Buffer(allocation.parameter_number), 0
            elif allocation.is_constant:
                place = _native.Buffer.CONSTANTS, len(self.constants)
                value = _bytes_of(literals[definers[allocation.assigned[0].buffer]])
                if len(value) != allocation.bytes:
                    raise ValueError("a constant has a type that cannot be read")
                self.constants += value.ljust(whole_lines, b"\0")
            else:
                place = _native.Buffer.TEMPORARIES, self.temporary_bytes
                self.temporary_bytes += whole_lines
            self._places[allocation.index] = place

    def argument(self, slice_: xla_executable_pb2.Slice) -> Argument:
        buffer, start = self._places[slice_.allocation]
        return buffer.value, start + slice_.offset, slice_.bytes

    def is_parameter(self, slice_: xla_executable_pb2.Slice) -> bool:
        buffer = self._places[slice_.allocation][0]
        return buffer not in (_native.Buffer.CONSTANTS, _native.Buffer.TEMPORARIES)


def _bytes_of(literal: xla_executable_pb2.Literal) -> bytes:
    return b"".join(
        value if isinstance(value, bytes) else np.array(value, field.name).tobytes()
        for field, value in literal.ListFields()
    )


def _stamp(module: Any, function_name: str, label: str | None) -> None:
    """Gives `label` to the instructions of a function and its callees, and clears all others."""
    functions = {function.name.value: function for function in module.body.operations}
    labelled = [name for name in functions if label and name.startswith(function_name)]
    for name in labelled:
        calls = (op for op in _operations(functions[name]) if op.name == "func.call")
        labelled += {call.attributes["callee"].value for call in calls} - set(labelled)
    with module.context:
        for name, function in functions.items():
            for argument in function.arguments:
                argument.set_location(ir.Location.unknown())
            for op in _operations(function):
                op.location = ir.Location.unknown()
                if name in labelled and op.name != "func.call":
                    op_type = op.name.rpartition(".")[2]
                    op.location = ir.Location.name(f"{op_type}:", ir.Location.name(label or ""))


def _operations(parent: Any) -> Iterator[Any]:
    for region in parent.regions:
        for block in region:
            for op in block:
                yield op.operation
                yield from _operations(op)
