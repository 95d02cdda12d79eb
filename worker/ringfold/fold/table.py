"""The table of kernels for one reducer, dtype and compression."""

import functools
import hashlib
import threading

from ringfold import _native
from ringfold.fold.codecs import Codec, Plain, codec_for
from ringfold.fold.forms import Form
from ringfold.fold.kernels import KernelSpec, compile_kernel, compile_tiles, tile_elements
from ringfold.fold.ops import Op
from ringfold.fold.tracing import TracedReducer, trace
from ringfold.values.dtypes import Dtype

RAW, PARTIAL, CODED = Form.RAW, Form.PARTIAL, Form.CODED

_Use = tuple[tuple[Form, ...], Form, bool]
"""What a step asks of a kernel: its sources' forms, its target's, and whether it finishes."""

_PLAIN_USES: list[_Use] = [
    ((RAW,), RAW, True),
    *(
        (sources, target, finishes)
        for sources in [(RAW, RAW), (PARTIAL, RAW), (PARTIAL, PARTIAL)]
        for target, finishes in [(PARTIAL, False), (RAW, True)]
    ),
]
_COMPRESSED_USES: list[_Use] = [
    ((RAW,), RAW, True),
    ((RAW,), CODED, False),
    ((PARTIAL,), CODED, False),
    ((CODED,), RAW, False),
    ((RAW, RAW), PARTIAL, False),
    ((RAW, RAW), CODED, False),
    *(
        (sources, target, finishes)
        for sources in [(CODED, RAW), (CODED, PARTIAL), (CODED, CODED), (PARTIAL, RAW)]
        for target, finishes in [(PARTIAL, False), (CODED, False), (CODED, True)]
    ),
]

_compiling = threading.Lock()


class Fold:
    """Every kernel that any schedule needs, so that no new size or plan waits for the compiler."""

    def __init__(self, reducer: TracedReducer, dtype: Dtype, compress: str | None) -> None:
        self.reducer = reducer
        self.name = f"{reducer.fingerprint} of {dtype}"
        self.tile_elements = tile_elements(reducer.dtype)
        self.codecs: dict[Form, Codec] = {RAW: Plain(dtype), PARTIAL: Plain(reducer.dtype)}
        if compress:
            self.codecs[CODED] = codec_for(compress, reducer.dtype)
        specs = {use: self._spec(*use) for use in (_COMPRESSED_USES if compress else _PLAIN_USES)}
        self._kernels = {use: compile_kernel(spec) for use, spec in specs.items() if spec}
        kernels = self._kernels.values()
        self.obstacle = next((each.obstacle for each in kernels if each.obstacle), None)
        """What keeps one of its kernels off the direct path, if anything does."""
        self.code_digest = hashlib.sha256(b"".join(each.code_digest for each in kernels)).digest()

    def kernel(
        self, sources: tuple[Form, ...], target: Form, finishes: bool
    ) -> _native.Kernel | None:
        """None for a step that only moves bytes."""
        if found := self._kernels.get((sources, target, finishes)):
            return found.native
        assert self._spec(sources, target, finishes) is None, "a schedule needs another kernel"
        return None

    def _spec(self, sources: tuple[Form, ...], target: Form, finishes: bool) -> KernelSpec | None:
        codecs = tuple(self.codecs[form] for form in sources)
        finishes = finishes and self.reducer.finish is not None
        if not finishes and codecs == (self.codecs[target],):
            return None
        return KernelSpec(self.reducer, codecs, self.codecs[target], finishes)


def fold_for(op: Op, dtype: Dtype, compress: str | None) -> Fold:
    """Compiles on first use. Raises `TypeError` if the op cannot reduce `dtype`."""
    with _compiling:
        return _compiled(trace(op, dtype), dtype, compress)


_compiled = functools.lru_cache(maxsize=256)(Fold)


def hlo_of(op: Op, dtype: Dtype) -> str:
    reducer, raw = trace(op, dtype), Plain(dtype)
    return compile_tiles(KernelSpec(reducer, (raw, raw), raw, reducer.finish is not None)).hlo()
