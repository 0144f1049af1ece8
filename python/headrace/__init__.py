"""Language models and your own graphs on virtual cores: one persistent kernel on Hopper, or CPU threads."""

# Nothing is imported until it is used, so that the command handles Ctrl-C from its first moment.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from headrace._core import DeviceError as DeviceError
    from headrace._core import InputError as InputError
    from headrace._core import Value as Value
    from headrace._core import __version__ as __version__
    from headrace._generation.choice import Logprob as Logprob
    from headrace._graph import Graph as Graph
    from headrace._llm import LLM as LLM
    from headrace._operators import check_operator as check_operator
    from headrace._operators import load_operators as load_operators
    from headrace._program import Operand as Operand
    from headrace._program import Program as Program
    from headrace._program import Report as Report
    from headrace._stream import Generation as Generation
    from headrace._stream import Stream as Stream
    from headrace._stream import ToolCall as ToolCall

_MODULES = {
    "_core": ("DeviceError", "InputError", "Value", "__version__"),
    "_generation.choice": ("Logprob",),
    "_graph": ("Graph",),
    "_llm": ("LLM",),
    "_operators": ("check_operator", "load_operators"),
    "_program": ("Operand", "Program", "Report"),
    "_stream": ("Generation", "Stream", "ToolCall"),
}

if not TYPE_CHECKING:
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"headrace.{module}"), name))
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
