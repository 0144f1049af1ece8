"""What the two parts of sweep.py are given, and what they give."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sweep:
    device: str
    wants: Callable[[str], bool]  # a case, by its name
    deadline: float  # by time.monotonic()
    jobs: int
    memory_bytes: float
    compiles_torch: bool
    shape: tuple[int, int] | None  # of the operators, in place of their usual sizes

    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline


@dataclass(frozen=True)
class Result:
    name: str
    device: str
    ms: float = 0
    beside: str = ""  # the floor, or PyTorch
    its_ms: float = 0
    error: str = ""

    @property
    def share(self) -> float:
        """Our speed, as a share of the other's."""
        return 0 if self.error else self.its_ms / self.ms
