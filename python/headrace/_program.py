"""Running a compiled graph on the caller's arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace import _core
from headrace._dlpack import current_stream, export, handle_of, pinned

DType = Literal["bf16", "f32", "i32"]


class Operand(NamedTuple):
    shape: tuple[int, int]
    dtype: DType


@dataclass(frozen=True)
class Report:
    """What the compiler made of a graph."""

    program: str
    """In the text form that `headrace check` reads."""
    explanation: str
    """For people; its form may change."""


def _operands(shapes: Mapping[str, _core.Shape]) -> dict[str, Operand]:
    return {name: Operand((shape.rows, shape.cols), shape.dtype.name) for name, shape in shapes.items()}


class Program:
    """A compiled graph on its device. Only Graph.compile constructs one. Calls take turns."""

    def __init__(self, program: _core.GraphProgram) -> None:
        self._program = program
        self._card = None if program.device == "cpu" else int(program.device.removeprefix("cuda:"))
        self._bound: dict[str, object] = {}

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._program.device

    @property
    def inputs(self) -> dict[str, Operand]:
        return _operands(self._program.inputs)

    @property
    def outputs(self) -> dict[str, Operand]:
        return _operands(self._program.outputs)

    def report(self) -> Report:
        report = self._program.report()
        return Report(report.program, report.explanation)

    def bind(self, arrays: Mapping[str, object]) -> None:
        """Sets the arrays, such as weights, for each run that does not name others. They are not copied."""
        arrays = pinned(arrays)
        self._program.bind(export(arrays, self._stream_for(arrays, None)))
        self._bound.update(arrays)

    def run(self, arrays: Mapping[str, object], *, stream: object = None) -> None:
        """Computes the outputs, in the arrays that are given or bound for them.

        On the CPU they are ready on return. On a GPU this queues one kernel on `stream`, which is by default
        the current one of PyTorch or CuPy. A failure may then be raised by a later call.
        """
        handle = self._stream_for(arrays, stream)
        self._program.run(export(arrays, handle), handle or 0)

    def wait(self) -> None:
        """Waits for the runs so far."""
        self._program.wait()

    def reset(self) -> None:
        """Waits, and zeroes the state."""
        self._program.reset()

    def trace(self) -> str:
        """Waits, and returns the latest run as the content of a trace file. Needs compile(trace=True)."""
        return self._program.trace()

    def _stream_for(self, arrays: Mapping[str, object], stream: object) -> int | None:
        if self._card is None:
            return None
        if stream is not None:
            return handle_of(stream)
        return current_stream(self._card, arrays.values(), self._bound.values())
