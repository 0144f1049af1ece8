"""Runs a loop with a tool through each agent framework, with its default settings, against a real server.

    python scripts/try_agent_frameworks.py [FRAMEWORK...]

It needs headrace[frameworks]. The model is the tests' tiny one, which recites such a loop.
Telemetry is off, and nothing but the server on the loopback address is called.
"""

import asyncio
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pydantic

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
os.environ |= {
    "OPENAI_API_KEY": "none",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}

QUESTION = "Rain in Oslo?"
asked: list[str] = []


class Report(pydantic.BaseModel):
    city: str
    sunny: bool


def weather(city: str) -> str:
    """Tells the weather in a city."""
    asked.append(city)
    return "sunny"


def agents_sdk() -> object:
    import agents

    agent = agents.Agent(name="a", model="m", tools=[agents.function_tool(weather)], output_type=Report)
    return agents.Runner.run_sync(agent, QUESTION).final_output


def agents_sdk_streamed() -> object:
    import agents

    async def run() -> object:
        agent = agents.Agent(name="a", model="m", tools=[agents.function_tool(weather)], output_type=Report)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.get_event_loop().run_until_complete(run())


def pydantic_agent(prefix: str) -> object:
    import pydantic_ai

    return pydantic_ai.Agent(f"{prefix}:m", tools=[weather], output_type=Report).run_sync(QUESTION).output


def langchain() -> object:
    from langchain.agents import create_agent

    agent = create_agent("openai:m", tools=[weather], response_format=Report)
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["structured_response"]


def litellm_loop(prefix: str) -> object:
    import litellm

    url = os.environ["OPENAI_BASE_URL"]
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    options = {"model": f"{prefix}/m", "api_base": url, "tools": tools, "response_format": Report}
    messages: list[object] = [{"role": "user", "content": QUESTION}]
    message = litellm.completion(messages=messages, **options).choices[0].message
    [call] = message.tool_calls
    city = pydantic.TypeAdapter(dict[str, str]).validate_json(call.function.arguments)["city"]
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": weather(city)}]
    answer = litellm.completion(messages=messages, **options).choices[0].message.content
    try:
        litellm.completion(messages=[{"role": "user", "content": "long " * 9999}], **options)
    except litellm.ContextWindowExceededError:
        return Report.model_validate_json(answer)
    return "a prompt past the context was not refused"


FRAMEWORKS: dict[str, Callable[[], object]] = {
    "openai-agents": agents_sdk,
    "openai-agents-streamed": agents_sdk_streamed,
    "pydantic-ai": lambda: pydantic_agent("openai"),
    "pydantic-ai-chat": lambda: pydantic_agent("openai-chat"),
    "langchain": langchain,
    "litellm": lambda: litellm_loop("openai"),
    "litellm-vllm": lambda: litellm_loop("hosted_vllm"),
}


def main() -> int:
    from reciter import REPORT, write_reciter
    from server import serving

    asyncio.set_event_loop(asyncio.new_event_loop())  # the Agents SDK keeps one client for all its runs
    failures = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write_reciter(Path(folder)), "--device=cpu") as server,
    ):
        os.environ["OPENAI_BASE_URL"] = f"{server.url}/v1"
        for name in sys.argv[1:] or FRAMEWORKS:
            asked.clear()
            try:
                outcome = FRAMEWORKS[name]()
            except Exception as error:
                outcome = error
            has_passed = (asked, outcome) == (["Oslo"], Report(**REPORT))
            failures += not has_passed
            print(
                f"{name}: {'passed' if has_passed else f'FAILED with {outcome!r}, after calls for {asked}'}"
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
