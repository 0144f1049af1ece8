"""The caller's keyword arguments, checked and turned into the engine's options."""

import math
from numbers import Integral, Real
from typing import TypedDict

from headrace import _core
from headrace._core import InputError

MAX_INT32 = 2**31 - 1
MAX_UINT64 = 2**64 - 1


class Settings(TypedDict, total=False):
    """The keyword arguments of LLM.generate and LLM.stream."""

    raw: bool
    think: bool
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    ignore_eos: bool
    logits: bool


def integer(name: str, value: object, least: int, most: int = MAX_INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def _number(name: str, value: object, most: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) <= most
        or math.isinf(value)
    ):
        limits = "of 0 or more" if math.isinf(most) else f"from 0 to {most}"
        raise InputError(f"{name} must be a finite number {limits}, not {value!r}")
    return float(value)


def llm_options(
    device: str, threads: int | None, max_context: int | None, kv_memory: int | None, random_weights: bool
) -> _core.LLMOptions:
    options = _core.LLMOptions()
    options.device = ascii(str(device))[1:-1]
    options.threads = 0 if threads is None else integer("threads", threads, 1)
    options.max_context = 0 if max_context is None else integer("max_context", max_context, 1)
    options.kv_memory = 0 if kv_memory is None else integer("kv_memory", kv_memory, 1, MAX_UINT64)
    options.random_weights = bool(random_weights)
    return options


def generate_options(settings: Settings) -> _core.GenerateOptions:
    for name in settings.keys() - Settings.__optional_keys__:
        raise TypeError(
            f"unexpected keyword argument {name!r}; known are {', '.join(Settings.__annotations__)}"
        )
    options = _core.GenerateOptions()
    if (max_tokens := settings.get("max_tokens")) is not None:
        options.max_tokens = integer("max_tokens", max_tokens, 1)
    if (temperature := settings.get("temperature")) is not None:
        options.temperature = _number("temperature", temperature, math.inf)
    if (top_k := settings.get("top_k")) is not None:
        options.top_k = integer("top_k", top_k, 0)
    if (top_p := settings.get("top_p")) is not None:
        options.top_p = _number("top_p", top_p, 1)
    if (seed := settings.get("seed")) is not None:
        options.seed = integer("seed", seed, 0, MAX_UINT64)
    options.ignore_eos = bool(settings.get("ignore_eos"))
    options.logits = bool(settings.get("logits"))
    return options
