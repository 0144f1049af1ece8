"""The tokens that a request has used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headrace._generation.choice import Choice


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int  # of the prompt
    output: int
    reasoning: int  # of the output

    @staticmethod
    def of(choices: Sequence[Choice]) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = choices[:: choices[0].prompt.settings.n]
        return Usage(
            prompt=sum(len(choice.prompt.ids) for choice in firsts),
            cached=sum(choice.cached_tokens for choice in firsts),
            output=sum(len(choice.tokens) for choice in choices),
            reasoning=sum(choice.reasoning_tokens for choice in choices),
        )
