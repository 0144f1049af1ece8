"""The routes, with no web framework, so that aiohttp and Ray Serve offer the same."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field

from headrace import InputError, _core, _job
from headrace._server.choice import Choice
from headrace._server.completion import Completion
from headrace._server.engine import Engine
from headrace._server.errors import ApiError, Json
from headrace._server.fields import Fields
from headrace._server.guide import Guide, Guides
from headrace._server.metrics import Metrics
from headrace._server.models import Models
from headrace._server.order import Order, read_order
from headrace._server.reply import Reply
from headrace._server.settings import Settings
from headrace._source import Source
from headrace._text import Text

_MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60  # so that a client which falls silent cannot keep the server from stopping

# Long prompts take turns on one thread, and so leave the cores and the other threads to short ones.
_LONG_BODY_BYTES = 32 << 10
_LONG_PROMPTS = ThreadPoolExecutor(1)

_POSTS = ("/v1/chat/completions", "/v1/completions", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_GETS = ("/health", "/metrics", "/v1/models")


@dataclass
class Request:
    method: str
    path: str
    authorization: str
    body: AsyncIterable[bytes]


@dataclass
class Response:
    body: bytes | AsyncGenerator[bytes, None]
    status: int = 200
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


def _json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value).encode(), status)


class Api:
    def __init__(self, settings: Settings) -> None:
        """Loads the model, after all that can be refused sooner."""
        if settings.api_key is not None and not (settings.api_key.isascii() and settings.api_key.strip()):
            raise InputError("the API key must be ASCII, and not empty")
        self._key = settings.api_key
        source = Source(settings.model)
        self.models = Models(settings.name or settings.model, source.folder, settings.lora_folder)
        self.models.adapters = {name: self.models.read(name, path) for name, path in settings.lora.items()}
        if not settings.engine.random_weights:
            source.fetch_tokenizer()
            source.fetch_weights()
        self._text = Text(source)
        self._tokenizer = self._text.tokenizer if self._text.has_tokenizer else None

        adapters = list(self.models.adapters.values())
        service = _job.finish(_core.serve(source.folder, settings.engine, settings.max_batch, adapters))
        self.engine = Engine(service, settings.max_batch + settings.max_queue)
        vocab = self.engine.info.vocab_size
        ends = self.engine.end_tokens + (self._tokenizer.end_ids if self._tokenizer else [])
        self._end_tokens = sorted({token for token in ends if 0 <= token < vocab})
        self._guides = Guides(self._text, vocab, self._end_tokens)
        self._metrics = Metrics(self.engine)
        self._active = 0
        self._drained: asyncio.Event | None = None

    @asynccontextmanager
    async def respond(self, request: Request) -> AsyncIterator[Response]:
        """Send the response within the block. Leaving it, or being cancelled, ends the request's work."""
        async with AsyncExitStack() as ending:
            self._active += 1
            ending.callback(self._leave)
            try:
                response = await self._route(request, ending)
            except ApiError as error:
                response = _json(error.body, error.status)
            except InputError as error:
                message = str(error).replace(str(self.models.base_folder), self.models.base)
                response = _json(ApiError(400, message).body, 400)
            except Exception:
                logging.exception("a request for %s failed", request.path)
                response = _json(ApiError(500, "an internal error, which the server has logged").body, 500)
            self._metrics.responses.labels(response.status).inc()
            yield response

    async def drain(self) -> None:
        """Refuses new requests, and waits for those that have begun."""
        self._drained = asyncio.Event()
        if self._active:
            await self._drained.wait()

    def _leave(self) -> None:
        self._active -= 1
        if self._drained and not self._active:
            self._drained.set()

    async def _route(self, request: Request, ending: AsyncExitStack) -> Response:
        path = request.path
        if path != "/health":
            self._require_key(request.authorization)
        if path not in _POSTS + _GETS and not path.startswith("/v1/models/"):
            raise ApiError(404, f"there is no route {path[:200]}")
        if request.method != (method := "POST" if path in _POSTS else "GET"):
            raise ApiError(405, f"this route takes {method}")
        if self._drained:
            raise ApiError(503, "the server is shutting down")
        if method == "GET":
            return self._get(path)

        try:
            data = await asyncio.wait_for(_read(request.body), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
        body = Fields.parse(data)
        if path.endswith("completions"):
            return await self._complete(
                body, ending, is_chat="chat" in path, is_long=len(data) > _LONG_BODY_BYTES
            )
        self.models.require_adapter_folder()
        name = body.need("lora_name", str)
        if path == "/v1/load_lora_adapter":
            adapter = await asyncio.to_thread(self.models.read_for_client, name, body.need("lora_path", str))
            self.models.adapters[name] = adapter
            return _json(self.models.describe(name))
        self.models.require(name)
        if name == self.models.base:
            body.refuse("lora_name", "is the model itself")
        del self.models.adapters[name]
        return _json({"id": name, "object": "model", "deleted": True})

    def _require_key(self, authorization: str) -> None:
        if self._key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if not (
            scheme.lower() == "bearer"
            and key.isascii()
            and hmac.compare_digest(key.strip(), self._key.strip())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _get(self, path: str) -> Response:
        if path == "/health":
            if self.engine.illness():
                raise ApiError(503, "the engine is not producing tokens")
            return _json({"status": "ok"})
        if path == "/metrics":
            report, kind = self._metrics.report()
            return Response(report, headers={"Content-Type": kind})
        if path == "/v1/models":
            names = [self.models.base, *self.models.adapters]
            return _json({"object": "list", "data": list(map(self.models.describe, names))})
        return _json(self.models.describe(path.removeprefix("/v1/models/")))

    async def _complete(
        self, body: Fields, ending: AsyncExitStack, *, is_chat: bool, is_long: bool
    ) -> Response:
        arrival = time.monotonic()
        name = body.get("model", str) or self.models.base
        self.models.require(name)
        adapter = self.models.adapters.get(name)
        self.engine.require_room(1)
        order, choices, guide = await asyncio.get_running_loop().run_in_executor(
            _LONG_PROMPTS if is_long else None, self._prepare, body, is_chat
        )
        completion = Completion(self.engine, self._metrics, order, choices)
        ending.callback(completion.cancel)
        await completion.start(adapter, guide, arrival)

        reply = Reply(order, name, completion)
        if not order.streams:
            return _json(await reply.whole())
        events = await ending.enter_async_context(aclosing(reply.events()))
        return Response(events, headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    def _prepare(self, body: Fields, is_chat: bool) -> tuple[Order, list[Choice], Guide | None]:
        """All that is too slow for the thread that delivers tokens."""
        order = read_order(body, self._text, self.engine.info.max_context, is_chat=is_chat)
        order.options.stop_tokens = self._end_tokens
        prompts = [prompt for prompt in order.prompts for _ in range(order.n)]
        choices = [Choice(index, prompt, order, self._tokenizer) for index, prompt in enumerate(prompts)]
        return order, choices, self._guides.start(order.grammar) if order.grammar else None


async def _read(chunks: AsyncIterable[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than the limit of {_MAX_BODY_BYTES} bytes")
    return bytes(body)
