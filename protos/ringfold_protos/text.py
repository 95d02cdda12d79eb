"""Users' text inside messages, logs and terminals."""

import json
from collections.abc import Iterable


def decoded(content: bytes) -> str:
    """A text file as any editor or shell saves it: UTF-8, UTF-16 or UTF-32, marked or not."""
    return content.decode(json.detect_encoding(content), errors="replace")


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def listed(items: Iterable[str], *, most: int = 8, separator: str = ", ") -> str:
    """Joins names or phrases, counting those past the first `most`."""
    shown = [printable(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return separator.join(shown[:most]) + rest
