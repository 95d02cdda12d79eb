"""Keeps the C heap from creeping past a peak that was enough before.

Sums that outlive a micro-batch leave holes between the next one's activations. glibc keeps such
holes in memory, and often cannot reuse them for aligned arrays of the same size.
"""

import ctypes
import mmap
import resource
from pathlib import Path

_SLACK = 1.01


class HeapCeiling:
    """Trimming makes the next pass fault its pages in again, so it is done only when needed."""

    def __init__(self) -> None:
        self._bytes = 0
        self._has_just_trimmed = False

    def set_at_peak(self) -> None:
        self._bytes = self._bytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        self._start_afresh()

    def enforce(self) -> None:
        """After a pass. It does nothing until there is a ceiling."""
        if not self._bytes:
            return
        resident = _resident_bytes()
        if self._has_just_trimmed:  # A pass on a fresh heap needs all that it takes.
            self._bytes, self._has_just_trimmed = max(self._bytes, resident), False
        elif resident > self._bytes * _SLACK:
            self._start_afresh()

    def _start_afresh(self) -> None:
        _trim()
        self._has_just_trimmed = True


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _trim() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
