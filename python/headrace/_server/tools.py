"""Tool calls in a model's output, in the formats of Qwen and of Llama 3."""

import json
import os
import re
from dataclasses import dataclass

from headrace._server.errors import Json
from headrace._server.fields import parse_json
from headrace._server.stops import partial_match

THINK, _THOUGHT = "<think>", "</think>"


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
    starts_thinking: bool = False  # the prompt ends with THINK


class CallParser:
    """Passes text through, less the calls. A call that is not valid, or is part of a thought, is text."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held = ""
        self._is_thinking = tools.starts_thinking
        self._has_text = False
        self.count = 0

    @property
    def is_done(self) -> bool:
        return self.count > 0 and not self._tools.is_parallel

    def push(self, piece: str, *, is_last: bool) -> tuple[str, list[Json]]:
        self._held += piece
        text, calls = self._tagged(is_last) if self._tools.format.opening else self._bare(is_last)
        if is_last and not self.is_done:
            text += self._held.rstrip() if self.count else self._held
        return text, calls

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _tagged(self, is_last: bool) -> tuple[str, list[Json]]:
        opening = self._tools.format.opening
        text, calls = "", []
        while not self.is_done:
            marks = [_THOUGHT] if self._is_thinking else [opening, THINK]
            found = [(at, mark) for mark in marks if (at := self._held.find(mark)) >= 0]
            start, mark = min(found, default=(partial_match(self._held, marks), ""))
            text += self._take(len(self._held[:start].rstrip()))  # blanks before a call belong to it
            if not mark:
                break
            start = self._held.index(mark) + len(mark)
            if mark != opening:
                self._is_thinking = mark == THINK
            elif call := self._take_call(start):
                calls += call
                continue
            elif not is_last and self._held[start:].lstrip()[:1] in ("", "{"):
                break  # it may yet become a call
            text += self._take(start)
        return text, calls

    def _take_call(self, start: int) -> list[Json]:
        """A closing tag may also stand inside a string."""
        for closing in re.finditer(re.escape(self._tools.format.closing), self._held):
            if call := self._call_in(self._held[start : closing.start()]):
                self._take(closing.end())
                return call
        return []

    def _bare(self, is_last: bool) -> tuple[str, list[Json]]:
        self._has_text = self._has_text or self._held.lstrip()[:1] not in ("", "{")
        calls = self._call_in(self._held) if is_last and not self._has_text else []
        text = self._take(len(self._held)) if calls or self._has_text else ""
        return "" if calls else text, calls

    def _call_in(self, text: str) -> list[Json]:
        """One call, or none."""
        try:
            call = parse_json(text)
            if not isinstance(call, dict) or not call.keys() <= {"name", "arguments", "parameters", "type"}:
                return []
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            if not (isinstance(name, str) and name in self._tools.names and isinstance(arguments, dict)):
                return []
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        except ValueError:
            return []
        self.count += 1
        return [
            {
                "index": self.count - 1,
                "id": f"call_{os.urandom(12).hex()}",
                "type": "function",
                "function": function,
            }
        ]
