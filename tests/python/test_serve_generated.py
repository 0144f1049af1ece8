"""Generated schemas, tools and bodies. A real server answers each, never with a 500, and lives."""

import copy
import json
import random

import jsonschema
import pytest

from reciter import write_reciter
from server import serving

ODDITIES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**31,
    2**64,
    10**400,
    1e308,
    "",
    "auto",
    "<|end|>",
    "\x00\x1b",
    "é" * 300,
]
ODDITIES += [[], [[]], [None], ["a", 1], {}, {"type": None}, {"type": []}, {"$ref": "#"}, {"a": {"b": []}}]


def schema_of(draw, depth=0):
    """A valid one."""
    leaves = [
        {"type": "boolean"},
        {"type": "integer", "minimum": draw.randint(-9, 0), "maximum": draw.randint(1, 999)},
        {"type": "string", "maxLength": draw.randint(0, 4)},
        {"type": "string", "pattern": "^[a-c]{2}$"},
        {"enum": draw.sample(["a", "é", "<|end|>", "</tool_call>", 1, None], 3)},
        {"$ref": "#/$defs/flag"},
    ]
    if depth >= 3 or (depth and draw.random() < 0.5):
        return draw.choice(leaves)
    inner = [schema_of(draw, depth + 1) for _ in range(draw.randint(1, 3))]
    properties = {f"p{i}": each for i, each in enumerate(inner)}
    record = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    if not depth:
        return record | {"$defs": {"flag": {"type": ["boolean", "null"]}}}
    return draw.choice([record, {"anyOf": inner}, {"type": "array", "items": inner[0], "maxItems": 2}])


def bodies_of(draw):
    """A valid one for each route."""
    schema, user = schema_of(draw), {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    function = {"name": "f", "description": "d", "parameters": schema_of(draw), "strict": draw.random() < 0.5}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    choice, streams = draw.choice(["auto", "required", "none"]), draw.random() < 0.5
    shared = {"temperature": 2, "top_k": 5, "min_p": 0.1, "seed": 1, "stop": ["zz"], "logit_bias": {"5": 1}}
    chat = {
        "messages": [
            user,
            {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "x"},
        ],
        "tools": [{"type": "function", "function": function}],
        "chat_template_kwargs": {"recital": "?"},
    }
    blocks = [
        {"type": "thinking", "thinking": "r"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {}},
    ]
    constraints = [{"regex": "a+b"}, {"choice": ["a", "b"]}, {"grammar": 'start: "a"'}]
    anthropic = {
        "system": "s",
        "messages": [
            user,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "x"}]},
        ],
        "tools": [{"name": "f", "input_schema": function["parameters"]}],
        "tool_choice": {"type": "any"},
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    }
    return {
        "/v1/chat/completions": chat | shared | {
            "tool_choice": choice,
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
            "n": 2,
            "logprobs": True,
            "top_logprobs": 2,
            "stream": streams,
            "stream_options": {"include_usage": True},
            "max_tokens": 8,
        },
        "/v1/completions": shared | {
            "prompt": draw.choice(["a", [5, 6], [[5], "b"]]),
            "structured_outputs": draw.choice(constraints),
            "suppress_tokens": [7],
            "logprobs": 1,
            "stream": streams,
            "max_tokens": 8,
        },
        "/v1/responses": {
            "instructions": "s",
            "input": [
                user,
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "x"},
            ],
            "tools": [{"type": "function", **function}],
            "tool_choice": choice,
            "text": {"format": {"type": "json_schema", "name": "s", "schema": schema}},
            "reasoning": {"effort": "low"},
            "stream": streams,
            "max_output_tokens": 8,
        },
        "/v1/messages": anthropic | {"stream": streams, "stop_sequences": ["zz"], "max_tokens": 8},
        "/v1/messages/count_tokens": anthropic,
        "/tokenize": chat | {"return_token_strs": True},
        "/detokenize": {"tokens": [5, 6]},
    }  # fmt: skip


def spoil(draw, body):
    """Replaces or removes one value, at any depth."""
    places, stack = [], [body]
    while stack:
        node = stack.pop()
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            places.append((node, key))
            stack += [value] if isinstance(value, dict | list) else []
    node, key = draw.choice(places)
    node[key] = copy.deepcopy(draw.choice(ODDITIES))
    if draw.random() < 0.2:
        del node[key]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp("reciter"))
    with serving(folder, "--device=cpu", "--threads=1", "--max-batch=2", "--max-context=2048") as server:
        yield server
        assert server.ask("/health")[0] == 200
        server.wait_until_idle()


@pytest.mark.parametrize("seed", range(60))
def test_a_valid_body_is_answered_and_a_spoilt_one_answered_or_refused(server, seed):
    draw = random.Random(seed)
    for path, valid in bodies_of(draw).items():
        assert server.ask(path, valid)[0] == 200, (path, valid)
        for _ in range(3):
            spoil(draw, body := copy.deepcopy(valid))
            status, answer = server.ask(path, body)
            assert status in (200, 400), (path, body, answer)
            assert "an internal error" not in str(answer)


@pytest.mark.parametrize("seed", range(30))
def test_answers_and_calls_follow_their_schemas(server, seed):
    schema = schema_of(random.Random(seed))
    options = {"temperature": 1000, "seed": seed, "reasoning_effort": "none"}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
    jsonschema.validate(
        json.loads(server.chat(response_format=wanted, **options).choices[0].message.content), schema
    )
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    [choice] = server.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, **options).choices
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), schema)


@pytest.mark.parametrize("length", [10, 100, 1200, 20_000])
@pytest.mark.parametrize(
    "link", [lambda ref: {"type": "array", "items": ref}, lambda ref: {"allOf": [ref, ref]}]
)
def test_a_long_chain_of_references_is_answered_or_refused(server, length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    schema = {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}
    status, answer = server.ask("/v1/completions", {"prompt": "a", "guided_json": schema, "max_tokens": 3})
    assert status == 200 or (status, length > 10) == (400, True), answer


@pytest.mark.parametrize("depth", [100, 900, 5000, 100_000])
@pytest.mark.parametrize(
    "shape",
    [
        '{"messages": [{"role": "user", "content": "a", "extra": %s}]',
        '{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"recital": %s}',
        '{"messages": [{"role": "user", "content": "a"}], "temperature": %s',
        '{"messages": [{"role": "user", "content": "a"}], "guided_json": {"const": %s}',
    ],
)
def test_deep_nesting_is_answered_or_refused(server, depth, shape):
    body = shape % ("[" * depth + "]" * depth) + ', "max_tokens": 1}'
    assert server.ask("/v1/chat/completions", body.encode())[0] in (200, 400)
