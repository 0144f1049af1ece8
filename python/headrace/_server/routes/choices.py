"""What OpenAI's two routes for completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated

import msgspec

from headrace._generation.choice import Choice, Logprob, Piece
from headrace._generation.settings import Json
from headrace._server.body import Body
from headrace._server.errors import ApiError
from headrace._server.routes.route import Route, encode
from headrace._server.usage import Usage

Count = Annotated[int, msgspec.Meta(ge=1)]


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Fields(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None


class ChoicesRoute(Route):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def read_shared(self, body: Body, **translated: object) -> None:
        fields = body.take(_Fields)
        self.streams, self._stream_options = fields.stream, fields.stream_options
        limits = [limit for limit in (fields.max_tokens, fields.max_completion_tokens) if limit]
        self.settings = body.settings(max_tokens=min(limits, default=None), **translated)
        self.wants_logprobs = self.settings.engine.logprobs is not None

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json:
        """Its own fields, among them `logprobs`."""

    @abstractmethod
    def chunk_choice(self, piece: Piece) -> Json:
        """Likewise."""

    def whole(self) -> bytes:
        """It may be 100 MB. Only join() copies so much without the interpreter lock."""
        parts = [encode(self._head(self.whole_object) | {"usage": self._usage()}).removesuffix(b"}")]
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


def _ending(choice: Choice) -> Json:
    return {"index": choice.index, "finish_reason": choice.finish, "stop_reason": choice.stop_string}
