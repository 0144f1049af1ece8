"""The server's log on standard error. A reader that stalls costs lines, and never holds up a request."""

import logging
import os
import queue
import threading
import time
from contextlib import suppress

from headrace._printable import printable

_MOST_LINES = 10_000
_FLUSH_SECONDS = 0.2


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 (the library's name)
        return printable(super().formatMessage(record), keep="")


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MOST_LINES)
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(printable(self.format(record)) + "\n")

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            # Not through sys.stderr, whose lock the interpreter needs at its exit.
            with suppress(OSError):
                os.write(2, self._lines.get().encode())
            self._lines.task_done()


def configure(level: str) -> None:
    """Other libraries keep to warnings, since they would log what clients sent."""
    writer = _Writer()
    writer.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    own = logging.getLogger("headrace")
    own.setLevel(level.upper())
    logging.basicConfig(level=max(own.level, logging.WARNING), handlers=[writer])
