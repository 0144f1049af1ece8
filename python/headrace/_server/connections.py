"""Keeps idle connections from using up the process's file descriptors."""

import asyncio
import errno
import logging
import resource
from contextlib import suppress
from functools import cache
from typing import Any

_FIRST_REQUEST_SECONDS = 10
IDLE_SECONDS = 75  # between requests; longer than the 60 after which load balancers reuse no connection

ACCEPT_BURST = 32  # connections that the loop accepts before any is counted
_SPARE_DESCRIPTORS = 4 * ACCEPT_BURST  # for those, and for the server's own files


class Connections:
    def __init__(self) -> None:
        """Raises the process's limit as far as it may."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = max(limit - _SPARE_DESCRIPTORS, limit // 2)
        self._open: set[asyncio.BaseTransport] = set()
        self._idle: dict[asyncio.BaseTransport, asyncio.TimerHandle] = {}  # the longest idle first

    def opened(self, transport: asyncio.BaseTransport) -> None:
        self._open.add(transport)
        self._rest(transport, _FIRST_REQUEST_SECONDS)
        if len(self._open) > self._most:
            _say_once(
                f"{self._most} connections are open, which is the limit (ulimit -n); idle ones are closed"
            )
            self._close(next(iter(self._idle)))

    def began(self, transport: asyncio.BaseTransport) -> None:
        if timer := self._idle.pop(transport, None):
            timer.cancel()

    def ended(self, transport: asyncio.BaseTransport) -> None:
        if transport in self._open:
            self._rest(transport, IDLE_SECONDS)

    def lost(self, transport: asyncio.BaseTransport) -> None:
        self.began(transport)
        self._open.discard(transport)

    def _rest(self, transport: asyncio.BaseTransport, seconds: float) -> None:
        self._idle[transport] = asyncio.get_running_loop().call_later(seconds, self._close, transport)

    def _close(self, transport: asyncio.BaseTransport) -> None:
        self.lost(transport)
        transport.close()


def report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The loop would log a traceback for each connection that it cannot accept, again and again."""
    if getattr(context.get("exception"), "errno", None) in (errno.EMFILE, errno.ENFILE):
        _say_once("there are no file descriptors left (ulimit -n), so new connections wait")
    else:
        loop.default_exception_handler(context)


@cache
def _say_once(message: str) -> None:
    logging.getLogger("headrace").warning(message)
