"""The clients of OpenAI and Anthropic, and LLM, in loops with tools, against a model that recites one."""

import json

import anthropic
import openai
import pydantic
import pytest

from checkpoints import ids_of
from command import headrace, run_json
from headrace import LLM
from reciter import ANSWER, ARGUMENTS, REPORT, THOUGHT, write_reciter
from server import serving

QUESTION = {"role": "user", "content": "Rain in Oslo?"}
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "time"}}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": PARAMETERS}]
TWO_CALLS = {"chat_template_kwargs": {"recital": "="}}


class Place(pydantic.BaseModel):
    city: str


class Report(pydantic.BaseModel):
    city: str
    sunny: bool


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="module")
def server(reciter):
    with serving(reciter, "--device=cpu", "--threads=1", "--max-batch=4", key="k") as server:
        yield server


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0) as client:
        yield client.messages


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_parse_runs_a_loop_with_a_strict_tool_and_a_schema(server):
    options = {
        "model": "m",
        "tools": [openai.pydantic_function_tool(Place, name="weather")],
        "response_format": Report,
    }
    [first] = server.client.chat.completions.parse(messages=[QUESTION], **options).choices
    [call] = first.message.tool_calls
    assert (call.function.parsed_arguments, first.finish_reason) == (Place(**ARGUMENTS), "tool_calls")
    assert (first.message.content, first.message.reasoning_content) == (None, THOUGHT)
    result = {"role": "tool", "tool_call_id": call.id, "content": "No"}
    [second] = server.client.chat.completions.parse(
        messages=[QUESTION, first.message, result], **options
    ).choices
    assert (second.message.parsed, second.message.reasoning_content) == (Report(**REPORT), THOUGHT)


def test_a_stream_has_the_thought_and_then_the_arguments_as_they_come(server):
    deltas = [chunk.choices[0].delta for chunk in server.chat([QUESTION], tools=TOOLS, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == THOUGHT
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in calls] == [(0, "weather"), (0, None)]
    assert json.loads("".join(call.function.arguments for call in calls)) == ARGUMENTS
    assert not any(delta.content for delta in deltas)


def test_several_calls_are_the_same_whole_and_streamed(server):
    options = {"model": "m", "messages": [QUESTION], "tools": TOOLS, "extra_body": TWO_CALLS}
    with server.client.chat.completions.stream(**options) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (*server.client.chat.completions.create(**options).choices, streamed):
        assert calls_of(choice.message) == [("weather", ARGUMENTS), ("time", {})]
        assert (choice.message.content, choice.finish_reason) == ("Both.", "tool_calls")
    [single] = server.client.chat.completions.create(**options, parallel_tool_calls=False).choices
    assert calls_of(single.message) == [("weather", ARGUMENTS)]


def test_tool_choice_none_keeps_the_tools_in_the_prompt_and_parses_no_call(server):
    free, barred = (server.chat(tools=TOOLS, tool_choice=wanted) for wanted in ("auto", "none"))
    assert barred.usage.prompt_tokens == free.usage.prompt_tokens
    assert (barred.choices[0].message.tool_calls, barred.choices[0].finish_reason) == (None, "stop")


def test_a_call_that_is_required_follows_its_schema(server):
    allowed = [("time", {}), *(("weather", {"city": city}) for city in ("Oslo", "Köln"))]
    named = {"type": "function", "function": {"name": "time"}}
    for wanted, calls in (("required", allowed), (named, allowed[:1])):
        options = {
            "n": 4,
            "temperature": 1000,
            "seed": 1,
            "reasoning_effort": "none",
            "parallel_tool_calls": False,
        }
        for choice in server.chat(tools=TOOLS, tool_choice=wanted, **options).choices:
            [call] = calls_of(choice.message)
            assert call in calls
            assert choice.finish_reason == "tool_calls"


def test_a_required_call_that_is_cut_off_before_its_name_is_no_content(server):
    options = {"reasoning_effort": "none", "max_tokens": 1, "logit_bias": {ids_of("<")[0]: 100}}
    [choice] = server.chat(tools=TOOLS, tool_choice="required", **options).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("", None, "length")


def test_a_tool_and_its_choice_may_leave_out_their_type_as_in_vllm(server):
    time = {"function": {"name": "time"}}
    [choice] = server.chat(tools=[time], tool_choice=time, reasoning_effort="none").choices
    assert calls_of(choice.message) == [("time", {})]


def spelt(server, **body):
    return server.ask("/detokenize", server.ask("/tokenize", body)[1])[1]["prompt"]


def test_the_template_gets_the_thought_its_variables_and_a_message_to_continue(server):
    earlier = {"role": "assistant", "content": "It", "reasoning": "Hm"}
    assert spelt(server, messages=[earlier], continue_final_message=True) == "[assistant]<think>Hm</think>It"
    assert spelt(server, messages=[QUESTION], chat_template_kwargs={"recital": "X"}).endswith("<|end|>X")
    assert spelt(server, messages=[QUESTION], reasoning_effort="none").endswith("</think>!")


@pytest.mark.parametrize("streams", [False, True])
def test_responses_runs_a_loop(server, streams):
    def respond(items):
        options = {"model": "m", "input": items, "instructions": "Be brief.", "text_format": Report}
        options["tools"] = [{"type": "function", "strict": True, **WEATHER}]
        if not streams:
            return server.client.responses.parse(**options)
        with server.client.responses.stream(**options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        for i, item in enumerate(response.output):
            text = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == i)
            assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
        return response

    first = respond([QUESTION])
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "No"}
    second = respond([QUESTION, *first.output, result])
    assert (second.output_parsed, second.status) == (Report(**REPORT), "completed")
    assert second.usage.output_tokens_details.reasoning_tokens == 2


def test_responses_have_the_shapes_that_the_client_declares(server):
    options = {"input": "Hi", "top_logprobs": 1, "max_output_tokens": 3}
    openai.types.responses.Response.model_validate(whole := server.ask("/v1/responses", options)[1])
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [entry["token"] for entry in whole["output"][1]["content"][0]["logprobs"]] == ["It is"]
    events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for more in ({}, {"tools": [{"type": "function", "strict": False, **WEATHER}], "max_output_tokens": 99}):
        lines = server.ask("/v1/responses", options | more | {"stream": True})[1].splitlines()
        assert [events.validate_json(line[6:]).type for line in lines[1::3]] == [
            line[7:] for line in lines[::3]
        ]
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        server.client.responses.create(model="m", input="Hi", previous_response_id="resp_1")


@pytest.mark.parametrize("streams", [False, True])
def test_messages_runs_a_loop(claude, streams):
    options = {"model": "m", "system": "Be brief.", "tools": ANTHROPIC_TOOLS}

    def respond(messages):
        if not streams:
            return claude.create(messages=messages, max_tokens=99, **options)
        with claude.stream(messages=messages, max_tokens=99, **options) as stream:
            return stream.get_final_message()

    first = respond([QUESTION])
    thought, call = first.content
    assert (thought.thinking, call.name, call.input, first.stop_reason) == (
        THOUGHT,
        "weather",
        ARGUMENTS,
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "No"}]}
    messages = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = respond(messages)
    assert (second.content[1].text, second.stop_reason) == (ANSWER, "end_turn")
    counted = claude.count_tokens(messages=messages, **options).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_messages_stops_continues_and_refuses_in_its_own_terms(server, claude):
    options = {"model": "m", "max_tokens": 99, "messages": [QUESTION]}
    stopped = claude.create(**options, thinking={"type": "disabled"}, stop_sequences=["sun"])
    assert ([block.text for block in stopped.content], stopped.stop_sequence) == (["It is "], "sun")
    continued = claude.create(**options | {"messages": [QUESTION, {"role": "assistant", "content": "So!"}]})
    assert continued.content[0].text == ANSWER
    assert claude.parse(**options, output_format=Report).parsed_output == Report(**REPORT)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude.create(**options, system="long " * 2000)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(**options)


def test_llm_runs_a_loop(reciter):
    llm = LLM(reciter, device="cpu")
    first = llm.generate([QUESTION], tools=TOOLS)
    [call] = first.tool_calls
    assert (first.reasoning, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", ARGUMENTS)
    assert (first.text, first.finish_reason) == ("", "tool_calls")
    messages = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "No"}]
    in_words, in_json = llm.generate(
        [messages] * 2, [{}, {"structured_outputs": {"json": Report.model_json_schema()}}], tools=TOOLS
    )
    assert (in_words.text, json.loads(in_json.text)) == (ANSWER, REPORT)


def test_the_command_prints_calls_and_takes_another_template(reciter, tmp_path):
    result = headrace("run", reciter, "-p", "x", "--tools", json.dumps(TOOLS))
    assert json.loads(json.loads(result.stdout)["arguments"]) == ARGUMENTS
    assert THOUGHT in result.stderr
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    answer = run_json(reciter, "-p", "x", "--chat-template", tmp_path / "own.jinja")
    assert (len(answer["prompt_ids"]), answer["text"]) == (2, ANSWER)
