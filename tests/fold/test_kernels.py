"""XLA's kernels on the direct path, against the same kernels through XLA's runtime."""

import ctypes
import mmap
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from ringfold import Reducer
from ringfold.fold import kernels, xla
from ringfold.fold.codecs import Plain
from ringfold.fold.compiling import specs_for
from ringfold.fold.kernels import KernelSpec, compile_kernel
from ringfold.fold.table import fold_for
from ringfold.fold.tracing import trace
from ringfold.values.dtypes import family
from tests.support import slow
from tests.support.values import COMPLEX, FLOATS, OPS, dtype_named

LINE, CANARY = 64, 0xA5
TABLE = np.arange(256, dtype=np.int32) * 7919
REDUCERS = {
    "hypot": (Reducer(jnp.hypot), "float32"),
    "logaddexp": (Reducer(jnp.logaddexp, finish=lambda t, n: t - jnp.log(1.0 * n)), "float64"),
    "libm": (Reducer(lambda a, b: jnp.arctan2(a, b) + jnp.arctan2(b, a)), "float32"),
    "a table": (Reducer(lambda a, b: jnp.asarray(TABLE)[(a ^ b) & 255]), "int32"),
}


def specs_of(op, dtype, compress=None):
    fold = fold_for(op, dtype_named(dtype), compress)
    assert fold.obstacle is None
    specs = specs_for(trace(op, dtype_named(dtype)), dtype_named(dtype), compress)
    return set(filter(None, specs.values()))


def nbytes(codec, count):
    elements, block_bytes = codec.block
    return -(-count // elements) * block_bytes


def operand(codec, count, random):
    """Any bits of an integer. Floats include zeros, infinities and NaN, but no subnormals."""
    if codec.block[0] > 1:
        blocks = random.integers(-128, 128, (-(-count // codec.block[0]), codec.block[1]), np.int8)
        scales = random.uniform(0.5, 2, (len(blocks), 1)).astype(codec.scale_dtype)
        blocks[:, -codec.scale_dtype.itemsize :] = scales.view(np.int8)
        return blocks.ravel().view(np.uint8)
    if family(codec.storage) in ("bool", "integer"):
        limit = 2 if codec.storage == np.bool_ else 256
        return random.integers(0, limit, nbytes(codec, count), np.uint8)
    parts = random.uniform(0.25, 4, (count, 2)) * random.choice([-1, 1], (count, 2))
    special = random.choice([0.0, -0.0, np.inf, -np.inf, np.nan], (count, 2))
    parts = np.where(random.random((count, 2)) < 0.05, special, parts)
    numbers = parts.view(complex)[:, 0] if codec.storage.name in COMPLEX else parts[:, 0]
    return numbers.astype(codec.storage).view(np.uint8)


def placed(data, offset):
    """A copy that starts `offset` bytes into a cache line, and all the memory round it."""
    memory = np.full(len(data) + 4 * LINE, CANARY, np.uint8)
    start = -memory.ctypes.data % LINE + LINE + offset
    memory[start : start + len(data)] = data
    return memory[start : start + len(data)], memory


def result(kernel, spec, sources, count, offset=0):
    target, memory = placed(np.zeros(nbytes(spec.target, count), np.uint8), offset)
    moved = [placed(data, offset * (3 + 4 * i) % LINE)[0] for i, data in enumerate(sources)]
    kernel.native.apply(target, moved, count, 3)
    found = target.copy()
    target.fill(CANARY)
    assert (memory == CANARY).all(), "the kernel wrote outside its target"
    return found


def with_one_nan(codec, data):
    if codec.storage.name not in FLOATS + COMPLEX:
        return data.tobytes()
    numbers = data.view(codec.storage)
    parts = numbers.view(numbers.real.dtype) if codec.storage.name in COMPLEX else numbers
    wide = parts.astype(np.float64)
    return np.where(np.isnan(wide), np.nan, wide).tobytes()


def assert_the_paths_agree(spec):
    random, tile = np.random.default_rng(0), spec.tile_elements
    direct, executed = compile_kernel(spec), kernels._executed_kernel(spec, "a test")
    for count in (1, tile - 1, tile, tile + 1, 3 * tile - 1):
        sources = [operand(codec, count, random) for codec in spec.sources]
        (found,) = {result(direct, spec, sources, count, at).tobytes() for at in range(LINE)}
        if count > tile:  # The other path has one executable for these, and compiling is slow.
            longest = sources, count
            expected = result(executed, spec, sources, count, offset=count % LINE)
            found = np.frombuffer(found, np.uint8)
            assert with_one_nan(spec.target, found) == with_one_nan(spec.target, expected)
    codecs = (getattr(each, "codec", each) for each in (spec.target, *spec.sources))
    if all(codec.block[0] == 1 for codec in codecs):  # A block's scale depends on all of it.
        whole = result(direct, spec, *longest)
        for count in (1, tile - 1, tile):
            starts = [x[: nbytes(c, count)] for c, x in zip(spec.sources, longest[0], strict=True)]
            assert whole.tobytes().startswith(result(direct, spec, starts, count).tobytes())


@pytest.mark.parametrize("op", [slow(op) if op in ("prod", "min") else op for op in OPS])
def test_both_paths_give_the_same_values_at_every_alignment_and_length(op):
    for spec in set().union(*(specs_of(op, dtype) for dtype in OPS[op][1])):
        assert_the_paths_agree(spec)


@pytest.mark.parametrize("name", REDUCERS)
def test_so_do_reducers(name):
    for spec in specs_of(*REDUCERS[name]):
        assert_the_paths_agree(spec)


@pytest.mark.parametrize("compress", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_so_do_codecs(compress, dtype):
    for spec in specs_of("mean", dtype, compress):
        assert_the_paths_agree(spec)


def between_unmapped_pages(data, at_end):
    pages = -(-len(data) // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    inner = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    view = inner[-len(data) :] if at_end else inner[: len(data)]
    view[:] = data
    return view


def test_a_kernel_does_not_even_read_or_rewrite_the_bytes_round_its_operands(cluster):
    def run_against_the_edges(_):
        random, runs = np.random.default_rng(0), 0
        for spec in specs_of("sum", "bfloat16") | specs_of("max", "bool") | specs_of("sum", "f8"):
            for count in (5, spec.tile_elements, 2 * spec.tile_elements + 1):
                for at_end in (False, True):
                    target, *sources = (
                        between_unmapped_pages(operand(codec, count, random), at_end)
                        for codec in (spec.target, *spec.sources)
                    )
                    compile_kernel(spec).native.apply(target, sources, count, 2)
                    runs += 1
        return runs

    assert cluster.worker().run(run_against_the_edges) > 0


def float32_spec(op):
    plain = Plain(np.dtype(np.float32))
    return KernelSpec(trace(op, plain.storage), (plain, plain), plain, False)


def add(kernel, a, b):
    total, a, b = np.zeros(1, np.float32), np.full(1, a, np.float32), np.full(1, b, np.float32)
    kernel.native.apply(total, [a, b], 1, 2)
    return total[0]


def test_a_direct_sum_keeps_subnormals_and_rounds_to_nearest_whatever_the_threads_mode(cluster):
    def add_in_another_mode(_):
        libm, kernel = ctypes.CDLL("libm.so.6"), compile_kernel(float32_spec("sum"))
        terms = np.array([[1e-40, 1], [1e-40, 2**-30]], np.float32)
        total, environment = np.zeros(2, np.float32), (ctypes.c_uint32 * 8)()
        libm.fegetenv(environment)
        usual = environment[7]
        environment[7] |= 0x8040 | 0x4000  # In MXCSR: flush to zero, and round upwards.
        libm.fesetenv(environment)
        kernel.native.apply(total, list(terms), 2, 2)
        libm.fegetenv(environment)
        mode, environment[7] = environment[7], usual
        libm.fesetenv(environment)
        return total.tobytes() == (terms[0] + terms[1]).tobytes(), mode & 0xC040

    assert cluster.worker().run(add_in_another_mode) == (True, 0xC040)


def test_loaded_code_is_never_writable(cluster):
    def writable_code(_):
        fold_for("mean", np.dtype(np.float32), None)
        return re.findall(r".* rwx. .*", Path("/proc/self/maps").read_text())

    assert cluster.worker().run(writable_code) == []


PLANTED = {
    "other bits": lambda code, wrong: wrong,
    "cut short": lambda code, _: type(code)([code.objects[0][:200]], code.launches, b"", 0),
    "lacks": lambda code, _: type(code)([], code.launches, b"", 0),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_code_that_fails_its_check_is_replaced_by_ordinary_executions(monkeypatch, caplog, cause):
    wrong, real = (
        kernels.compile_tiles(float32_spec("max")).machine_code(),
        xla.Executable.machine_code,
    )
    monkeypatch.setattr(xla.Executable, "machine_code", lambda e: PLANTED[cause](real(e), wrong))
    first, second = (compile_kernel.__wrapped__(float32_spec("sum")) for _ in range(2))
    assert cause in first.obstacle and add(first, 2, 3) == add(second, 2, 3) == 5
    assert caplog.text.count(cause) == 1


def test_a_reducer_with_a_loop_works():
    """Older jaxlibs leave the loop to XLA's runtime, and newer ones compile it into the kernel."""
    plain = Plain(np.dtype(np.int32))
    kernel = compile_kernel(
        KernelSpec(trace(Reducer(jnp.gcd), plain.storage), (plain, plain), plain, False)
    )
    found, terms = np.zeros(2, np.int32), np.array([[12, 35], [18, 14]], np.int32)
    kernel.native.apply(found, list(terms), 2, 2)
    assert found.tolist() == [6, 7]
