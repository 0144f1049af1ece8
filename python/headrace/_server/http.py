"""The API on aiohttp, from the first connection to the last."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from functools import partial

from aiohttp import web

from headrace import DeviceError, InputError
from headrace._server.api import Api, Request
from headrace._server.errors import ApiError

_WRITE_SECONDS = 60  # a client that reads nothing for so long has gone
_FAREWELL_SECONDS = 5  # for clients to hear that the device has failed


async def _body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        async for chunk in request.content.iter_any():
            yield chunk
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(400, f"the body cannot be read: {error}") from None


async def _handle(api: Api, request: web.BaseRequest) -> web.StreamResponse:
    asked = Request(request.method, request.path, request.headers.get("Authorization", ""), _body(request))
    async with api.respond(asked) as response:
        sent = web.StreamResponse(status=response.status, headers=response.headers)
        try:
            if isinstance(response.body, bytes):
                sent.content_length = len(response.body)
            await sent.prepare(request)
            if not isinstance(response.body, bytes):
                async for event in response.body:
                    await asyncio.wait_for(sent.write(event), _WRITE_SECONDS)
            elif request.method != "HEAD":
                await asyncio.wait_for(sent.write(response.body), _WRITE_SECONDS)
            await asyncio.wait_for(sent.write_eof(), _WRITE_SECONDS)
        except (ConnectionError, asyncio.TimeoutError):
            if request.transport:
                request.transport.abort()
        return sent


async def serve(api: Api, host: str, port: int, announce: Callable[[str], None]) -> bool:
    """Runs until SIGTERM. Says whether the running requests then finished before a second one came."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    api.engine.attach()
    server = web.Server(partial(_handle, api), handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=1024)
        try:
            await site.start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
        address, port = runner.addresses[0][:2]
        announce(f"http://{f'[{address}]' if ':' in address else address}:{port}")

        termination, failure = (
            asyncio.create_task(terminated.wait()),
            asyncio.create_task(api.engine.failed.wait()),
        )
        await asyncio.wait([termination, failure], return_when=asyncio.FIRST_COMPLETED)
        terminated.clear()
        drained = asyncio.create_task(api.drain())
        await site.stop()
        await asyncio.wait(
            [drained, asyncio.create_task(terminated.wait()), failure], return_when=asyncio.FIRST_COMPLETED
        )
        if failure.done():
            await asyncio.wait([drained], timeout=_FAREWELL_SECONDS)
            raise DeviceError(api.engine.status().failure)
        return drained.done()
    finally:
        await runner.cleanup()
        api.engine.close()
