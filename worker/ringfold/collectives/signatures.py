"""All that the workers must agree on for a call: as text for errors, and as a digest for frames."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ringfold_protos.limits import MAX_NAME_LENGTH
from ringfold_protos.protocol.messages import SIGNATURE_BYTES


@dataclass(frozen=True)
class Signature:
    """A call's name is mixed in afresh each time, so a new name prepares nothing again."""

    word: str
    options: tuple[str, ...]
    leaves: tuple[str, ...]
    digest: bytes

    @classmethod
    def of(cls, word: str, leaves: Iterable[str] = (), **options: object) -> "Signature":
        shown = tuple(f"{key}={value!r}" for key, value in options.items() if value is not None)
        leaves = tuple(leaves)
        return cls(word, shown, leaves, _digest("\n".join([word, *shown, *leaves])))

    def named(self, name: Any) -> tuple[bytes, str]:
        """The digest and the label of a call with this name, or with none."""
        if name is None:
            return self.digest, self.word
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"name must have at most {MAX_NAME_LENGTH} characters")
        return _digest(name, self.digest), f"{self.word} {str(name)!r}" if name else self.word

    def summary(self, name: str | None) -> bytes:
        """One line, which travels with a message so that a mismatch can be explained."""
        return self._leaves_line if name is None else _line([self.describe(name)[0], *self.leaves])

    @functools.cached_property
    def _leaves_line(self) -> bytes:
        return _line(self.leaves)

    def describe(self, name: str | None) -> tuple[str, ...]:
        """The call, and then a line for each leaf."""
        options = self.options if name is None else (*self.options, f"name={str(name)!r}")
        return f"{self.word}({', '.join(options)})", *self.leaves


def _line(parts: Iterable[str]) -> bytes:
    return "; ".join(parts).encode(errors="backslashreplace")


def _digest(text: str, prefix: bytes = b"") -> bytes:
    data = prefix + text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=SIGNATURE_BYTES).digest()
