"""OpenAI's /v1/completions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from headrace._generation.choice import Choice, Logprob, Piece, token_text
from headrace._generation.model import Model, Request
from headrace._generation.run import Prepared
from headrace._generation.settings import MOST_CHOICES, Json, refuse
from headrace._server.body import Body
from headrace._server.routes.choices import ChoicesRoute, shown_logprob
from headrace._server.routes.route import encode, sampled_by_default

if TYPE_CHECKING:
    from headrace._tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Row = tuple[str, float | None, dict[str, float] | None, int]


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
        engine = self.settings.engine
        self._scores_echo = fields.echo and self.wants_logprobs
        if self._scores_echo:
            engine.prompt_logprobs = max(engine.logprobs or 0, engine.prompt_logprobs or 0)
        self._wants_echo = fields.echo
        self._echoes: dict[int, str] = {}  # what each choice starts with, until that is sent
        self._echo_lengths: dict[int, int] = {}
        self._offsets: Counter[int] = Counter()  # in the text after the echo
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
        self._echo_lengths = {index: len(text) for index, text in self._echoes.items()}
        return prepared

    def is_slow(self, pieces: list[Piece]) -> bool:
        return self._scores_echo and any(piece.choice.index in self._echoes for piece in pieces)

    def collect(self, piece: Piece) -> None:
        self._rows[piece.choice.index] += [tuple(map(encode, row)) for row in self._logprob_rows(piece)]

    def whole_choice(self, choice: Choice) -> Json:
        rows = [tuple(map(encode, row)) for row in self._echo_rows(choice)] + self._rows.pop(choice.index, [])
        logprobs = {
            name: msgspec.Raw(b"[%b]" % b",".join([row[i] for row in rows]))
            for i, name in enumerate(_COLUMNS)
        }
        text = self._echoes.pop(choice.index, "") + choice.blocks.text_of("content")
        fields = {"text": text, "logprobs": logprobs if self.wants_logprobs else None}
        return fields | self.prompt_logprobs(choice)

    def opening(self) -> bytes:
        return b""

    def chunk_choice(self, piece: Piece) -> Json:
        rows = [*self._echo_rows(piece.choice), *self._logprob_rows(piece)] if self.wants_logprobs else []
        text = self._echoes.pop(piece.choice.index, "") + "".join([delta.text for delta in piece.deltas])
        if not self.wants_logprobs:
            return {"text": text, "logprobs": None}
        return {"text": text, "logprobs": {name: [row[i] for row in rows] for i, name in enumerate(_COLUMNS)}}

    def _echo_rows(self, choice: Choice) -> Iterator[_Row]:
        """Those of the prompt, until it has been sent."""
        echo, tokenizer = self._echoes.get(choice.index), choice.prompt.tokenizer
        if not self._scores_echo or echo is None or tokenizer is None:
            return
        ids, likeliest = choice.prompt.ids, self.settings.engine.logprobs
        offsets = _offsets(tokenizer, ids, echo)
        for token, own, offset in zip(ids, choice.prompt_logprobs(), offsets, strict=True):
            if own is None:
                yield token_text(tokenizer.spelling(token)), None, None, offset
            else:
                yield _row(own, offset, likeliest)

    def _logprob_rows(self, piece: Piece) -> list[_Row]:
        """One, or none. After an echo even an end token has one, since a scorer drops the last row."""
        if (own := piece.logprob if self._scores_echo else shown_logprob(piece)) is None:
            return []
        index = piece.choice.index
        offset, self._offsets[index] = self._offsets[index], piece.text_length
        return [_row(own, self._echo_lengths.get(index, 0) + offset)]


def _row(own: Logprob, offset: int, likeliest: int | None = None) -> _Row:
    return own.token, own.logprob, {each.token: each.logprob for each in (*own.top[:likeliest], own)}, offset


def _offsets(tokenizer: "Tokenizer", ids: list[int], text: str) -> Iterator[int]:
    """Where each token starts in the text of them all, which may or may not spell a special one."""
    detokenizer, offset = tokenizer.detokenizer(), 0
    for token in ids:
        yield min(offset, len(text))
        if token not in tokenizer.special_ids:
            offset += len(detokenizer.push(token))
        elif text.startswith(spelling := tokenizer.spelling(token).decode(), offset):
            offset += len(spelling)
