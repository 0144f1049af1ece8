"""Fits a conversation in OpenAI's shapes to what a chat template can take."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from headrace._output.formats import Format

Json: TypeAlias = dict[str, Any]

_INSTRUCTIONS = """\
You can call functions to help you answer. Their signatures are between <tools> and </tools>:
<tools>
{tools}
</tools>

To call a function, write a JSON object with its name and arguments between <tool_call> and </tool_call>:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""


def adapt_chat(
    format: Format,  # noqa: A002
    messages: list[Json],
    tools: list[Json] | None,
) -> tuple[list[Json], list[Json] | None]:
    """The messages and tools to render. The caller's own are not changed.

    Each message has a string as its content, and no key whose value is None.
    """
    # Most templates show no ids, so only their order ties results to calls.
    messages = [each for message, results in _turns(messages) for each in (message, *results)]
    tools = [_definition(format, tool) for tool in tools] if tools else None
    if not format.takes_tools:
        messages, tools = _with_instructions(list(_as_text(messages)), tools), None
    if not format.takes_system:
        messages = [m | {"role": "user"} if m.get("role") == "system" else m for m in messages]
    if not format.takes_system_before_results:
        messages = _with_system_in_last_question(messages)
    if format.needs_alternating_roles or not format.takes_system:
        messages = list(_alternating(list(_merged(messages))))
    if not format.takes_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if format.call_id_length:
        messages = [_with_short_ids(message, format.call_id_length) for message in messages]
    if format.takes_thought_as_part:
        messages = [_with_thought_part(message) for message in messages]
    return messages, tools


def _definition(format: Format, tool: Json) -> Json:  # noqa: A002
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None}
    if format.needs_descriptions:
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def _turns(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message with the tools' results that follow it, in the order of its calls."""
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message.get("role") == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return [(message, _in_order(message.get("tool_calls", []), results)) for message, results in turns]


def _in_order(calls: list[Json], results: list[Json]) -> list[Json]:
    ranks = {str(call.get("id")): i for i, call in enumerate(calls)}
    return sorted(results, key=lambda result: ranks.get(str(result.get("tool_call_id")), len(calls)))


def _as_text(messages: list[Json]) -> Iterator[Json]:
    """Writes calls into the assistant's turn, and their results into one turn of the user."""
    for message, results in _turns(messages):
        yield _with_calls_as_text(message)
        if results:
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
            yield {"role": "user", "content": "\n".join(texts)}


def _with_calls_as_text(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    lines = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls"):
        body = {key: call["function"][key] for key in ("name", "arguments")}
        lines += ["<tool_call>", json.dumps(body, ensure_ascii=False), "</tool_call>"]
    return message | {"content": "\n".join(lines)}


def _with_instructions(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    if not tools:
        return messages
    definitions = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    # One system message, because some templates keep only the first, and others only the last.
    leading = list(itertools.takewhile(lambda message: message.get("role") == "system", messages))
    parts = [*(message["content"] for message in leading), _INSTRUCTIONS.format(tools=definitions)]
    return [{"role": "system", "content": "\n\n".join(filter(None, parts))}, *messages[len(leading) :]]


def _with_system_in_last_question(messages: list[Json]) -> list[Json]:
    """Mistral Nemo's template puts it there itself, but drops it once calls follow the question."""
    roles = [message.get("role") for message in messages]
    if roles[:1] != ["system"] or "user" not in roles or roles[-1] == "user":
        return messages
    last = len(roles) - 1 - roles[::-1].index("user")
    question = messages[last] | {"content": f"{messages[0]['content']}\n\n{messages[last]['content']}"}
    return [*messages[1:last], question, *messages[last + 1 :]]


def _alternating(messages: list[Json]) -> Iterator[Json]:
    """Templates that count turns count neither calls nor results, so the assistant must answer between
    a result and the user's next turn."""
    for before, message in itertools.pairwise([{}, *messages]):
        if (before.get("role"), message.get("role")) == ("tool", "user"):
            yield {"role": "assistant", "content": "OK."}
        yield message


def _merged(messages: list[Json]) -> Iterator[Json]:
    """Joins consecutive messages of the user, and those of the system."""
    for role, group in itertools.groupby(messages, lambda message: message.get("role")):
        if role in ("user", "system"):
            yield {"role": role, "content": "\n\n".join(message["content"] for message in group)}
        else:
            yield from group


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Turns a message with several calls into a message for each, which its own result follows."""
    for message, results in _turns(messages):
        if "tool_calls" not in message:
            yield message
        for i, call in enumerate(message.get("tool_calls", ())):
            yield ({"role": "assistant", "content": ""} if i else message) | {"tool_calls": [call]}
            yield from results[i : i + 1]
        yield from results[len(message.get("tool_calls", ())) :]


def _with_short_ids(message: Json, length: int) -> Json:
    def short(call_id: object) -> str:
        """Depends on the id alone, so that a conversation's prefix stays the same from turn to turn."""
        text = str(call_id)
        is_acceptable = len(text) == length and text.isascii() and text.isalnum()
        return text if is_acceptable else hashlib.sha256(ascii(text).encode()).hexdigest()[:length]

    if message.get("role") == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [c | {"id": short(c.get("id"))} for c in message["tool_calls"]]}
    return message


def _with_thought_part(message: Json) -> Json:
    if not message.get("reasoning_content"):
        return message
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thought, {"type": "text", "text": message["content"]}]}
