"""What every request goes through. It has no web framework, so that aiohttp and Ray Serve offer the same."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec

from headrace import __version__, _core
from headrace._generation.model import Model, Request
from headrace._generation.settings import MOST_CHOICES, refuse
from headrace._server.access import cors_headers, require_key
from headrace._server.body import Body
from headrace._server.completion import Completion
from headrace._server.config import Config
from headrace._server.engine import Engine, Places
from headrace._server.errors import ApiError, Json
from headrace._server.exchange import Exchange, Response, json_response
from headrace._server.metrics import Metrics
from headrace._server.models import Models
from headrace._server.routes import chat, completions, messages, responses, tokens
from headrace._server.routes.route import Route
from headrace._source import adapter_folder

_MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60  # so that a client which falls silent cannot keep the server from stopping

# Long bodies take turns on one thread, and so leave the cores and the other threads to short ones.
_LONG_BODY_BYTES = 32 << 10
_LONG_BODIES = ThreadPoolExecutor(1)
# While such a thread runs, the loop waits this long for the interpreter lock after each call to the system.
_SWITCH_SECONDS = 0.0002

_PROBES = ("/health", "/metrics")  # which come too often for the usual log

_log = logging.getLogger("headrace")
_Result = TypeVar("_Result")


@dataclass
class _Post:
    """A request whose body has come."""

    exchange: Exchange
    data: bytes
    places: Places
    ending: AsyncExitStack

    async def off_loop(self, work: Callable[[], _Result]) -> _Result:
        is_long = len(self.data) > _LONG_BODY_BYTES
        return await asyncio.get_running_loop().run_in_executor(_LONG_BODIES if is_long else None, work)

    async def read(self, reader: Callable[[Body], _Result]) -> _Result:
        if len(self.data) <= _LONG_BODY_BYTES:
            return reader(Body(self.data))
        return await self.off_loop(lambda: reader(Body(self.data)))


class _Named(msgspec.Struct):
    model: str = ""


class _AdapterName(msgspec.Struct):
    lora_name: str


class _AdapterPath(_AdapterName):
    lora_path: str


class Api:
    def __init__(self, config: Config) -> None:
        """Loads the model, after all that can be refused sooner."""
        self._config = config
        self.model = Model(config.model, config.loading)
        self.models = Models(config.name or config.model, self.model.source.folder, config.lora_folder)
        self.models.adapters = {name: self.read_adapter(name, path) for name, path in config.lora.items()}
        self.model.serve(config.max_batch, list(self.models.adapters.values()))
        self.engine = Engine(self.model.service, config.max_batch + config.max_queue)
        self._metrics = Metrics(self.engine)
        self._active = 0
        self._drained: asyncio.Event | None = None

        self._gets: dict[str, Callable[[], Response]] = {
            "/health": self._health,
            "/metrics": self._report_metrics,
            "/version": lambda: json_response({"version": __version__}),
            "/v1/models": self._list_models,
        }
        self._posts: dict[str, Callable[[_Post], Awaitable[Response]]] = {
            "/v1/chat/completions": partial(self._generate, chat.ChatRoute),
            "/v1/completions": partial(self._generate, completions.CompletionsRoute),
            "/v1/responses": partial(self._generate, responses.ResponsesRoute),
            "/v1/messages": partial(self._generate, messages.MessagesRoute),
            "/v1/messages/count_tokens": partial(self._look_up, messages.count_tokens),
            "/tokenize": partial(self._look_up, tokens.tokenize),
            "/detokenize": partial(self._look_up, tokens.detokenize),
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
        }
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # or else each full collection would stop every stream while it walks all of the above

    def read_adapter(self, name: str, source: str) -> _core.Adapter:
        """One that the operator names, which may be on the hub."""
        return self.models.read(name, adapter_folder(source))

    @asynccontextmanager
    async def respond(self, exchange: Exchange) -> AsyncIterator[Response]:
        """Send the response within the block. Leaving it, or being cancelled, ends the request's work."""
        async with AsyncExitStack() as ending:
            self._active += 1
            ending.callback(self._leave, exchange)
            try:
                response = await self._route(exchange, ending)
            except Exception as cause:
                error = self._error(cause)
                is_anthropic = exchange.path.startswith("/v1/messages")
                body = error.for_anthropic() if is_anthropic else error.for_openai()
                response = json_response(body, error.status)
            exchange.status = response.status
            response.headers |= cors_headers(self._config.allowed_origins, exchange.method, exchange.headers)
            response.headers |= {"X-Request-Id": exchange.id, "Request-Id": exchange.id}
            self._metrics.responses.labels(response.status).inc()
            yield response

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that have begun."""
        self._drained = asyncio.Event()
        if self._active:
            await self._drained.wait()

    def _error(self, cause: Exception) -> ApiError:
        error = ApiError.of(cause)
        message = error.message.replace(str(self.models.base_folder), self.models.base)
        error.message = message.encode(errors="backslashreplace").decode()
        return error

    def _leave(self, exchange: Exchange) -> None:
        figures = exchange.figures | {"total_ms": round(1e3 * (time.monotonic() - exchange.arrival), 1)}
        is_quiet = exchange.route in _PROBES and exchange.status == 200
        _log.log(
            logging.DEBUG if is_quiet else logging.WARNING if exchange.status >= 500 else logging.INFO,
            "id=%s method=%s route=%s status=%d %s",
            exchange.id,
            exchange.method,
            exchange.route,
            exchange.status,
            " ".join(f"{name}={value}" for name, value in figures.items()),
        )
        self._active -= 1
        if self._drained and not self._active:
            self._drained.set()

    async def _route(self, exchange: Exchange, ending: AsyncExitStack) -> Response:
        path, get, post = exchange.path, self._gets.get(exchange.path), self._posts.get(exchange.path)
        if get or post:
            exchange.route = path
        elif (name := path.removeprefix("/v1/models/")) != path:
            exchange.route, get = "/v1/models/NAME", lambda: json_response(self._describe(name))
        if exchange.method == "OPTIONS" and self._config.allowed_origins:
            return Response(b"", 204, {})  # a browser's preflight, which has no key
        if path != "/health":
            require_key(self._config.api_key, exchange.headers)
        if self._drained:
            raise ApiError(503, "the server is shutting down")
        if get and exchange.method in ("GET", "HEAD"):
            return get()
        if post and exchange.method == "POST":
            places = Places(self.engine)
            ending.callback(places.hold, 0)
            try:
                data = await asyncio.wait_for(_receive(exchange, places), _BODY_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
            return await post(_Post(exchange, data, places, ending))
        if get or post:
            raise ApiError(405, f"this route takes {'GET' if get else 'POST'}")
        raise ApiError(404, f"there is no route {path[:200]}")

    def _health(self) -> Response:
        if self.engine.illness():
            raise ApiError(503, "the engine is not producing tokens")
        return json_response({"status": "ok"})

    def _report_metrics(self) -> Response:
        report, kind = self._metrics.report()
        return Response(report, headers={"Content-Type": kind})

    def _describe(self, name: str) -> Json:
        return self.models.describe(name) | {"max_model_len": self.model.info.max_context}

    def _list_models(self) -> Response:
        names = [self.models.base, *self.models.adapters]
        return json_response({"object": "list", "data": list(map(self._describe, names))})

    def _model_in(self, body: Body) -> str:
        name = body.take(_Named).model or self.models.base
        self.models.require(name)
        return name

    async def _look_up(self, answer: Callable[[Body, Model], Json], post: _Post) -> Response:
        def work() -> Response:
            body = Body(post.data)
            self._model_in(body)
            return json_response(answer(body, self.model))

        return await post.off_loop(work)

    async def _generate(self, kind: type[Route], post: _Post) -> Response:
        route = await post.read(lambda body: kind(body, self._model_in(body), post.exchange.id))
        self.models.require(route.model)  # which may have been unloaded meanwhile
        request = Request(
            route.prompts, route.settings, self.models.adapters.get(route.model), route.fallbacks
        )
        if (count := len(route.prompts) * route.settings.text.n) > MOST_CHOICES:
            refuse("n", f"times the number of prompts must be at most {MOST_CHOICES}")
        post.places.hold(count)
        prepared = await post.off_loop(partial(route.prepare, self.model, request))

        completion = Completion(self.engine, self._metrics, post.exchange, post.places, prepared)
        post.ending.callback(completion.end)
        route.choices = completion.choices
        if route.streams:
            events = await post.ending.enter_async_context(aclosing(self._stream(route, completion, post)))
            return Response(
                events, headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            )
        async for pieces in completion.batches():
            for piece in pieces:
                route.collect(piece)
        is_small = route.settings.engine.logprobs is None and route.settings.engine.prompt_logprobs is None
        return Response(route.whole() if is_small else await post.off_loop(route.whole))

    async def _stream(self, route: Route, completion: Completion, post: _Post) -> AsyncGenerator[bytes, None]:
        if opening := route.opening():
            yield opening
        try:
            async for pieces in completion.batches():
                join = partial(b"".join, map(route.events, pieces))
                if events := await post.off_loop(join) if route.is_slow(pieces) else join():
                    yield events
            closing = route.closing()
        except Exception as cause:
            error = self._error(cause)
            post.exchange.status = error.status
            closing = route.failure(error)
        yield closing

    async def _load_adapter(self, post: _Post) -> Response:
        self.models.require_adapter_folder()
        asked = await post.read(lambda body: body.take(_AdapterPath))
        adapter = await asyncio.to_thread(self.models.read_for_client, asked.lora_name, asked.lora_path)
        self.models.adapters[asked.lora_name] = adapter
        return json_response(self._describe(asked.lora_name))

    async def _unload_adapter(self, post: _Post) -> Response:
        self.models.require_adapter_folder()
        name = (await post.read(lambda body: body.take(_AdapterName))).lora_name
        self.models.require(name)
        if name == self.models.base:
            refuse("lora_name", "is the model itself")
        del self.models.adapters[name]
        return json_response({"id": name, "object": "model", "deleted": True})


async def _receive(exchange: Exchange, places: Places) -> bytes:
    """A request takes its place in the queue as soon as it costs much: once its body is long, or whole."""
    too_large = ApiError(413, f"the body is larger than the limit of {_MAX_BODY_BYTES} bytes")
    stated = exchange.headers.get("Content-Length", "")
    if stated.isdecimal() and float(stated) > _MAX_BODY_BYTES:
        raise too_large
    places.require(1)
    body = bytearray()
    async for chunk in exchange.body:
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise too_large
        if len(body) > _LONG_BODY_BYTES:
            places.hold(1)
    places.hold(1)
    return bytes(body)
