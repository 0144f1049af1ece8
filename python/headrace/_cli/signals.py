"""Ctrl-C and SIGTERM. It imports little, since its handlers are in place before anything slow is imported."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

EXIT_SIGNAL = 128  # plus the signal's number, as a shell reports it
INTERRUPTED = "\nheadrace: interrupted"


class Terminated(BaseException):
    """SIGTERM, which unwinds the stack as Ctrl-C does, so that the launch is cancelled on the way."""


def _exit(number: int, frame: object) -> None:
    with suppress(OSError):
        os.write(2, f"{INTERRUPTED}\n".encode())
    os._exit(EXIT_SIGNAL + number)


def _terminate(number: int, frame: object) -> None:
    raise Terminated


def unwind_on_signals() -> None:
    signal.signal(signal.SIGTERM, _terminate)


def ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """For work that leaves nothing to cancel or to tidy: importing, loading and compiling.

    An exception could be lost in an import, and would have to wait for the compiler.
    """
    heard = [
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN
    ]
    earlier = {number: signal.signal(number, _exit) for number in heard}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
