"""Write a model's decode step as a program in text form. Needs config.json alone, and no GPU."""

import argparse
from pathlib import Path

from headrace import _core
from headrace._cli import arguments
from headrace._cli.status import say
from headrace._files import output_file
from headrace._source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_compile)
    arguments.add_model(parser)
    add = parser.add_argument
    add("--target", choices=("h100", "h200", "cpu"), required=True)
    add(
        "--sms",
        type=arguments.integer(1, _core.max_cores),
        metavar="N",
        help="cores (default: 132 on a GPU, this machine's on the CPU)",
    )
    parser.add_argument(
        "--batch", type=arguments.integer(1), default=1, metavar="B", help="sequences in a step (default: 1)"
    )
    add("--no-check", action="store_true", help="write the program without proving it right")
    add("-o", "--output", type=Path, metavar="FILE", required=True, help="where the program goes")


def _compile(options: argparse.Namespace) -> None:
    with output_file(options.output) as file:
        folder = Source(options.model).folder
        text = _core.compile_decode(
            folder, options.target != "cpu", options.sms or 0, options.batch, not options.no_check
        )
        file.write(text.encode())
    say(f"wrote {len(text.splitlines())} lines to {options.output}")
