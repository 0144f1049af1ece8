"""One answer: from the engine's events to text, tool calls and a reason to end."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace import _core
from headrace._server.errors import Json
from headrace._server.order import Order
from headrace._server.stops import Stops
from headrace._server.tools import CallParser

if TYPE_CHECKING:
    from headrace._tokenizer import Tokenizer


@dataclass
class Token:
    spelling: bytes
    logprob: float
    offset: int = 0  # in the text
    likeliest: list[Token] = field(default_factory=list)

    @property
    def text(self) -> str:
        try:
            return self.spelling.decode()
        except UnicodeDecodeError:  # as OpenAI spells a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling)


@dataclass
class Piece:
    """A part of an answer, or all of it."""

    index: int
    text: str = ""
    calls: list[Json] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if logprobs are wanted
    finish: str | None = None

    def extend(self, more: Piece) -> None:
        self.text += more.text
        self.calls += more.calls
        self.tokens += more.tokens
        self.finish = more.finish


class Choice:
    def __init__(self, index: int, prompt: list[int], order: Order, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.prompt = prompt
        self.drawn = 0
        self.cached = 0
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.detokenizer([] if order.is_chat else prompt) if tokenizer else None
        self._echo = order.echoes[index // order.n]
        self._stops = Stops(order.stops)
        self._calls = CallParser(order.tools) if order.tools else None
        self._offset = 0

    def push(self, event: _core.Event) -> Piece:
        assert event.token is not None, "an order leaves room for a token"
        self.drawn += 1
        self.cached = event.cached_tokens
        piece = Piece(self.index)
        text = ""
        if not event.stopped:  # an end token is no part of the answer
            text = self._detokenizer.push([event.token]) if self._detokenizer else ""
            if logprobs := event.logprobs:
                own, *likeliest = (Token(self._spelling(entry.token), entry.value) for entry in logprobs)
                piece.tokens = [Token(own.spelling, own.logprob, self._offset, likeliest)]
        if event.is_last and self._detokenizer:
            text += self._detokenizer.finish()
        self._offset += len(text)

        piece.text = self._stops.push(text, is_last=event.is_last)
        if event.is_last or self._stops.found:
            piece.finish = "stop" if event.stopped or self._stops.found else "length"
        if self._calls:
            piece.text, piece.calls = self._calls.push(piece.text, is_last=piece.finish is not None)
            if self._calls.is_done or (self._calls.count and piece.finish == "stop"):
                piece.finish = "tool_calls"
        piece.text, self._echo = self._echo + piece.text, ""
        return piece

    def _spelling(self, token: int) -> bytes:
        return self._tokenizer.spelling(token) if self._tokenizer else f"token_id:{token}".encode()
