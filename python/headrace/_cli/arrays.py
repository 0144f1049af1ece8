"""Between .npy files and a program's tensors. bf16 and fp8 tensors are float32 on this side."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import InputError
from headrace._core import Tensor


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """[copies, planes, rows, cols], without either of the first two where it is 1."""
    return (*(size for size in tensor.shape[:2] if size != 1), *tensor.shape[2:])


def _dtype(tensor: Tensor) -> type[np.int32 | np.float32]:
    return np.int32 if tensor.dtype == "i32" else np.float32


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(_shape(tensor))}"


def _load(path: Path) -> NDArray[Any]:
    try:
        # Mapped, so that a header which promises more than the file holds allocates nothing.
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror}") from None
    except Exception as error:  # NumPy parses the header as Python source, which can fail in many ways
        raise InputError(f"{path}: not a whole .npy file of numbers: {error}") from None


def read(path: Path, tensor: Tensor) -> bytes:
    array = _load(path)
    kinds = "iub" if tensor.dtype == "i32" else "fiub"
    if array.dtype.kind not in kinds or array.squeeze().shape != tuple(
        size for size in tensor.shape if size != 1
    ):
        raise InputError(
            f"{path}: is {array.dtype} {list(array.shape)}, but {tensor.name} is {describe(tensor)}"
        )
    with np.errstate(over="ignore"):
        converted = array.astype(_dtype(tensor))
    changed = converted != array if tensor.dtype == "i32" else np.isinf(converted) != np.isinf(array)
    if changed.any():
        raise InputError(f"{path}: holds {array[changed][0]}, which {tensor.name}, of {tensor.dtype}, cannot")
    return converted.tobytes()


def to_array(data: bytes, tensor: Tensor) -> NDArray[Any]:
    return np.frombuffer(data, _dtype(tensor)).reshape(_shape(tensor))


def write(file: BytesIO, data: bytes, tensor: Tensor) -> None:
    np.save(file, to_array(data, tensor))
