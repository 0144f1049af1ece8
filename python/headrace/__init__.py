"""Language models on virtual cores: one persistent kernel on Hopper, or threads on the CPU."""

from headrace._core import DeviceError, InputError
from headrace._core import version as __version__
from headrace._llm import LLM
from headrace._stream import Generation, Stream

__all__ = ["LLM", "DeviceError", "Generation", "InputError", "Stream", "__version__"]
