"""OpenAI's /v1/completions."""

from collections import Counter, defaultdict
from typing import Any

import msgspec

from headrace._generation.choice import Choice, Piece
from headrace._generation.model import Model, Request
from headrace._generation.run import Prepared
from headrace._generation.settings import MOST_CHOICES, Json, refuse
from headrace._server.body import Body
from headrace._server.routes.choices import ChoicesRoute, shown_logprob
from headrace._server.routes.route import encode, sampled_by_default

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class _Fields(msgspec.Struct):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | bool = False


class CompletionsRoute(ChoicesRoute):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    fallbacks = sampled_by_default(max_tokens=16)

    def read(self, body: Body) -> None:
        fields = body.take(_Fields)
        given = fields.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        self.prompts = given if is_several else [given]
        if len(self.prompts) > MOST_CHOICES or not all(isinstance(each, str | list) for each in self.prompts):
            refuse("prompt", f"must be a string, a list of token ids, or a list of up to {MOST_CHOICES} such")
        self.read_shared(body, logprobs=None if fields.logprobs is False else fields.logprobs)
        if fields.echo and self.wants_logprobs:
            refuse("echo", "cannot go with logprobs, since a prompt's are not computed")
        self._wants_echo = fields.echo
        self._echoes: dict[int, str] = {}  # what each choice starts with, until that is sent
        self._offsets: Counter[int] = Counter()
        self._rows: defaultdict[int, list[tuple[bytes, ...]]] = defaultdict(list)

    def prepare(self, model: Model, request: Request) -> list[Prepared]:
        prepared = super().prepare(model, request)
        for prompt, own in zip(self.prompts, prepared, strict=True) if self._wants_echo else ():
            ids = own.choices[0].prompt.ids
            text = (
                prompt
                if isinstance(prompt, str)
                else model.text.tokenizer.decode(ids, skip_special_tokens=True)
            )
            self._echoes |= {choice.index: text for choice in own.choices}
        return prepared

    def collect(self, piece: Piece) -> None:
        self._rows[piece.choice.index] += [tuple(map(encode, row)) for row in self._logprob_rows(piece)]

    def whole_choice(self, choice: Choice) -> Json:
        rows = self._rows.pop(choice.index, [])
        logprobs = {
            name: msgspec.Raw(b"[%b]" % b",".join([row[i] for row in rows]))
            for i, name in enumerate(_COLUMNS)
        }
        text = self._echoes.pop(choice.index, "") + choice.blocks.text_of("content")
        return {"text": text, "logprobs": logprobs if self.wants_logprobs else None}

    def opening(self) -> bytes:
        return b""

    def chunk_choice(self, piece: Piece) -> Json:
        text = self._echoes.pop(piece.choice.index, "") + "".join([delta.text for delta in piece.deltas])
        if not self.wants_logprobs:
            return {"text": text, "logprobs": None}
        rows = self._logprob_rows(piece)
        return {"text": text, "logprobs": {name: [row[i] for row in rows] for i, name in enumerate(_COLUMNS)}}

    def _logprob_rows(self, piece: Piece) -> list[tuple[object, ...]]:
        """One, or none."""
        if (own := shown_logprob(piece)) is None:
            return []
        offset = self._offsets[piece.choice.index]
        self._offsets[piece.choice.index] = piece.text_length
        return [(own.token, own.logprob, {each.token: each.logprob for each in (*own.top, own)}, offset)]
