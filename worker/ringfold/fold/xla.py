"""The private XLA client. Every unstable JAX import of the fold stands here.

The client is synchronous and apart from the user's, whose threads a fold could deadlock with
and whose backends it must not initialise.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir

from ringfold import _native
from ringfold_protos.errors import RingfoldError

NEXT_TILE = "ringfold_next_tile"

WINDOW_START = 4096
_WINDOW_BYTES = 2**48  # Linux maps nothing higher unless it is asked to.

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
    xla_client.register_custom_call_target(
        NEXT_TILE, _native.next_tile_handler, platform="cpu", api_version=1
    )
    return client.local_devices()[0]


@contextmanager
def private_tracing(*, x64: bool) -> Iterator[None]:
    """Keeps this thread's JAX work off the user's devices, and apart from their settings."""
    with (
        jax.default_device(_device()),
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.set_mesh(None),
    ):
        yield


def lower(function: Callable[..., Any], *arguments: Any) -> Any:
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    return traced.lower(lowering_platforms=("cpu",))


def window_type(dtype: np.dtype[Any]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_WINDOW_BYTES // dtype.itemsize,), dtype)  # type: ignore[no-untyped-call]


class Executable:
    """A compiled loop. Its arguments are a pump's address, and a window for each dtype it reads.

    A window is a read-only array laid over the process's address space. A kernel takes a dynamic
    slice of it at the address that the pump names, and so reads a tile where it lies: in the
    caller's array, a receive buffer or shared memory. XLA has no other way to take a pointer
    inside a loop, and copying the tiles in made large folds about 1.5 times as slow. Nothing
    else may read a window, not even `repr`, so windows never leave this class.
    """

    def __init__(self, module: Any, dtypes: Sequence[np.dtype[Any]]) -> None:
        options = xla_client.CompileOptions()
        options.env_option_overrides = list(_COMPILE_OPTIONS.items())
        device = _device()
        self._loaded = device.client.compile_and_load(
            module.operation.get_asm(enable_debug_info=True),
            xla_client.DeviceList((device,)),
            options,
        )
        if self._loaded.get_compiled_memory_stats().temp_size_in_bytes >= _WINDOW_BYTES:
            raise RingfoldError(f"JAX {jax.__version__} would copy the fold's window")
        self._windows = [_window(dtype) for dtype in dtypes]

    def run(self, pump: jax.Array) -> None:
        self._loaded.execute_sharded([pump, *self._windows])

    def hlo(self) -> str:
        return str(self._loaded.hlo_modules()[0].to_string())


def pump_argument(pump: _native.Pump) -> jax.Array:
    return _put(np.array([pump.address], np.uint64))


def stamp(module: Any, function_name: str, label: str | None) -> None:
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


class _Memory:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False)}


@functools.cache
def _window(dtype: np.dtype[Any]) -> jax.Array:
    page = np.zeros(2 * WINDOW_START, np.uint8)
    aligned = page[-page.ctypes.data % WINDOW_START :][:WINDOW_START]
    if _put(aligned.view(dtype)).unsafe_buffer_pointer() != aligned.ctypes.data:
        raise RingfoldError(f"JAX {jax.__version__} cannot read {dtype} memory in place")
    return _put(np.asarray(_Memory(WINDOW_START, _WINDOW_BYTES)).view(dtype))


def _put(array: np.ndarray[Any, Any]) -> jax.Array:
    with private_tracing(x64=True), jax.ensure_compile_time_eval():
        placed: jax.Array = jax.device_put(array, _device(), may_alias=True)
        return placed
