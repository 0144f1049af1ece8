"""Anthropic's /v1/messages, and its count_tokens."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace._generation.choice import Block
from headrace._generation.model import Chat, Model
from headrace._generation.settings import Json, Settings
from headrace._output import Delta
from headrace._server.body import Body
from headrace._server.errors import ApiError
from headrace._server.routes.choices import Count
from headrace._server.routes.route import BlockRoute, encode, named_event
from headrace._server.routes.tokens import count_prompt
from headrace._server.routes.turns import Content, Turns
from headrace._server.usage import Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send a thought back only if it has one


class _Text(Struct, tag="text"):
    text: str


class _Thought(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    pass


class _Call(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Result(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thought | _Redacted | _Call | _Result]


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: str | None = None


class _Fields(Struct):
    messages: list[_Message]
    system: Content | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    stream: bool = False
    context_management: Any = None  # it would only shorten a prompt, and one that is too long is refused


def _read(body: Body) -> tuple[Chat, Settings, bool]:
    fields = body.take(_Fields)
    messages = _messages(fields)
    choice, wanted = fields.tool_choice, fields.output_config.format or fields.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    schema = (
        {"type": "json_schema", "json_schema": {"schema": wanted.schema, "strict": True}} if wanted else None
    )
    last = messages[-1] if messages else {}
    settings = body.settings(
        max_tokens=fields.max_tokens,
        stop=fields.stop_sequences,
        tools=list(map(_chat_tool, fields.tools)),
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        think=fields.thinking.type != "disabled" if fields.thinking else None,
        reasoning_effort=fields.output_config.effort,
        response_format=schema,
        continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
    )
    return Chat(messages), settings, fields.stream


def _messages(fields: _Fields) -> list[Json]:
    turns = Turns()
    if fields.system:
        turns.say("system", fields.system)
    for message in fields.messages:
        for block in [_Text(message.content)] if isinstance(message.content, str) else message.content:
            match block:
                case _Text(text):
                    turns.say(message.role, text)
                case _Thought(thought):
                    turns.think(thought)
                case _Call(call_id, name, arguments):
                    turns.call(call_id, name, arguments)
                case _Result(call_id, content):
                    turns.answer(call_id, content or "")
    return turns.messages


def _chat_tool(tool: _Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    function = {key: value for key, value in (fields | {"strict": tool.strict}).items() if value is not None}
    return {"type": "function", "function": function}


def count_tokens(body: Body, model: Model) -> Json:
    chat, settings, _ = _read(body)
    return {"input_tokens": len(count_prompt(model, chat, settings))}


class MessagesRoute(BlockRoute):
    def read(self, body: Body) -> None:
        chat, self.settings, self.streams = _read(body)
        self.prompts = [chat]

    def whole(self) -> bytes:
        content = list(map(_content, self.choices[0].blocks))
        return encode(self._message() | self._ending() | {"content": content})

    def opening(self) -> bytes:
        return named_event("message_start", {"message": self._message()})

    def open_block(self, index: int, block: Block) -> bytes:
        empty = _content(Block(block.kind, block.name, block.call_id))
        return named_event("content_block_start", {"index": index, "content_block": empty})

    def extend_block(self, index: int, block: Block, delta: Delta) -> bytes:
        kind, key = _DELTAS[block.kind]
        return named_event("content_block_delta", {"index": index, "delta": {"type": kind, key: delta.text}})

    def close_block(self, index: int, block: Block, *, is_cut: bool) -> bytes:
        signature = {"index": index, "delta": {"type": "signature_delta", "signature": _SIGNATURE}}
        signing = named_event("content_block_delta", signature) if block.kind == "reasoning" else b""
        return signing + named_event("content_block_stop", {"index": index})

    def closing(self) -> bytes:
        ending = named_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        return ending + named_event("message_stop", {})

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error.for_anthropic())

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        [choice] = self.choices
        stop = choice.stop_string if choice.finish == "stop" else None
        reason = "stop_sequence" if stop else _STOP_REASONS[choice.finish or "stop"]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = Usage.of(self.choices)
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    try:
        arguments = msgspec.json.decode(block.text, type=Json)
    except msgspec.DecodeError:  # it was cut short, as the stop reason says
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
