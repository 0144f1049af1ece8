"""A model's text side: from a prompt of any kind to token ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

from headrace._core import InputError
from headrace._files import present
from headrace._options import integer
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


class Text:
    def __init__(self, source: Source) -> None:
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

        return ChatTemplate(self._source.folder, self.tokenizer.config)

    def encode(self, prompt: Prompt, *, raw: bool, think: bool) -> tuple[list[int], bool]:
        """The prompt's ids, and whether the output continues its text rather than answering it."""
        if isinstance(prompt, str):
            if raw:
                return self.tokenizer.encode(prompt, add_special_tokens=True), True
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise InputError(
                f"a prompt is a string, a list of messages or a list of ids, not {type(prompt).__name__}"
            )
        items: list[object] = list(prompt)
        if not any(isinstance(item, Mapping) for item in items):
            return [integer("a token id", item, 0) for item in items], True
        if raw:
            raise InputError("messages need the chat template, so they cannot be raw")
        # The template writes its own special tokens, the first among them.
        return self.tokenizer.encode(
            self.template.render(items, think=think), add_special_tokens=False
        ), False
