"""OpenAI's /v1/responses. Nothing is stored, so a client sends the whole conversation each time."""

import os
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace._generation.choice import Block, Piece
from headrace._generation.model import Chat
from headrace._generation.settings import Json, convert, refuse
from headrace._output import Delta
from headrace._server.body import Body
from headrace._server.errors import ApiError
from headrace._server.routes.chat import logprob_entry
from headrace._server.routes.choices import Count, shown_logprob
from headrace._server.routes.route import BlockRoute, encode, named_event
from headrace._server.routes.turns import Turns
from headrace._server.usage import Usage

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Json]


class _Text(Struct):
    text: str


class _Thought(Struct, tag="reasoning"):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Tool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedTool(Struct):
    type: Literal["function"]
    name: str


class _Reasoning(Struct):
    effort: str | None = None


class _TextOptions(Struct):
    format: Json | None = None


class _Fields(Struct):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    include: list[str] = []
    top_logprobs: int = 0
    metadata: Json = {}
    stream: bool = False
    stream_options: Json = {}
    max_tool_calls: int = 0  # of built-in tools, of which there are none
    truncation: Literal["auto", "disabled"] = (
        "disabled"  # a prompt that is too long is refused in either case
    )
    previous_response_id: Any = None
    conversation: Any = None


class ResponsesRoute(BlockRoute):
    def read(self, body: Body) -> None:
        self._fields = fields = body.take(_Fields)
        for name in ("previous_response_id", "conversation"):
            if getattr(fields, name):
                refuse(name, "is not supported, since nothing is stored; send the earlier items in input")
        self.prompts, self.streams = [Chat(_messages(fields))], fields.stream
        choice = fields.tool_choice
        wants_logprobs = fields.top_logprobs or "message.output_text.logprobs" in fields.include
        self.settings = body.settings(
            max_tokens=fields.max_output_tokens,
            tools=[_chat_shape(tool) for tool in fields.tools],
            tool_choice=_chat_shape(choice) if isinstance(choice, _NamedTool) else choice,
            reasoning_effort=fields.reasoning.effort,
            response_format=_response_format(fields.text.format),
            logprobs=fields.top_logprobs if wants_logprobs else None,
        )
        self._salt = os.urandom(12).hex()
        self._numbers = count()
        self._logprobs: dict[int, list[msgspec.Raw]] = {}  # by block
        self._unsent: list[msgspec.Raw] = []  # of tokens whose text is still held back

    def collect(self, piece: Piece) -> None:
        if self.settings.engine.logprobs is not None:
            self.events(piece)  # which sorts them into blocks

    def events(self, piece: Piece) -> bytes:
        if logprob := shown_logprob(piece):
            self._unsent.append(msgspec.Raw(encode(logprob_entry(logprob))))
        return super().events(piece)

    def whole(self) -> bytes:
        return encode(self._finished())

    def _finished(self) -> Json:
        [choice] = self.choices
        is_cut, usage = choice.finish == "length", Usage.of(self.choices)
        last = len(choice.blocks) - 1
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(i, block, is_cut and i == last) for i, block in enumerate(choice.blocks)],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def open_block(self, index: int, block: Block) -> bytes:
        empty = Block(block.kind, block.name, block.call_id)
        item = self._item(index, empty, is_cut=False) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=index, item=item)
        added = self._event("output_item.added", output_index=index, item=item | {"content": []})
        return added + self._event("content_part.added", **self._place(index, block), part=item["content"][0])

    def extend_block(self, index: int, block: Block, delta: Delta) -> bytes:
        place, logprobs, self._unsent = self._place(index, block), self._unsent, []
        if block.kind == "call":
            return self._event("function_call_arguments.delta", **place, delta=delta.text)
        if block.kind == "reasoning":
            return self._event("reasoning_text.delta", **place, delta=delta.text)
        self._logprobs.setdefault(index, []).extend(logprobs)
        return self._event("output_text.delta", **place, delta=delta.text, logprobs=logprobs)

    def close_block(self, index: int, block: Block, *, is_cut: bool) -> bytes:
        place, item = self._place(index, block), self._item(index, block, is_cut)
        if block.kind == "call":
            events = self._event(
                "function_call_arguments.done", **place, name=block.name, arguments=block.text
            )
        else:
            [part] = item["content"]
            texts = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = self._event(f"{part['type']}.done", **place, **texts)
            events += self._event("content_part.done", **place, part=part)
        return events + self._event("output_item.done", output_index=index, item=item)

    def closing(self) -> bytes:
        response = self._finished()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message,
        }
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", fields | {"sequence_number": next(self._numbers)})

    def _item_id(self, index: int, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._salt}{index}"

    def _place(self, index: int, block: Block) -> Json:
        place = {"item_id": self._item_id(index, block), "output_index": index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, index: int, block: Block, is_cut: bool) -> Json:
        item = {"id": self._item_id(index, block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [thought]}
        logprobs = self._logprobs.get(index, [])
        text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
        return {"type": "message", **item, "role": "assistant", "content": [text]}

    def _response(self, status: str) -> Json:
        fields = self._fields
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "instructions": fields.instructions,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata,
            "parallel_tool_calls": self.settings.text.parallel_tool_calls,
            "temperature": self.settings.engine.temperature,
            "top_p": self.settings.engine.top_p,
            "text": {"format": fields.text.format or {"type": "text"}},
            "tool_choice": fields.tool_choice,
            "tools": fields.tools,
        }


def _messages(fields: _Fields) -> list[Json]:
    turns = Turns()
    if fields.instructions:
        turns.say("system", fields.instructions)
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    for i, given in enumerate(items):
        shapes: Any = _Message | _Call | _CallOutput | _Thought
        match convert(given | {"type": given.get("type") or "message"}, shapes, f"input[{i}]"):
            case _Message(role, content):
                turns.say(role, content)
            case _Call(call_id, name, arguments):
                turns.call(call_id, name, arguments)
            case _CallOutput(call_id, output):
                turns.answer(call_id, output)
            case _Thought(content, summary):
                turns.think("\n".join(part.text for part in content or summary or []))
    return turns.messages


def _chat_shape(tool: _Tool | _NamedTool) -> Json:
    fields = msgspec.structs.asdict(tool)
    function = {key: value for key, value in fields.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _response_format(wanted: Json | None) -> Json | None:
    if wanted and wanted.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": wanted}
    return wanted
