"""The language model, with text in and out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast, overload

from headrace import _core, _job
from headrace._options import Settings, generate_options, llm_options
from headrace._source import Source
from headrace._stream import Generation, Stream, finished
from headrace._text import Prompt, Text, is_several

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from headrace._tokenizer import Detokenizer


class LLM:
    """A model from a folder or the Hugging Face hub, on one device.

    It keeps its KV cache between calls, and computes only the part of a prompt that is new.
    Calls from several threads take turns.
    """

    _traces = False  # whether to fill Stream._trace

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        max_context: int | None = None,
        kv_memory: int | None = None,
        random_weights: bool = False,
        lora: str | os.PathLike[str] | None = None,
    ) -> None:
        options = llm_options(device, threads, max_context, kv_memory, random_weights)
        options.trace = self._traces
        if lora is not None:
            options.lora = Path(os.path.expanduser(lora))
        source = Source(model)
        if not random_weights:
            source.fetch_tokenizer()
            source.fetch_weights()
        self._text = Text(source)
        self._model = _job.finish(_core.load(source.folder, options))
        self._info = self._model.info
        for notice in self._info.notices:
            warnings.warn(notice, stacklevel=2)

    @property
    def device(self) -> str:
        """The device in use: "cpu" or "cuda:N"."""
        return self._info.device

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._info.max_context

    @overload
    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Generation: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **settings: Unpack[Settings]) -> list[Generation]: ...

    def generate(
        self, prompt: Prompt | Sequence[Prompt], **settings: Unpack[Settings]
    ) -> Generation | list[Generation]:
        """Answers a string or a list of messages, or continues a list of token ids.

        Given a list of such prompts, it answers them in one batch and returns a list.

        raw: continue the string as it is, without the chat template.
        think: if false, asks a template that has a thinking mode to turn it off.
        max_tokens: by default, until the context is full.
        temperature, top_k, top_p: by default, as generation_config.json says. 0, 0 and 1 turn them off.
        seed: by default, a new one for each call.
        ignore_eos: go on past end tokens.
        logits: fill Generation.logits, a row for each output token.
        """
        if not is_several(prompt):
            return self.stream(cast(Prompt, prompt), **settings).result()
        options = self._options(settings)
        prompts = [self._encode(each, settings) for each in prompt]
        answers = _job.finish(self._model.generate_all([ids for ids, _ in prompts], options))
        return [
            finished(
                done,
                ids,
                detokenizer.push(done.tokens) + detokenizer.finish() if detokenizer else "",
                options.logits,
            )
            for done, (ids, detokenizer) in zip(answers, prompts, strict=True)
        ]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """Like generate(), for one prompt, but yields the text as it comes."""
        options = self._options(settings)
        ids, detokenizer = self._encode(prompt, settings)
        return Stream(self._model.generate(ids, options), ids, detokenizer, options.logits)

    def _encode(self, prompt: Prompt, settings: Settings) -> tuple[list[int], Detokenizer | None]:
        ids, continues = self._text.encode(
            prompt, raw=settings.get("raw", False), think=settings.get("think", True)
        )
        if not self._text.has_tokenizer:
            return ids, None
        return ids, self._text.tokenizer.detokenizer(ids if continues else [])

    def _options(self, settings: Settings) -> _core.GenerateOptions:
        options = generate_options(settings)
        if self._text.has_tokenizer:
            options.stop_tokens = [
                token for token in self._text.tokenizer.end_ids if token < self._info.vocab_size
            ]
        return options
