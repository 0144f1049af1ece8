"""Completions in OpenAI's shapes, whole or as server-sent events."""

import json
import os
import time
from collections.abc import AsyncGenerator

from headrace._server.choice import Piece, Token
from headrace._server.completion import Completion
from headrace._server.errors import ApiError, Json
from headrace._server.order import Order


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % json.dumps(value).encode()


def _chat_token(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.spelling)}


class Reply:
    def __init__(self, order: Order, model: str, completion: Completion) -> None:
        self._order = order
        self._completion = completion
        self._count = order.n * len(order.prompts)
        kind = "chat.completion.chunk" if order.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if order.is_chat else 'cmpl'}-{os.urandom(16).hex()}",
            "object": kind if order.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        answers = [Piece(index) for index in range(self._count)]
        async for piece in self._completion.pieces():
            answers[piece.index].extend(piece)
        return self._head | {"choices": list(map(self._choice, answers)), "usage": self._completion.usage()}

    async def events(self) -> AsyncGenerator[bytes, None]:
        head: Json = self._head | ({"usage": None} if self._order.streams_usage else {})
        for index in range(self._count if self._order.is_chat else 0):
            opening = self._choice(Piece(index)) | {"delta": {"role": "assistant", "content": ""}}
            yield _event(head | {"choices": [opening]})
        try:
            async for piece in self._completion.pieces():
                yield _event(head | {"choices": [self._choice(piece)]})
        except ApiError as error:
            yield _event(error.body)
            return
        if self._order.streams_usage:
            yield _event(head | {"choices": [], "usage": self._completion.usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.index,
            "logprobs": self._logprobs(piece.tokens),
            "finish_reason": piece.finish,
        }
        if not self._order.is_chat:
            return choice | {"text": piece.text}
        if self._order.streams:
            delta = {"content": piece.text, "tool_calls": piece.calls}
            return choice | {"delta": {key: value for key, value in delta.items() if value}}
        message: Json = {"role": "assistant", "content": piece.text}
        if piece.calls:
            calls = [{key: value for key, value in call.items() if key != "index"} for call in piece.calls]
            message |= {"content": piece.text or None, "tool_calls": calls}
        return choice | {"message": message}

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if self._order.shaping.logprobs is None:
            return None
        if self._order.is_chat:
            return {
                "content": [
                    _chat_token(t) | {"top_logprobs": list(map(_chat_token, t.likeliest))} for t in tokens
                ]
            }
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.text: other.logprob for other in [*t.likeliest, t]} for t in tokens],
            "text_offset": [token.offset for token in tokens],
        }
