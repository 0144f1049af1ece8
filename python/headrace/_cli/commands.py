"""The `headrace` command: parsing, and the exit code for each way that a command can end."""

import argparse
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from headrace import DeviceError, InputError, __version__
from headrace._cli import bench, calibrate, chat, check, compile_step, execute, run, serve, trace, tune
from headrace._cli.signals import EXIT_SIGNAL, Terminated, ignore_signals
from headrace._cli.status import say, say_interrupted
from headrace._device import CardWarning

_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in a user's script would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="headrace", description="Run language models on virtual cores, on Hopper or the CPU."
    )
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {
        "run": run,
        "chat": chat,
        "serve": serve,
        "compile": compile_step,
        "check": check,
        "exec": execute,
        "bench": bench,
        "calibrate": calibrate,
        "tune": tune,
        "trace": trace,
    }.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _with_hyphens(argument: str) -> str:
    """As in vLLM, --max_model_len is --max-model-len."""
    is_text = " " in argument  # by argparse's own rule
    return argument if is_text else re.sub(r"^--[a-z_-]+", lambda flag: flag[0].replace("_", "-"), argument)


def _prepare_process() -> None:
    warnings.simplefilter("ignore", CardWarning)
    warnings.showwarning = lambda message, *_, **__: say(f"note: {message}")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot


def _drop_output() -> None:
    """Python flushes at exit, and would report the failure a second time."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)


def run_command(arguments: Sequence[str] | None) -> int:
    _prepare_process()
    try:
        given = sys.argv[1:] if arguments is None else arguments
        options = _parser().parse_args(list(map(_with_hyphens, given)))
        status: int = options.command(options) or 0
        print(end="", flush=True)
    except (InputError, DeviceError) as error:
        say(f"headrace: error: {error}")
        return _EXIT_BAD_INPUT if isinstance(error, InputError) else _EXIT_FAILURE
    except (KeyboardInterrupt, Terminated) as cause:
        ignore_signals()
        say_interrupted(cause)
        return EXIT_SIGNAL + (signal.SIGTERM if isinstance(cause, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        _drop_output()
        return EXIT_SIGNAL + signal.SIGPIPE
    except (OSError, MemoryError) as error:
        say(f"headrace: error: {'out of memory' if isinstance(error, MemoryError) else error}")
        _drop_output()
        return _EXIT_FAILURE
    return status
