"""A model's text side: from a prompt of any kind to token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace._core import InputError
from headrace._source import Source
from headrace._token_bounds import ContextError as ContextError
from headrace._tokenizer_config import has_vocabulary

# The libraries behind these are slow to import, and token ids need neither.
if TYPE_CHECKING:
    from headrace._chat_template import ChatTemplate
    from headrace._tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    text: str  # as the template rendered it


class Text:
    """Any thread may encode. A prompt with more than `limit` tokens raises ContextError, and costs little."""

    def __init__(self, source: Source, chat_template: Path | None = None) -> None:
        self._source = source
        self._chat_template = chat_template

    @property
    def has_tokenizer(self) -> bool:
        """Among the files that have been fetched."""
        return "tokenizer" in vars(self) or has_vocabulary(self._source.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from headrace._tokenizer import Tokenizer

        self._source.fetch_tokenizer()
        if not self.has_tokenizer:
            raise InputError(
                f"{self._source.name}: has no tokenizer.json, so a prompt must be token ids (--ids)"
            )
        return Tokenizer(self._source.folder)

    @cached_property
    def template(self) -> ChatTemplate:
        from headrace._chat_template import ChatTemplate

        return ChatTemplate(self._source, self.tokenizer, self._chat_template)

    def encode_text(self, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, which may spell special tokens."""
        return self.tokenizer.encode(text, limit, add_special_tokens=add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        limit: int,
        *,
        tools: Sequence[object] | None = None,
        variables: Mapping[str, Any] = {},
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        """Only the template writes special tokens. Whatever the arguments spell stays plain text."""
        text, mask = self.template.render(
            messages,
            limit,
            tools=tools,
            variables=variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return ChatPrompt(self.tokenizer.encode_masked(text, mask, limit), text)
