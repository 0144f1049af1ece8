"""Tool calls, from models that are scripted to make them."""

import json
import random

import openai
import pytest

from checkpoints import END, byte_level_tokenizer, scripted_tensors, write_model, write_tokenizer
from headrace._server.stops import Stops
from headrace._server.tools import CallParser, Format, Tools
from server import serving

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Köln"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
QWEN, LLAMA = Format("arguments", "<tool_call>", "</tool_call>"), Format("parameters")

# Each has the marks of its family's real template, and refuses a call whose arguments are still a string.
BODY = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if 'tool_calls' in m %}
{{ m.tool_calls[0].function.arguments.items() | list }}{% endif %}{% endfor %}>"""
SCRIPTS = {
    "qwen": (
        '<tool_call>{"arguments": }' + BODY,
        [
            "Let me see.",
            "\n<tool",
            '_call>\n{"name": "weather", ',
            '"arguments": {"city": "Oslo"}}\n</tool_call>',
            '\n<tool_call>{"name": "time", "arguments": {}}</tool_call>',
        ],
    ),
    "llama": ('ipython {"parameters": }' + BODY, ['{"name": "weather", ', '"parameters": {"city": "Oslo"}}']),
}


@pytest.fixture(scope="module", params=SCRIPTS)
def server(request, tmp_path_factory):
    template, pieces = SCRIPTS[request.param]
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(pieces)
    script = [tokenizer.token_to_id(piece) for piece in [">", *pieces]]
    folder = write_model(
        tmp_path_factory.mktemp("caller"), scripted_tensors([*script, END]), max_position_embeddings=2048
    )
    write_tokenizer(folder, tokenizer, template)
    with serving(folder, "--device=cpu", "--threads=1", "--max-batch=1") as server:
        server.is_qwen = request.param == "qwen"
        yield server


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_calls_are_the_same_whole_and_streamed_and_can_be_answered(server):
    expected = [("weather", {"city": "Oslo"})] + [("time", {})] * server.is_qwen
    question = {"role": "user", "content": "Rain?"}
    with server.client.chat.completions.stream(model="m", messages=[question], tools=TOOLS) as stream:
        [streamed] = stream.get_final_completion().choices
    [whole] = server.chat([question], tools=TOOLS).choices
    for choice in (whole, streamed):
        assert (calls_of(choice.message), choice.finish_reason) == (expected, "tool_calls")
        assert (choice.message.content or "") == "Let me see." * server.is_qwen

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Yes"}
    earlier = {"role": "assistant", "content": "Hm", "tool_calls": None}
    assert server.chat([earlier, question, whole.message, result], tools=TOOLS).choices


def test_the_caller_can_limit_the_calls(server):
    assert len(calls_of(server.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message)) == 1
    [choice] = server.chat(tools=TOOLS, tool_choice="none").choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    with pytest.raises(openai.BadRequestError, match="strict"):
        server.chat(tools=[{"type": "function", "function": {"name": "f", "strict": True}}])


def test_a_call_that_is_required_follows_its_schema(server):
    allowed = [("time", {}), *(("weather", {"city": city}) for city in ("Oslo", "Köln"))]
    named = {"type": "function", "function": {"name": "time"}}
    for wanted, calls in (("required", allowed), (named, allowed[:1])):
        for choice in server.chat(tools=TOOLS, tool_choice=wanted, n=4, temperature=2, seed=1).choices:
            [call] = calls_of(choice.message)
            assert call in calls
            assert choice.finish_reason == "tool_calls"


def cut_at_random(text, seed):
    edges = sorted(random.Random(seed).choices(range(len(text) + 1), k=seed % 9))
    return [text[a:b] for a, b in zip([0, *edges], [*edges, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("style", "text", "content", "count"),
    [
        (QWEN, 'a <tool_call>{"name": "f", "arguments": {}}</tool_call>\n', "a", 1),
        (QWEN, 'a <tool_call>{"name": "g"}</tool_call> <tool_call>{</tool_call> <tool_c', None, 0),
        (QWEN, 'a < b \n<tool_call>{"name": "f"', None, 0),
        (QWEN, '<think>Not <tool_call>{"name": "f"}</tool_call></think> Sunny. ', None, 0),
        (
            QWEN,
            '<think>Use <tool_call>.</think>\n<tool_call>{"name": "f"}</tool_call>',
            "<think>Use <tool_call>.</think>",
            1,
        ),
        (
            QWEN,
            'A <tool_call> tag: <tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "A <tool_call> tag:",
            1,
        ),
        (LLAMA, '{"name": "f", "age": 3}', None, 0),
        (LLAMA, '{"name": "f", "parameters": {"a": 1e999}}', None, 0),
        (LLAMA, ' {"name": "f", "parameters": {"a": 1}}', "", 1),
        (LLAMA, '{"name": ["f"]} ', None, 0),
        (LLAMA, ' So: {"name": "f"}', None, 0),
    ],
)
def test_what_is_no_call_stays_text_however_it_is_cut(style, text, content, count):
    for seed in range(50):
        parser = CallParser(Tools(style, frozenset("f"), True))
        pieces = [parser.push(piece, is_last=False) for piece in cut_at_random(text, seed)]
        pieces.append(parser.push("", is_last=True))
        assert "".join(said for said, _ in pieces) == (text if content is None else content)
        assert sum(len(calls) for _, calls in pieces) == count


def test_a_stop_string_cuts_where_a_search_of_the_whole_text_would():
    for seed in range(500):
        draw = random.Random(seed)
        text, stop = ("".join(draw.choices("ab", k=length)) for length in (12, 1 + seed % 5))
        stops, sent = Stops([stop]), ""
        for piece in cut_at_random(text, seed):
            sent += "" if stops.found else stops.push(piece, is_last=False)
        sent += "" if stops.found else stops.push("", is_last=True)
        assert sent == text.partition(stop)[0]
