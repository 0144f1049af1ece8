"""The part of a chat request that goes to the template: its messages and tools."""

from dataclasses import dataclass, replace

from headrace._server.errors import Json
from headrace._server.fields import Fields, parse_json
from headrace._server.guide import call_grammar
from headrace._server.tools import THINK, Tools, format_of
from headrace._text import Text

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass
class Chat:
    prompt: str
    tools: Tools | None = None
    grammar: str | None = None  # if the answer must be a call


def read_chat(body: Fields, text: Text) -> Chat:
    body.need("messages", list)
    messages = [_message(message) for message in body.each("messages")]
    variables = body.inner("chat_template_kwargs")
    think = variables.get("enable_thinking", bool) is not False
    variables.refuse_unread()

    schemas = dict(_function(tool) for tool in body.each("tools"))
    choice = "auto" if body.any("tool_choice") is None else body.any("tool_choice")
    is_parallel = body.get("parallel_tool_calls", bool) is not False
    if isinstance(choice, dict) and choice.get("type") == "function":
        name = body.inner("tool_choice").inner("function").need("name", str)
        schemas, choice = {name: schemas[name]} if name in schemas else {}, "required"
    if choice not in ("auto", "none", "required"):
        body.refuse("tool_choice", 'must be "auto", "none", "required" or a function')
    if choice == "required" and not schemas:
        body.refuse("tool_choice", "asks for a function that is not in tools")

    if any("tool_calls" in message for message in messages) and "tool_calls" not in text.template.source:
        body.refuse("messages", "have tool_calls, for which this model's chat template has no place")

    if choice == "none" or not schemas:
        return Chat(text.template.render(messages, think=think))
    style = format_of(text.template.source)
    if style is None:
        body.refuse(
            "tools", "need a chat template in the format of Qwen or of Llama 3, and this model's is not"
        )
    prompt = text.template.render(messages, think=think, tools=body.any("tools"))
    if choice == "required":
        bare = replace(style, opening="", closing="")
        return Chat(
            prompt, Tools(bare, frozenset(schemas), False), call_grammar(schemas, style.arguments_key)
        )
    if any(tool.inner("function").get("strict", bool) for tool in body.each("tools")):
        body.refuse("tools", 'can be strict only if tool_choice is "required" or a function')
    return Chat(prompt, Tools(style, frozenset(schemas), is_parallel, prompt.rstrip().endswith(THINK)))


def _function(tool: Fields) -> tuple[str, Json]:
    if tool.need("type", str) != "function":
        tool.refuse("type", 'must be "function"')
    function = tool.inner("function")
    parameters = function.get("parameters", dict) or {"additionalProperties": False}
    return function.need("name", str), {"type": "object"} | parameters


def _message(message: Fields) -> Json:
    role = message.need("role", str)
    if role not in _ROLES:
        message.refuse("role", f"must be one of {', '.join(_ROLES)}")
    for key in ("audio", "function_call"):
        if message.any(key) is not None:
            message.refuse(key, "is not supported")
    # Some templates test only whether the key is there, so a message without calls must lack it.
    calls = [_call(call) for call in message.each("tool_calls")]
    return {"role": _ROLES[role], **message.unread(), **({"tool_calls": calls} if calls else {})}


def _call(call: Fields) -> Json:
    """Templates expect the arguments as an object."""
    function = call.inner("function")
    try:
        arguments = parse_json(function.need("arguments", str) or "{}")
    except ValueError as error:
        function.refuse("arguments", f"is not valid JSON: {error}")
    return {**call.unread(), "function": {"name": function.need("name", str), "arguments": arguments}}
