"""Serve a model through the OpenAI API."""

import argparse
import os
import signal
import warnings
from pathlib import Path

from headrace import InputError, _core
from headrace._cli import arguments
from headrace._cli.status import say, say_device, say_progress
from headrace._options import llm_options
from headrace._server.settings import Settings

ANNOUNCEMENT = "listening on "


def _adapter(text: str) -> tuple[str, Path]:
    name, _, folder = arguments.words(text).partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"expected NAME=DIR, not {text!r}")
    return name, Path(folder).expanduser()


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_serve)
    arguments.add_model(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=arguments.integer(0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    add("--api-key", metavar="KEY", help="that clients must send (default: HEADRACE_API_KEY, or none)")
    add("--name", type=arguments.words, help="of the model in requests (default: MODEL)")
    add("--lora", type=_adapter, action="append", default=[], metavar="NAME=DIR", help="a PEFT adapter")
    add("--lora-folder", type=Path, metavar="DIR", help="from which clients may load adapters")
    add(
        "--max-batch",
        type=arguments.integer(1, _core.max_batch),
        default=Settings.max_batch,
        metavar="N",
        help="answers in a step (default: %(default)s)",
    )
    add(
        "--max-queue",
        type=arguments.integer(0),
        default=Settings.max_queue,
        metavar="N",
        help="answers beyond those, before a request gets 429 (default: %(default)s)",
    )
    arguments.add_loading(parser)


def _serve(options: argparse.Namespace) -> int:
    import asyncio  # these are slow to import

    from headrace._server.api import Api
    from headrace._server.http import serve

    if len(dict(options.lora)) < len(options.lora):
        raise InputError("--lora gives one name to two adapters")
    if not options.host:
        raise InputError("--host is empty; 0.0.0.0 stands for every address")
    say_progress(f"loading {options.model}")
    settings = Settings(
        model=options.model,
        name=options.name,
        api_key=os.environ.get("HEADRACE_API_KEY") if options.api_key is None else options.api_key,
        engine=llm_options(
            options.device, options.threads, options.max_context, options.kv_memory, options.random_weights
        ),
        max_batch=options.max_batch,
        max_queue=options.max_queue,
        lora=dict(options.lora),
        lora_folder=options.lora_folder,
    )
    api = Api(settings)
    info = api.engine.info
    for notice in info.notices:
        warnings.warn(notice, stacklevel=1)
    say_device(info.device, info.device_name, info.passed_over, f", context of {info.max_context} tokens")
    is_drained = asyncio.run(serve(api, options.host, options.port, lambda url: say(ANNOUNCEMENT + url)))
    return 0 if is_drained else 128 + signal.SIGTERM
