"""A fold and its kernels once they are compiled. Nothing here needs JAX."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ringfold import _native
from ringfold.fold.forms import Form

Use = tuple[tuple[Form, ...], Form, bool]
"""What a step asks of a kernel: its sources' forms, its target's, and whether it finishes."""

Block = tuple[int, int]
"""The elements and the bytes of the least amount that a form can store."""

Argument = tuple[int, int, int]
"""The value of a `_native.Buffer`, an offset into it, and a length."""


@dataclass(frozen=True)
class MachineCode:
    """All that `_native.DirectKernel` needs to run an executable without XLA."""

    objects: list[bytes]
    launches: list[tuple[str, list[Argument]]]
    constants: bytes
    temporary_bytes: int

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join([*sorted(self.objects), self.constants])).digest()

    def load(self, shape: _native.KernelShape) -> _native.Kernel:
        """Raises `RuntimeError` if it cannot."""
        launches = [
            _native.Launch(
                symbol, [_native.Argument(_native.Buffer(b), *rest) for b, *rest in arguments]
            )
            for symbol, arguments in self.launches
        ]
        return _native.DirectKernel(
            shape, self.objects, launches, self.constants, self.temporary_bytes
        )


@dataclass(frozen=True)
class Kernel:
    native: _native.Kernel
    code: MachineCode | None = None
    """On the direct path."""
    obstacle: str | None = None
    """What keeps it off the direct path, if anything does."""


@dataclass(frozen=True, eq=False)
class Fold:
    """Every kernel that any schedule needs, so that no new size or plan waits for the compiler."""

    name: str
    fingerprint: str
    """That of its reducer."""
    finishes: bool
    """Whether a complete total takes one more step, as a mean does."""
    tile_elements: int
    blocks: Mapping[Form, Block]
    kernels: Mapping[Use, Kernel | None]
    """None for a step that only moves bytes."""

    @cached_property
    def obstacle(self) -> str | None:
        """What keeps one of its kernels off the direct path, if anything does."""
        return next((k.obstacle for k in self.kernels.values() if k and k.obstacle), None)

    @cached_property
    def code_digest(self) -> bytes:
        digests = (each.code.digest for each in self.kernels.values() if each and each.code)
        return hashlib.sha256(b"".join(digests)).digest()

    def kernel(
        self, sources: tuple[Form, ...], target: Form, finishes: bool
    ) -> _native.Kernel | None:
        if sources == (target,) and not finishes:
            return None
        found = self.kernels[sources, target, finishes]
        return found.native if found else None


def shape_of(sources: list[Block], target: Block, tile_elements: int) -> _native.KernelShape:
    formats = [_native.Format(*block) for block in sources]
    return _native.KernelShape(formats, _native.Format(*target), tile_elements)
