"""A model's text side: from a prompt of any kind to token ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from headrace._core import InputError
from headrace._files import present
from headrace._source import Source

# The libraries behind these are slow to import, and token ids need neither.
if TYPE_CHECKING:
    from headrace._chat_template import ChatTemplate
    from headrace._tokenizer import Tokenizer

Prompt = str | Iterable[Mapping[str, Any]] | Iterable[int]


def is_several(prompt: object) -> TypeGuard[Sequence[Prompt]]:
    """The items of one prompt are messages or ids."""
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return all(isinstance(item, str | list | tuple) or getattr(item, "ndim", 0) == 1 for item in prompt)


class ContextError(InputError):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"the prompt has at least {tokens} tokens, and the context has room for {limit}")
        self.tokens, self.limit = tokens, limit


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    text: str


class Text:
    def __init__(self, source: Source, chat_template: Path | None = None) -> None:
        self._chat_template = chat_template
        self._source = source

    @property
    def has_tokenizer(self) -> bool:
        return present(self._source.folder / "tokenizer.json")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from headrace._tokenizer import Tokenizer

        self._source.fetch_tokenizer()
        if not self.has_tokenizer:
            raise InputError(
                f"{self._source.folder}: has no tokenizer.json, so a prompt must be token ids (--ids)"
            )
        return Tokenizer(self._source.folder)

    @cached_property
    def template(self) -> ChatTemplate:
        from headrace._chat_template import ChatTemplate

        return ChatTemplate(self._source.folder, self.tokenizer.config, self._chat_template)

    def encode_text(self, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(ids) > limit:
            raise ContextError(len(ids), limit)
        return ids

    def encode_chat(
        self,
        messages: Sequence[object],
        limit: int,
        *,
        tools: Sequence[object] | None = None,
        variables: Mapping[str, Any] = {},
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        text = self.template.render(
            messages, **variables, tools=tools, add_generation_prompt=add_generation_prompt
        )
        return ChatPrompt(self.encode_text(text, limit, add_special_tokens=False), text)
