"""Hold a conversation, keeping the KV cache between turns."""

import argparse
import contextlib
import select
import sys
from collections.abc import Iterator
from typing import Any

from headrace import LLM, Generation, InputError
from headrace._cli import arguments, generation, settings
from headrace._cli.status import say
from headrace._files import decode_text

_HELP = """\
/clear   start afresh
/exit    leave, as Ctrl-D does
/help    show this
Ctrl-C stops an answer. A pasted block is one turn. The arrow keys edit the line and recall earlier ones."""

_PASTE_SECONDS = 0.02  # the lines of a pasted block follow each other sooner than anyone types


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_chat)
    arguments.add_model(parser)
    generation.add_flags(parser)


def _has_input(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _typed_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    say(prompt.lstrip(), end="")
    return input()


def _typed_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # which gives input() editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")
    say("Ctrl-C stops an answer, /exit or Ctrl-D leaves, and /help says more.")
    try:
        while True:
            is_typed_ahead = _has_input(0)  # during the last answer, and meant line by line
            lines = [_typed_line("\n> ")]
            while not is_typed_ahead and _has_input(_PASTE_SECONDS):  # from a terminal that marks no paste
                with contextlib.suppress(EOFError):
                    lines.append(_typed_line(""))
                    continue
                yield "\n".join(lines)
                return
            yield "\n".join(lines).rstrip("\n")
    except EOFError:
        say("")


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield from decode_text(line, "standard input").removesuffix("\n").split("\n")  # at a lone CR


def _answer(llm: LLM, messages: list[dict[str, Any]], options: argparse.Namespace) -> Generation:
    stream = llm.stream(messages, **settings.given(options))
    try:
        with stream:
            speed = generation.follow(stream, stream)
        print(flush=True)
        say(speed)
    except KeyboardInterrupt:
        print(flush=True)
        say("interrupted")
    return stream.result()


def _chat(options: argparse.Namespace) -> None:
    if not sys.stdin:
        raise InputError("standard input is closed")
    llm = generation.load(options)
    _ = llm._model.text.template  # a model without one is refused before anything is typed
    generation.say_loaded(llm)
    typed = sys.stdin.isatty()
    messages: list[dict[str, Any]] = generation.opening_messages(options)
    for line in _typed_turns() if typed else _piped_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = generation.opening_messages(options)
        elif line.strip() == "/help":
            say(_HELP)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(llm, asked, options).message]
            except InputError as error:
                if not typed:
                    raise
                say(f"headrace: error: {error}; /clear starts afresh")
