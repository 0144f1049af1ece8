"""Other libraries' arrays and streams. None of those libraries is imported here: their objects show that
they already have been."""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from headrace._core import InputError
from headrace._options import MAX_UINT64, integer

_LEGACY_STREAM = 1  # DLPack forbids 0, which is the same stream
_ON_A_CARD = (2, 13)  # kDLCUDA and kDLCUDAManaged


def _is_a(value: object, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def handle_of(stream: Any) -> int:
    """The cudaStream_t of a stream of PyTorch's, of CuPy's or of any with __cuda_stream__, or the number."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return integer("stream, unless it is one of PyTorch's or CuPy's,", handle, 0, MAX_UINT64)


def current_stream(card: int, *arrays: Iterable[object]) -> int:
    """That of the first array's library to have one, or else the default stream."""
    for array in chain(*arrays):
        if _is_a(array, "torch", "Tensor"):
            torch = sys.modules["torch"]
            return int(torch.cuda.current_stream(card).cuda_stream) if torch.cuda.is_initialized() else 0
        if _is_a(array, "cupy", "ndarray"):
            return int(sys.modules["cupy"].cuda.get_current_stream(card).ptr)
    return 0


def pinned(arrays: Mapping[str, Any]) -> dict[str, object]:
    """Arrays that keep their present memory. A module's `to` would free that of its parameters."""
    return {name: each.detach() if _is_a(each, "torch", "Tensor") else each for name, each in arrays.items()}


def _export(array: Any, stream: int | None) -> object:
    if _is_a(array, "torch", "Tensor"):
        # Its __dlpack__ takes several times as long, and refuses a model's parameters.
        if array.is_neg():
            raise BufferError("it is a lazy negation")
        return sys.modules["torch"].utils.dlpack.to_dlpack(array)
    if stream is not None and hasattr(array, "__dlpack__") and array.__dlpack_device__()[0] in _ON_A_CARD:
        return array.__dlpack__(stream=stream or _LEGACY_STREAM)
    return array


def export(arrays: Mapping[str, object], stream: int | None) -> dict[str, object]:
    """A capsule for each array, or the array itself if the binding can ask for one."""
    exported = {}
    for name, array in arrays.items():
        try:
            exported[name] = _export(array, stream)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"`{name}` cannot be shared through DLPack: {error}") from error
    return exported
