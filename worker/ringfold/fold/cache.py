"""Keeps the built-in folds' machine code on disk, so that a worker need not load JAX to get it.

A file is code that this process will run. So it counts only in the user's private folder, under a
name that digests all that went into it, and if its checksum and its kernels' answers are right.
Anything else is a miss, after which the fold is compiled and stored again.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ringfold.fold.folds import Fold, Kernel, MachineCode, Use, shape_of
from ringfold.fold.forms import Form
from ringfold.process import user_files
from ringfold.process.environment import SettingError

logger = logging.getLogger("ringfold")

_FOLDER = "kernels"
_MOST_FILES = 512
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags")


def load(title: str) -> Fold | None:
    with contextlib.suppress(OSError, SettingError, RuntimeError):
        file = _file_for(title)
        checksum, _, text = user_files.read_unless_others_can_write(file).partition(b"\n")
        if checksum == _checksum(file, text):
            fold = _decoded(stored := json.loads(text))
            return fold if _answers(fold) == stored["answers"] else None
    return None


def store(title: str, fold: Fold) -> None:
    """Workers that do so at once each replace the file whole."""
    if fold.obstacle is not None:
        return
    text = json.dumps(_encoded(fold) | {"answers": _answers(fold)}).encode()
    try:
        file = _file_for(title)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(_checksum(file, text) + b"\n" + text)
        os.replace(draft.name, file)
    except (OSError, SettingError) as error:
        logger.warning("the kernels for the %s are compiled at every start: %s", title, error)
        return
    with contextlib.suppress(OSError):  # Another worker may be removing them too.
        for oldest in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            oldest.unlink()


def _file_for(title: str) -> Path:
    name = hashlib.sha256(_origin() + title.encode()).hexdigest()
    return user_files.make_private_folder(_FOLDER) / name


@functools.cache
def _origin() -> bytes:
    """The code that states the kernels, the compiler with its flags, and the CPU."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    for package in map(importlib.util.find_spec, ("jax", "jaxlib")):
        sources.append(Path((package and package.origin) or "").with_name("version.py"))
    with open("/proc/cpuinfo") as lines:
        cpu = [
            line for line in itertools.takewhile(str.strip, lines) if line.startswith(_CPU_FIELDS)
        ]
    text = repr((cpu, os.environ.get("XLA_FLAGS"), [source.read_bytes() for source in sources]))
    return hashlib.sha256(text.encode()).digest()


def _checksum(file: Path, text: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + text).hexdigest().encode()


def _answers(fold: Fold) -> str:
    """A digest of what each kernel makes of one tile. Bytes of 0 and 1 suit every dtype."""

    def tile(form: Form, seed: int) -> Any:
        elements, block_bytes = fold.blocks[form]
        noise = hashlib.shake_128(bytes([seed])).digest(
            fold.tile_elements // elements * block_bytes
        )
        return np.frombuffer(noise, np.uint8) & 1

    digest = hashlib.sha256()
    for (sources, target, _), kernel in fold.kernels.items():
        if kernel is not None:
            result, terms = (
                tile(target, 0),
                [tile(form, seed) for seed, form in enumerate(sources, 1)],
            )
            kernel.native.apply(result, terms, fold.tile_elements, 3)
            digest.update(result)
    return digest.hexdigest()


def _encoded(fold: Fold) -> dict[str, Any]:
    def code_of(kernel: Kernel | None) -> Any:
        if kernel is None or (code := kernel.code) is None:
            return None
        blobs = [base64.b64encode(blob).decode() for blob in (code.constants, *code.objects)]
        return blobs, code.launches, code.temporary_bytes

    return {
        "fields": (fold.name, fold.fingerprint, fold.finishes, fold.tile_elements),
        "blocks": {form.name: block for form, block in fold.blocks.items()},
        "kernels": [
            ([form.name for form in (target, *sources)], finishes, code_of(kernel))
            for (sources, target, finishes), kernel in fold.kernels.items()
        ],
    }


def _decoded(stored: dict[str, Any]) -> Fold:
    name, fingerprint, has_finish, tile_elements = stored["fields"]
    blocks = {
        Form[form]: (elements, nbytes) for form, (elements, nbytes) in stored["blocks"].items()
    }
    kernels: dict[Use, Kernel | None] = {}
    for forms, finishes, found in stored["kernels"]:
        target, *sources = (Form[form] for form in forms)
        kernel = None
        if found is not None:
            blobs, launches, temporary_bytes = found
            constants, *objects = map(base64.b64decode, blobs)
            code = MachineCode(objects, launches, constants, temporary_bytes)
            shape = shape_of([blocks[form] for form in sources], blocks[target], tile_elements)
            kernel = Kernel(code.load(shape), code)
        kernels[tuple(sources), target, finishes] = kernel
    return Fold(name, fingerprint, has_finish, tile_elements, blocks, kernels)
