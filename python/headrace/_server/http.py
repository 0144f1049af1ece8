"""The API on aiohttp, from the first connection to the last."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from headrace import DeviceError, InputError
from headrace._server.api import Api
from headrace._server.connections import ACCEPT_BURST, IDLE_SECONDS, Connections, report_loop_error
from headrace._server.errors import ApiError
from headrace._server.exchange import Exchange, Response

_WRITE_SECONDS = 60  # a client that reads nothing for so long has gone
_FAREWELL_SECONDS = 5  # for clients to hear that the device has failed
_SLICE_BYTES = 256 << 10  # of a long body, between which other requests have their turn
_SMALL_BYTES = 16 << 10  # a transport takes so much more without making its writer wait


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and would log a traceback that quotes what was sent."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


_library_log = logging.getLogger("aiohttp.server")
_library_log.addFilter(_is_ours)


class _Server(web.Server):
    def __init__(self, api: Api) -> None:
        super().__init__(
            self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=IDLE_SECONDS
        )
        self._api = api
        self._watch = Connections()
        self._transports: dict[object, asyncio.BaseTransport] = {}  # a handler forgets its own too soon

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._transports[handler] = transport
        self._watch.opened(transport)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if transport := self._transports.pop(handler, None):
            self._watch.lost(transport)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (transport := request.transport) is None:
            raise asyncio.CancelledError
        self._watch.began(transport)
        try:
            exchange = Exchange(request.method, request.path, request.headers, _body(request))
            async with self._api.respond(exchange) as response:
                return await _send(request, transport, response)
        finally:
            self._watch.ended(transport)


async def _body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        async for chunk in request.content.iter_any():
            yield chunk
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise ApiError(400, f"the body cannot be read: {error}") from None


async def _send(
    request: web.BaseRequest, transport: asyncio.Transport, response: Response
) -> web.StreamResponse:
    sent = web.StreamResponse(status=response.status, headers=response.headers)

    async def write(data: bytes) -> None:
        # A timer for each token would cost more than its write.
        if len(data) < _SMALL_BYTES and not transport.get_write_buffer_size():
            await sent.write(data)
        else:
            await asyncio.wait_for(sent.write(data), _WRITE_SECONDS)
            await asyncio.sleep(0)

    try:
        if isinstance(response.body, bytes):
            sent.content_length = len(response.body)
        await sent.prepare(request)
        if not isinstance(response.body, bytes):
            async for events in response.body:
                await write(events)
        elif request.method != "HEAD":
            for start in range(0, len(response.body), _SLICE_BYTES):
                await write(response.body[start : start + _SLICE_BYTES])
        await asyncio.wait_for(sent.write_eof(), _WRITE_SECONDS)
    except (ConnectionError, asyncio.TimeoutError):
        transport.abort()
    return sent


async def _listen(server: _Server, host: str, port: int) -> asyncio.Server:
    try:
        listener = await asyncio.get_running_loop().create_server(server, host, port, backlog=ACCEPT_BURST)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    for own in listener.sockets:  # asyncio has one number for its burst and for the system's queue
        with own.dup() as same:
            same.listen(socket.SOMAXCONN)
    return listener


async def serve(api: Api, host: str, port: int, announce: Callable[[str], None]) -> bool:
    """Runs until SIGTERM. Says whether the running requests then finished before a second one came."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncio.get_running_loop().set_exception_handler(report_loop_error)
    api.engine.attach()
    server, listener = _Server(api), None
    try:
        listener = await _listen(server, host, port)
        address, port = listener.sockets[0].getsockname()[:2]
        announce(f"http://{f'[{address}]' if ':' in address else address}:{port}")

        termination, failure = (
            asyncio.create_task(terminated.wait()),
            asyncio.create_task(api.engine.failed.wait()),
        )
        await asyncio.wait([termination, failure], return_when=asyncio.FIRST_COMPLETED)
        terminated.clear()
        drained = asyncio.create_task(api.drain())
        listener.close()
        await asyncio.wait(
            [drained, asyncio.create_task(terminated.wait()), failure], return_when=asyncio.FIRST_COMPLETED
        )
        if failure.done():
            await asyncio.wait([drained], timeout=_FAREWELL_SECONDS)
            raise DeviceError(api.engine.status().failure)
        return drained.done()
    finally:
        if listener:
            listener.close()
        server.pre_shutdown()
        await server.shutdown(timeout=0.1)
        api.engine.close()
