"""Tool calls in a model's output, in the formats of Qwen and of Llama 3."""

import json
import os
from dataclasses import dataclass

from headrace._server.errors import Json
from headrace._server.fields import parse_json
from headrace._server.stops import partial_match


@dataclass(frozen=True)
class Format:
    """A call is a JSON object between two tags, or with none, all that is left of an answer."""

    arguments_key: str
    opening: str = ""
    closing: str = ""


def format_of(template: str) -> Format | None:
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return Format("arguments", "<tool_call>", "</tool_call>")
    if "ipython" in template and '"parameters"' in template:
        return Format("parameters")
    return None


@dataclass(frozen=True)
class Tools:
    format: Format
    names: frozenset[str]
    is_parallel: bool


class CallParser:
    """Passes text through, less the calls. What looks like a call and turns out not to be one is text."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held = ""
        self._has_text = False
        self.count = 0

    @property
    def is_done(self) -> bool:
        return self.count > 0 and not self._tools.is_parallel

    def push(self, piece: str, *, is_last: bool) -> tuple[str, list[Json]]:
        self._held += piece
        text, calls = self._tagged() if self._tools.format.opening else self._bare(is_last)
        if is_last and not self.is_done:
            text += self._held.rstrip() if self.count else self._held
        return text, calls

    def _tagged(self) -> tuple[str, list[Json]]:
        opening, closing = self._tools.format.opening, self._tools.format.closing
        text, calls = "", []
        while not self.is_done:
            start = self._held.find(opening)
            end = self._held.find(closing, start) if start >= 0 else -1
            if end < 0:
                # Blanks before a call belong to it.
                safe = self._held[: start if start >= 0 else partial_match(self._held, [opening])].rstrip()
                text, self._held = text + safe, self._held[len(safe) :]
                break
            whole, self._held = self._held[: end + len(closing)], self._held[end + len(closing) :]
            found = self._calls_in(whole[start + len(opening) : end])
            text += whole[:start].rstrip() if found else whole
            calls += found
        return text, calls

    def _bare(self, is_last: bool) -> tuple[str, list[Json]]:
        self._has_text = self._has_text or self._held.lstrip()[:1] not in ("", "{")
        calls = self._calls_in(self._held) if is_last and not self._has_text else []
        text = self._held if self._has_text else ""
        if calls or self._has_text:
            self._held = ""
        return text, calls

    def _calls_in(self, text: str) -> list[Json]:
        """One call, or none."""
        try:
            call = parse_json(text)
        except ValueError:
            return []
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        arguments = call.get("arguments", call.get("parameters", {}))
        if call["name"] not in self._tools.names or not isinstance(arguments, dict):
            return []
        self.count += 1
        function = {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        return [
            {
                "index": self.count - 1,
                "id": f"call_{os.urandom(12).hex()}",
                "type": "function",
                "function": function,
            }
        ]
