"""What `run` and `chat` share: loading the model, and printing an answer as it comes."""

import argparse
import time
from collections.abc import Iterable

from headrace import LLM, Stream
from headrace._cli.status import say_device, say_progress
from headrace._options import Settings


class _TracedLLM(LLM):
    _traces = True


def load(options: argparse.Namespace, *, traced: bool = False) -> LLM:
    say_progress(f"loading {options.model}")
    return (_TracedLLM if traced else LLM)(
        options.model,
        device=options.device,
        threads=options.threads,
        max_context=options.max_context,
        kv_memory=options.kv_memory,
        random_weights=options.random_weights,
        lora=options.lora,
    )


def say_loaded(llm: LLM) -> None:
    info = llm._info
    say_device(info.device, info.device_name, info.passed_over, f", context of {info.max_context} tokens")


def settings(options: argparse.Namespace) -> Settings:
    return Settings(
        think=not options.no_think,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed,
        ignore_eos=options.ignore_eos,
    )


def opening_messages(options: argparse.Namespace) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def follow(stream: Stream, pieces: Iterable[str], *, quiet: bool = False) -> str:
    """Prints the pieces of a stream as they come. Returns a line about its speed."""
    start = time.perf_counter()
    first = end = None
    for piece in pieces:
        end = time.perf_counter()  # writing a trace, which follows the last piece, is no part of the rate
        first = first or end
        if not quiet:
            print(piece, end="", flush=True)
    end = end or time.perf_counter()
    first = first or end
    answer = stream.result()
    count = len(answer.output_ids)
    cached = f" ({answer.cached_tokens} cached)" if answer.cached_tokens else ""
    rate = f" at {(count - 1) / (end - first):.1f} tokens/s" if count > 1 else ""
    return (
        f"prompt: {len(answer.prompt_ids)} tokens{cached} in {first - start:.2f} s; "
        f"output: {count} tokens{rate}; finish: {answer.finish_reason}"
    )
