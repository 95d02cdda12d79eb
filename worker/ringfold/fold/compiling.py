"""Compiles every kernel of one reducer, dtype and compression."""

import functools

from ringfold.fold.codecs import Codec, Plain, Remainder, codec_for
from ringfold.fold.folds import Fold, Use
from ringfold.fold.forms import Form
from ringfold.fold.kernels import KernelSpec, compile_kernel, compile_tiles, tile_elements
from ringfold.fold.ops import Op
from ringfold.fold.tracing import TracedReducer, trace
from ringfold.values.dtypes import Dtype

RAW, PARTIAL, CODED, REMAINDER = Form.RAW, Form.PARTIAL, Form.CODED, Form.REMAINDER

_PLAIN_USES: list[Use] = [
    ((RAW,), RAW, True),
    *(
        (sources, target, finishes)
        for sources in [(RAW, RAW), (PARTIAL, RAW), (PARTIAL, PARTIAL)]
        for target, finishes in [(PARTIAL, False), (RAW, True)]
    ),
]
_COMPRESSED_USES: list[Use] = [
    ((RAW,), RAW, True),
    ((RAW,), CODED, False),
    ((PARTIAL,), CODED, False),
    ((CODED,), RAW, False),
    ((RAW,), REMAINDER, False),
    ((PARTIAL,), REMAINDER, False),
    ((RAW, RAW), PARTIAL, False),
    ((RAW, RAW), CODED, False),
    *(
        (sources, target, finishes)
        for sources in [(CODED, RAW), (CODED, PARTIAL), (CODED, CODED), (PARTIAL, RAW)]
        for target, finishes in [(PARTIAL, False), (CODED, False), (CODED, True)]
    ),
]


@functools.lru_cache(maxsize=256)
def compile_fold(reducer: TracedReducer, dtype: Dtype, compress: str | None) -> Fold:
    specs = specs_for(reducer, dtype, compress)
    return Fold(
        f"{reducer.fingerprint} of {dtype}",
        reducer.fingerprint,
        reducer.finish is not None,
        tile_elements(reducer.dtype),
        {form: codec.block for form, codec in _codecs(reducer, dtype, compress).items()},
        {use: None if spec is None else compile_kernel(spec) for use, spec in specs.items()},
    )


def specs_for(
    reducer: TracedReducer, dtype: Dtype, compress: str | None
) -> dict[Use, KernelSpec | None]:
    """None for a use that only moves bytes."""
    codecs = _codecs(reducer, dtype, compress)

    def spec(sources: tuple[Form, ...], target: Form, finishes: bool) -> KernelSpec | None:
        given = tuple(codecs[form] for form in sources)
        finishes = finishes and reducer.finish is not None
        if not finishes and given == (codecs[target],):
            return None
        return KernelSpec(reducer, given, codecs[target], finishes)

    return {use: spec(*use) for use in (_COMPRESSED_USES if compress else _PLAIN_USES)}


def _codecs(reducer: TracedReducer, dtype: Dtype, compress: str | None) -> dict[Form, Codec]:
    codecs: dict[Form, Codec] = {RAW: Plain(dtype), PARTIAL: Plain(reducer.dtype)}
    if compress:
        coded = codec_for(compress, reducer.dtype)
        codecs |= {CODED: coded, REMAINDER: Remainder(dtype, coded)}
    return codecs


def hlo_of(op: Op, dtype: Dtype) -> str:
    reducer, raw = trace(op, dtype), Plain(dtype)
    return compile_tiles(KernelSpec(reducer, (raw, raw), raw, reducer.finish is not None)).hlo()
