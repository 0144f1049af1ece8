"""Hold a conversation, keeping the KV cache between turns."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from headrace import LLM, InputError
from headrace._cli import arguments, generation
from headrace._cli.status import say
from headrace._files import decode_text
from headrace._options import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_chat)
    arguments.add_model(parser)
    arguments.add_generation(parser)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    say("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    try:
        while True:
            if sys.stdout.isatty():
                yield input("\n> ")
            else:
                say("> ", end="")
                yield input()
    except EOFError:
        say("")


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield from decode_text(line, "standard input").removesuffix("\n").split("\n")  # at a lone CR


def _answer(llm: LLM, messages: list[dict[str, str]], settings: Settings) -> str:
    stream = llm.stream(messages, **settings)
    try:
        with stream:
            speed = generation.follow(stream, stream)
        print(flush=True)
        say(speed)
    except KeyboardInterrupt:
        print(flush=True)
        say("interrupted")
    return stream.result().text


def _chat(options: argparse.Namespace) -> None:
    if not sys.stdin:
        raise InputError("standard input is closed")
    llm = generation.load(options)
    _ = llm._text.template  # a model without one is refused before anything is typed
    generation.say_loaded(llm)
    typed = sys.stdin.isatty()
    messages = generation.opening_messages(options)
    for line in _typed_lines() if typed else _piped_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = generation.opening_messages(options)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(llm, asked, generation.settings(options))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except InputError as error:
                if not typed:
                    raise
                say(f"headrace: error: {error}; /clear starts afresh")
