"""Prove a program in text form right, or print a counterexample."""

import argparse
from pathlib import Path

from headrace import _core, load_operators
from headrace._cli import arguments
from headrace._files import read_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_check)
    parser.add_argument("file", type=Path, metavar="FILE", help="the program")
    arguments.add_operators(parser)


def read_program(path: Path, modules: list[Path]) -> _core.Program:
    for module in modules:
        load_operators(module)
    return _core.parse_program(read_text(path), str(path).encode(errors="backslashreplace").decode())


def _check(options: argparse.Namespace) -> int:
    program = read_program(options.file, options.operators)
    if counterexample := program.check():
        print(counterexample)
        return 1
    meaning = "it computes its graph" if program.has_graph else "it has no graph to compare its results with"
    print(f"{program.source}: in bounds, balanced, and free of deadlocks and races; {meaning}")
    return 0
