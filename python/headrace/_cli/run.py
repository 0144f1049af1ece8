"""Answer one prompt."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from headrace import InputError
from headrace._cli import arguments, generation, trace
from headrace._cli.status import say
from headrace._files import decode_text, output_file
from headrace._text import Prompt


def _ids(text: str) -> list[int]:
    return [arguments.integer(0)(word) for word in re.split(r"\s*,\s*|\s+", text.strip(" \r\n[]"))]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_run)
    arguments.add_model(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", type=arguments.words, metavar="TEXT", help="(default: standard input)")
    add("--ids", type=_ids, metavar="1,2,3", help="the prompt as token ids, which need no tokenizer")
    add = parser.add_argument
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--json", action="store_true", help="print one JSON object at the end, in place of the text")
    add("--save-logits", type=Path, metavar="F.npy", help="float32, a row for each generated token")
    trace.add_flag(parser, "the last decode step")
    arguments.add_generation(parser)


def _standard_input() -> str:
    text = ""
    if sys.stdin and not sys.stdin.isatty():
        text = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not text:
        raise InputError("no prompt: give -p TEXT, --ids 1,2,3, or text on standard input")
    return text


def _prompt(options: argparse.Namespace) -> Prompt:
    if (options.raw or options.ids) and (options.system is not None or options.no_think):
        raise InputError("--system and --no-think act on the chat template, which --raw and --ids leave out")
    if options.ids:
        return list[int](options.ids)
    text: str = _standard_input() if options.prompt is None else options.prompt
    return text if options.raw else [*generation.opening_messages(options), {"role": "user", "content": text}]


def _run(options: argparse.Namespace) -> None:
    prompt = _prompt(options)
    with (
        output_file(options.save_logits) if options.save_logits else nullcontext() as logits_file,
        trace.saver(options.trace) as save_trace,
    ):
        llm = generation.load(options, traced=options.trace is not None)
        settings = generation.settings(options)
        settings.update({"raw": options.raw, "logits": logits_file is not None})
        with llm.stream(prompt, **settings) as stream:
            generation.say_loaded(llm)
            pieces: Iterable[str] = stream
            if not llm._text.has_tokenizer:
                pieces = (f"{',' if i else ''}{stream.output_ids[i]}" for i, _ in enumerate(stream))
            speed = generation.follow(stream, pieces, quiet=options.json)
            answer = stream.result()
        save_trace(stream._trace)
        if logits_file is not None and answer.logits is not None:
            import numpy as np

            np.save(logits_file, answer.logits)
    fields = {key: getattr(answer, key) for key in ("prompt_ids", "output_ids", "text", "finish_reason")}
    print(json.dumps(fields | {"device": llm.device}) if options.json else "", flush=True)
    say(speed)
