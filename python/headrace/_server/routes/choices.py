"""What OpenAI's two routes for completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated

import msgspec

from headrace._generation.choice import Choice, Logprob, Piece
from headrace._generation.model import Model, Request
from headrace._generation.run import Prepared
from headrace._generation.settings import Json, refuse
from headrace._server.body import Body
from headrace._server.errors import ApiError
from headrace._server.routes.route import Route, encode
from headrace._server.usage import Usage

Count = Annotated[int, msgspec.Meta(ge=1)]
_Limit = Annotated[int, msgspec.Meta(ge=0)]

_MOST_PROMPT_LOGPROBS = 1 << 22  # in a response, where each takes some 70 bytes


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Fields(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None


class ChoicesRoute(Route):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def read_shared(self, body: Body, **translated: object) -> None:
        fields = body.take(_Fields)
        self.streams, self._stream_options = fields.stream, fields.stream_options
        limits = [limit for limit in (fields.max_tokens, fields.max_completion_tokens) if limit is not None]
        self.settings = body.settings(max_tokens=min(limits, default=None), **translated)
        self.wants_logprobs = self.settings.engine.logprobs is not None
        self.prompt_likeliest = self.settings.engine.prompt_logprobs
        if self.streams and self.prompt_likeliest is not None:
            refuse("prompt_logprobs", "cannot go with stream")

    def prepare(self, model: Model, request: Request) -> list[Prepared]:
        prepared = super().prepare(model, request)
        if (likeliest := self.settings.engine.prompt_logprobs) is not None:
            count = (1 + likeliest) * sum(
                len(choice.prompt.ids) for own in prepared for choice in own.choices
            )
            if count > _MOST_PROMPT_LOGPROBS:
                refuse(
                    "logprobs" if self.prompt_likeliest is None else "prompt_logprobs",
                    f"asks for {count} log-probabilities of prompts; the limit is {_MOST_PROMPT_LOGPROBS}",
                )
        return prepared

    def prompt_logprobs(self, choice: Choice) -> Json:
        """vLLM's field, if it was asked for."""
        if (likeliest := self.prompt_likeliest) is None:
            return {}
        entries = [encode(own and _by_id(own, likeliest)) for own in choice.prompt_logprobs()]
        return {"prompt_logprobs": msgspec.Raw(b"[%b]" % b",".join(entries))}

    def whole_fields(self) -> Json:
        """Those beside the choices."""
        return self._head(self.whole_object) | {"usage": self._usage()}

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json:
        """Its own fields, among them `logprobs`."""

    @abstractmethod
    def chunk_choice(self, piece: Piece) -> Json:
        """Likewise."""

    def whole(self) -> bytes:
        """It may be 100 MB. Only join() copies so much without the interpreter lock."""
        parts = [encode(self.whole_fields()).removesuffix(b"}")]
        for choice in self.choices:
            parts += [
                b"," if choice.index else b',"choices":[',
                encode(self.whole_choice(choice) | _ending(choice)),
            ]
        return b"".join([*parts, b"]}"])

    def events(self, piece: Piece) -> bytes:
        fields = self.chunk_choice(piece)
        if piece.finish:
            return self.chunk(fields | _ending(piece.choice))
        fields["index"], fields["finish_reason"] = piece.choice.index, None
        return self.chunk(fields)

    def chunk(self, choice: Json) -> bytes:
        if self._stream_options.include_usage:
            usage = encode(self._usage()) if self._stream_options.continuous_usage_stats else b"null"
            return b'%b[%b],"usage":%b}\n\n' % (self._chunk_start, encode(choice), usage)
        return b"%b[%b]}\n\n" % (self._chunk_start, encode(choice))

    def closing(self) -> bytes:
        usage = b'%b[],"usage":%b}\n\n' % (self._chunk_start, encode(self._usage()))
        return (usage if self._stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error.for_openai())

    @cached_property
    def _chunk_start(self) -> bytes:
        """All that the chunks have in common is encoded once."""
        return b'data: %b,"choices":' % encode(self._head(self.chunk_object)).removesuffix(b"}")

    def _head(self, kind: str) -> Json:
        name = f"{self.id_prefix}-{self.request_id}"
        return {"id": name, "object": kind, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        usage = Usage.of(self.choices)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def shown_logprob(piece: Piece) -> Logprob | None:
    """An end token is no part of the answer."""
    return None if piece.is_end_token else piece.logprob


def _by_id(own: Logprob, likeliest: int) -> dict[int, Json]:
    return {
        each.token_id: {"logprob": each.logprob, "rank": each.rank, "decoded_token": each.token}
        for each in (own, *own.top[:likeliest])
    }


def _ending(choice: Choice) -> Json:
    return {"index": choice.index, "finish_reason": choice.finish, "stop_reason": choice.stop_string}
