"""Telling a user that device="auto" has left their card unused."""

import ctypes
import warnings

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE, which is also the answer if CUDA_VISIBLE_DEVICES hides them all


class CardWarning(UserWarning):
    """The command line leaves it out, since it always says which device it took and why."""


def warn_if_passed_over(reason: str) -> None:
    """Asks the driver, since a build for the CPU alone knows of no card."""
    try:
        has_card = bool(reason) and ctypes.CDLL("libcuda.so.1").cuInit(0) != _NO_DEVICE
    except OSError:
        has_card = False
    if has_card:
        warnings.warn(f"running on the CPU, though there is a GPU: {reason}", CardWarning, stacklevel=3)
