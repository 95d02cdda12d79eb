"""The forms in which numbers are stored and sent while they are being reduced."""

from enum import Enum

BLOCK_ELEMENTS = 256
"""Compression scales this many elements together, so a chunk is only ever cut at multiples."""


class Form(Enum):
    RAW = "the array's own dtype"
    PARTIAL = "the dtype in which folds accumulate"
    CODED = "compressed"
    REMAINDER = "what compressing it leaves out"
