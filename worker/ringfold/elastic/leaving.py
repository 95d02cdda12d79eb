"""Tells a `break` from an exception, which look the same to the generator that they close."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType


class ScriptsLoop:
    """A generator makes one before its first item, for the loop that has asked for that."""

    def __init__(self) -> None:
        self._askers = set(_callers_of(sys._getframe(1)))

    def has_broken_out(self) -> bool:
        """For the same generator, once it has caught `GeneratorExit`.

        A `break` or a `return` drops the loop's iterator in an instruction that cannot raise. A
        wrapper that ends first, as `islice` does, drops it in the loop's own request for an item.
        During an exception, the script's frame still stands at the instruction that has raised.
        """
        for code, offset in _callers_of(sys._getframe(1)):
            name = dis.opname[code.co_code[offset]]
            if name not in ("YIELD_VALUE", "RESUME"):  # Otherwise it is a wrapper, such as tqdm's.
                is_request = name == "FOR_ITER" and (code, offset) in self._askers
                return is_request or name in ("POP_TOP", "POP_ITER")
        return False


def _callers_of(frame: FrameType) -> Iterator[tuple[CodeType, int]]:
    while frame.f_back is not None:
        frame = frame.f_back
        yield frame.f_code, frame.f_lasti
