"""What goes to standard error: progress, the device and the speed."""

import sys

_REPORT_LINES = 6  # of an interrupted launch; a failed one is reported in full


def say(message: str, end: str = "\n") -> None:
    if sys.stderr:  # print() would fall back on standard output
        print(message, end=end, file=sys.stderr, flush=True)


def say_device(device: str, name: str, passed_over: str, detail: str = "") -> None:
    say(f"device: {device} ({name}){detail}")
    if passed_over:
        say(f"no GPU taken: {passed_over}")


def say_interrupted(cause: BaseException) -> None:
    say("\nheadrace: interrupted")
    for report in getattr(cause, "__notes__", []):
        say("\n".join(report.splitlines()[:_REPORT_LINES]))
