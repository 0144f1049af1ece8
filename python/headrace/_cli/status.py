"""What goes to standard error: progress, the device and the speed."""

import sys

from headrace._cli.signals import INTERRUPTED
from headrace._printable import printable

_REPORT_LINES = 6  # of an interrupted launch; a failed one is reported in full


def say(message: str, end: str = "\n") -> None:
    if sys.stderr:  # print() would fall back on standard output
        print(printable(message), end=end, file=sys.stderr, flush=True)


def say_device(device: str, name: str, passed_over: str, detail: str = "") -> None:
    say(f"device: {device} ({name}){detail}" + (f"; no GPU taken: {passed_over}" if passed_over else ""))


def say_progress(message: str) -> None:
    """For a person who is waiting, and of no use in a log."""
    if sys.stderr and sys.stderr.isatty():
        say(message)


def say_thought(text: str) -> None:
    if sys.stderr:
        text = printable(text, keep="\n\t")
        print(f"\x1b[2m{text}\x1b[22m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def say_interrupted(cause: BaseException) -> None:
    say(INTERRUPTED)
    for report in getattr(cause, "__notes__", []):
        say("\n".join(report.splitlines()[:_REPORT_LINES]))
