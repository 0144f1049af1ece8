"""Output that follows a JSON schema, through llguidance."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from headrace._server.errors import ApiError, Json

if TYPE_CHECKING:
    import llguidance

    from headrace._text import Text

# Threads of their own, so that no prompt holds up a mask. llguidance releases the interpreter lock.
_MASKERS = ThreadPoolExecutor(4)

# A model that may choose its blanks can go on choosing them for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def json_grammar(schema: Json) -> str:
    return f"start: {_rule(schema)}"


def call_grammar(schemas: Mapping[str, Json], arguments_key: str) -> str:
    """One call of any of these functions, with no tags. Each schema stays the root of its own references."""
    lines = ["start: " + " | ".join(f"call{i}" for i in range(len(schemas)))]
    for i, (name, schema) in enumerate(schemas.items()):
        head = f'{{"name": {json.dumps(name)}, "{arguments_key}": '
        lines += [f'call{i}: {json.dumps(head)} arguments{i} "}}"', f"arguments{i}: {_rule(schema)}"]
    return "\n".join(lines)


class Guide:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy())

    async def mask_after(self, token: int | None) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(_MASKERS, self._mask_after, token)

    def require_complete(self) -> None:
        if not self._matcher.is_accepting():
            raise ApiError(400, "the schema cannot be followed: it spells out one of the model's end tokens")

    def _mask_after(self, token: int | None) -> bytes:
        if token is not None:
            self._matcher.consume_token(token)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ApiError(
                400, f"the schema cannot be followed: {self._matcher.get_error().splitlines()[0][:500]}"
            )
        return mask


class Guides:
    def __init__(self, text: Text, vocab_size: int, end_tokens: list[int]) -> None:
        self._text, self._vocab_size, self._end_tokens = text, vocab_size, end_tokens

    def start(self, grammar: str) -> Guide:
        try:
            import llguidance
        except ImportError:
            raise ApiError(
                400, "output that follows a schema needs `pip install 'headrace[json]'` on the server"
            ) from None
        return Guide(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0))

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        import llguidance

        if not self._end_tokens:
            raise ApiError(400, "the model has no end token, so it cannot follow a schema")
        try:
            return llguidance.LLTokenizer(self._text.tokenizer.as_json(), self._vocab_size, self._end_tokens)
        except ValueError as error:
            raise ApiError(400, f"llguidance cannot use this model's tokenizer: {error}") from None
