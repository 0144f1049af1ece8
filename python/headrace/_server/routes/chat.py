"""OpenAI's /v1/chat/completions."""

from collections import Counter, defaultdict
from typing import Literal

import msgspec

from headrace._generation.choice import Choice, Logprob, Piece
from headrace._generation.model import Chat
from headrace._generation.settings import Json, convert, refuse
from headrace._server.body import Body
from headrace._server.routes.choices import ChoicesRoute, shown_logprob
from headrace._server.routes.route import encode


class _Message(msgspec.Struct):
    """What this API asks of a message, beyond what a template does."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: None = None
    function_call: None = None


class _Fields(msgspec.Struct):
    messages: list[Json]
    logprobs: bool = False
    top_logprobs: int = 0
    verbosity: str = ""  # a hint that no open model's template takes


class ChatRoute(ChoicesRoute):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self, body: Body) -> None:
        fields = body.take(_Fields)
        convert(fields.messages, list[_Message], "messages")
        if fields.top_logprobs and not fields.logprobs:
            refuse("top_logprobs", "needs logprobs to be true")
        self.prompts = [Chat(fields.messages)]
        self.read_shared(body, logprobs=fields.top_logprobs if fields.logprobs else None)
        self._logprobs: defaultdict[int, list[bytes]] = defaultdict(list)
        self._calls: Counter[int] = Counter()  # that each choice has streamed

    def collect(self, piece: Piece) -> None:
        if logprob := shown_logprob(piece):
            self._logprobs[piece.choice.index].append(encode(logprob_entry(logprob)))

    def whole_choice(self, choice: Choice) -> Json:
        content, reasoning = choice.blocks.text_of("content"), choice.blocks.text_of("reasoning")
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls := [_call(call.call_id, call.name, call.text) for call in choice.blocks.calls()]:
            message |= {"content": content or None, "tool_calls": calls}
        entries = msgspec.Raw(b"[%b]" % b",".join(self._logprobs.pop(choice.index, [])))
        return {"message": message, "logprobs": {"content": entries} if self.wants_logprobs else None}

    def whole_fields(self) -> Json:
        return super().whole_fields() | self.prompt_logprobs(self.choices[0])

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self.chunk({"index": choice.index, **start}) for choice in self.choices)

    def chunk_choice(self, piece: Piece) -> Json:
        delta: Json = {}
        index = piece.choice.index
        for part in piece.deltas:
            if part.kind == "content":
                delta["content"] = delta.get("content", "") + part.text
            elif part.kind == "reasoning":
                delta["reasoning_content"] = delta["reasoning"] = delta.get("reasoning", "") + part.text
            elif part.kind == "call":
                call = {"index": self._calls[index], **_call(part.call_id, part.text, "")}
                delta.setdefault("tool_calls", []).append(call)
                self._calls[index] += 1
            else:
                calls = [{"index": self._calls[index] - 1, "function": {"arguments": ""}}]
                delta.setdefault("tool_calls", calls)[-1]["function"]["arguments"] += part.text
        if not self.wants_logprobs:
            return {"delta": delta, "logprobs": None}
        logprob = shown_logprob(piece)
        return {"delta": delta, "logprobs": {"content": [logprob_entry(logprob)] if logprob else []}}


def logprob_entry(own: Logprob) -> Json:
    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.spelling)}

    return entry(own) | {"top_logprobs": list(map(entry, own.top))}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
