"""State dicts as JSON and a list of arrays, so that nothing is ever unpickled."""

import collections
import json
from typing import Any

import numpy as np
import torch

from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of

_CONTAINERS: dict[str, Any] = {
    each.__name__: each
    for each in (collections.Counter, collections.OrderedDict, dict, list, tuple)
}


def pack(state: Any) -> tuple[bytes, list[Array]]:
    arrays: list[Array] = []

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.str, value.tobytes().hex()]
        if isinstance(value, torch.Tensor | np.ndarray):
            kind = kind_of(value)
            arrays.append(kind.to_host(value, kind.spec(value)))
            form = "tensor" if isinstance(value, torch.Tensor) else "array"
            return [form, arrays[-1].dtype.name, list(value.shape)]
        if value is None or isinstance(value, str | int | float):
            return value
        container = next((n for n, each in _CONTAINERS.items() if isinstance(value, each)), None)
        if container is None:
            raise TypeError(f"{path}: a {type(value).__name__} cannot be sent")
        if isinstance(value, dict):
            items = [[encode(k, path), encode(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return [container, items, encode(getattr(value, "_metadata", None), path)]
        return [container, [encode(item, f"{path}[{i}]") for i, item in enumerate(value)]]

    return json.dumps(encode(state, "stateful")).encode(), arrays


def unpack(manifest: bytes) -> tuple[Any, list[Array]]:
    """The state with its arrays still empty, and views through which to fill them."""
    arrays: list[Array] = []

    def decode(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        form, *parts = item
        if form == "tensor":
            tensor = torch.empty(parts[1], dtype=getattr(torch, parts[0]))
            kind = kind_of(tensor)
            arrays.append(kind.to_host(tensor, kind.spec(tensor)))
            return tensor
        if form == "array":
            arrays.append(np.empty(parts[1], parts[0]))
            return arrays[-1]
        if form == "scalar":
            return np.frombuffer(bytes.fromhex(parts[1]), parts[0])[0]
        if form in ("list", "tuple"):
            return _CONTAINERS[form](map(decode, parts[0]))
        mapping = _CONTAINERS[form]({decode(key): decode(value) for key, value in parts[0]})
        if parts[1] is not None:
            mapping._metadata = decode(parts[1])  # Where a module's state dict has its versions.
        return mapping

    return decode(json.loads(manifest)), arrays
