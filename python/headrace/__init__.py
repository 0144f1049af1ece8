"""Language models and your own graphs on virtual cores: one persistent kernel on Hopper, or CPU threads."""

from headrace._core import DeviceError, InputError, Value
from headrace._core import version as __version__
from headrace._graph import Graph
from headrace._llm import LLM
from headrace._operators import check_operator, load_operators
from headrace._program import Operand, Program, Report
from headrace._stream import Generation, Stream

__all__ = [
    "LLM",
    "DeviceError",
    "Generation",
    "Graph",
    "InputError",
    "Operand",
    "Program",
    "Report",
    "Stream",
    "Value",
    "__version__",
    "check_operator",
    "load_operators",
]
