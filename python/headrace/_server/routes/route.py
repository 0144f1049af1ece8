"""What a route that generates does: it translates a body to one request, and the choices back."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from headrace import _core
from headrace._generation.choice import Block, Blocks, Choice, Piece
from headrace._generation.model import Model, Prompt, Request
from headrace._generation.run import Prepared
from headrace._generation.settings import Json, Settings, refuse
from headrace._output import Delta
from headrace._server.body import Body
from headrace._server.errors import ApiError

encode = msgspec.json.Encoder().encode


def sampled_by_default(max_tokens: int | None = None) -> _core.GenerateOptions:
    """OpenAI's defaults, for what neither the request nor the checkpoint states."""
    options = _core.GenerateOptions()
    options.temperature, options.max_tokens = 1, max_tokens
    return options


class Route(ABC):
    prompts: Sequence[Prompt]
    settings: Settings
    streams: bool
    fallbacks = sampled_by_default()
    choices: list[Choice]  # once the request has started

    def __init__(self, body: Body, model: str, request_id: str) -> None:
        self.model = model
        self.request_id = request_id
        self.created = int(time.time())
        self.read(body)

    @abstractmethod
    def read(self, body: Body) -> None:
        """Sets `prompts`, `settings` and `streams`."""

    def prepare(self, model: Model, request: Request) -> list[Prepared]:
        """It runs on another thread, so it may be slow. A prompt leaves room for a token, if one is due."""
        return model.prepare(request, model.info.max_context - (self.settings.engine.max_tokens != 0))

    def is_slow(self, pieces: list[Piece]) -> bool:
        """Whether the events of these must be made on another thread."""
        return False

    # For a whole response.

    def collect(self, piece: Piece) -> None:  # noqa: B027 (most need only what the choices keep)
        """Encodes what would take too long at the end."""

    @abstractmethod
    def whole(self) -> bytes:
        """If there are log-probabilities, it runs on another thread."""

    # For a stream. Each returns server-sent events.

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def events(self, piece: Piece) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


class BlockRoute(Route):
    """One whose single answer is a list of blocks, each of which a stream opens, extends and closes."""

    def __init__(self, body: Body, model: str, request_id: str) -> None:
        self.sent = Blocks()
        super().__init__(body, model, request_id)
        if self.settings.text.n != 1:
            refuse("n", "is not supported on this route")
        if self.settings.engine.prompt_logprobs is not None:
            refuse("prompt_logprobs", "is not supported on this route")

    def events(self, piece: Piece) -> bytes:
        sent, events = self.sent, []
        for delta in piece.deltas:
            if sent.is_new(delta) and sent:
                events.append(self.close_block(len(sent) - 1, sent[-1], is_cut=False))
            count = len(sent)
            sent.add(delta)
            if len(sent) > count:
                events.append(self.open_block(count, sent[-1]))
            if delta.kind != "call":
                events.append(self.extend_block(len(sent) - 1, sent[-1], delta))
        if piece.finish and sent:
            events.append(self.close_block(len(sent) - 1, sent[-1], is_cut=piece.finish == "length"))
        return b"".join(events)

    @abstractmethod
    def open_block(self, index: int, block: Block) -> bytes: ...

    @abstractmethod
    def extend_block(self, index: int, block: Block, delta: Delta) -> bytes: ...

    @abstractmethod
    def close_block(self, index: int, block: Block, *, is_cut: bool) -> bytes: ...


def named_event(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
