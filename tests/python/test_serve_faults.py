"""Bad requests, clients that leave, and the ways in which a server ends."""

import asyncio
import json
import signal
import socket
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from checkpoints import VOCAB, edit_json, ids_of, random_tensors, scripted_tensors, write_model
from command import PATIENCE, headrace, refusal
from headrace import DeviceError
from headrace._generation.model import Request
from headrace._generation.settings import read_settings
from headrace._options import Loading
from headrace._server import engine, http
from headrace._server.api import Api
from headrace._server.config import Config
from server import Server, serving, until

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
CPU = ("--device=cpu", "--threads=1", "--kv-memory=1G")


def write_endless(folder):
    return write_model(folder, scripted_tensors(ids_of(">aba")), max_position_embeddings=2**19)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        write_endless(tmp_path_factory.mktemp("endless")), *CPU, "--max-batch=2", "--max-queue=1"
    ) as server:
        yield server


@pytest.fixture
def bystander(server):
    """A request that runs through the test, and must be none the worse for it."""
    stream = server.chat(stream=True)
    yield
    with stream:
        text = "".join(
            chunk.choices[0].delta.content or "" for chunk, _ in zip(stream, range(101), strict=False)
        )
    assert text == "ab" * 50
    server.wait_until_idle()


BAD_CHATS = [
    ({"messages": None}, "messages is required"),
    ({"messages": []}, "empty"),
    ({"messages": "Hi"}, "messages is not valid: Expected `array`"),
    ({"messages": [1]}, "messages[0] is not valid: Expected `object`"),
    ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "\ud800 "}]}, "not valid JSON"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        "messages[0].tool_calls[0].function.arguments",
    ),
    ({"model": 5}, "model is not valid"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": True}, "top_p"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"prompt_logprobs": 0, "stream": True}, "cannot go with stream"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"n": 4}, "4 choices"),
    ({"seed": 2**64}, "seed"),
    ({"stream": "yes"}, "stream"),
    ({"stop": [""]}, "stop"),
    ({"stop": {}}, "stop"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {str(VOCAB): 1}}, "outside the vocabulary"),
    ({"stop_token_ids": [VOCAB]}, "outside the vocabulary"),
    ({"tools": [TOOL | {"type": "web_search"}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tool_choice": [1]}, "tool_choice"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nut"}}}}, "schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema is not supported"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "one constraint"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ({"use_beam_search": True}, "use_beam_search is not supported"),
]
BAD_COMPLETIONS = [
    (b"", "not valid JSON"),
    (b'{"prompt": "a"', "not valid JSON"),
    (b'{"prompt": "\xff"}', "not valid JSON"),
    (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
    (b"[" * 100_000, "nested too deeply"),
    (b"[]", "must be an object"),
    ({}, "prompt"),
    ({"prompt": []}, "empty"),
    ({"prompt": [1, "a"]}, "token id"),
    ({"prompt": [True]}, "token id"),
    ({"prompt": [-1]}, "token id"),
    ({"prompt": [[1], [VOCAB]]}, "outside the vocabulary"),
    ({"prompt": [1] * 2**19}, f"This model's maximum context length is {2**19} tokens"),
    ({"prompt": "a", "suffix": "z"}, "suffix"),
    ({"prompt": [1] * 2**18, "echo": True, "logprobs": 20}, "log-probabilities of prompts"),
]
HARMLESS = {
    "user": "u",
    "min_p": 0,
    "tools": [],
    "stop": None,
    "audio": None,
    "priority": 0,
    "stop_token_ids": [],
    "skip_special_tokens": True,
    "prompt_cache_options": {"mode": "implicit"},
    "reasoning_effort": "low",
    "top_k": 20.0,
    "n": 1.0,
    "client_metadata": {"session": "s"},
    "documents": [],
    "function_call": "none",
    "guided_decoding_backend": "xgrammar",
    "vllm_xargs": {},
    "max_tokens": 1,
}


@pytest.mark.usefixtures("bystander")
def test_a_bad_request_gets_400_and_the_cause(server):
    cases = [("/v1/chat/completions", CHAT | change, cause) for change, cause in BAD_CHATS]
    for path, body, cause in cases + [("/v1/completions", *case) for case in BAD_COMPLETIONS]:
        status, answer = server.ask(path, body)
        assert (status, list(answer["error"])) == (400, ["message", "type", "param", "code"]), cause
        assert cause in answer["error"]["message"]
    assert server.ask("/v1/chat/completions", CHAT | HARMLESS)[0] == 200


@pytest.mark.usefixtures("bystander")
def test_other_refusals_have_their_own_status(server):
    for path, body, wanted in [
        ("/v1/completions", b" " * (4 * 2**20 + 1), 413),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", {}, 404),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}, 403),
    ]:
        status, answer = server.ask(path, body)
        assert (status, answer["error"]["type"]) == (wanted, "invalid_request_error")


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_client_that_leaves_makes_room(server, stream):
    body = CHAT | {"stream": stream}
    decoding = server.send("/v1/chat/completions", body)
    server.wait_for(running=2)
    queued = server.send("/v1/chat/completions", body)
    server.wait_for(waiting=1)
    with pytest.raises(openai.RateLimitError):
        server.chat()
    queued.close()
    server.wait_for(running=2, waiting=0)
    decoding.close()
    server.wait_for(running=1)

    reading = server.send(
        "/v1/completions", {"prompt": [5] * 500_000, "stream": stream}
    )  # it would take hours
    server.wait_for(running=2)
    reading.close()
    server.wait_for(running=1)


def test_a_template_that_raises_gives_400(model):
    edit_json(model / "tokenizer_config.json", chat_template="{{ raise_exception('No users here') }}")
    with serving(model, *CPU) as server, pytest.raises(openai.BadRequestError, match="No users here"):
        server.chat()


def test_logits_that_are_not_finite_fail_one_request(tmp_path):
    tensors = random_tensors()
    tensors["model.embed_tokens.weight"][7] = float("nan")
    with serving(write_model(tmp_path, tensors), *CPU) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete([7])
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.complete([7], stream=True))
        assert server.complete([8], max_tokens=1).usage.completion_tokens == 1
        assert server.ask("/health")[0] == 200


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) == 0


def test_sigterm_lets_running_requests_finish(tmp_path):
    with serving(write_endless(tmp_path), *CPU, "--max-batch=1") as server:
        endless = server.chat(stream=True)
        queued = server.chat(stream=True, max_tokens=10)
        server.process.terminate()
        until(lambda: not is_listening(server))
        endless.close()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in queued) == "ab" * 5
        assert server.process.wait() == 0


@pytest.mark.parametrize(("signals", "code"), [([signal.SIGINT], 130), ([signal.SIGTERM] * 2, 143)])
def test_ctrl_c_or_a_second_sigterm_waits_for_nothing(tmp_path, signals, code):
    with serving(write_endless(tmp_path), *CPU, code=code) as server, server.chat(stream=True):
        for number in signals:
            server.process.send_signal(number)
            until(lambda: not is_listening(server))
        assert server.process.wait() == code


def api_for(folder, **loading):
    return Api(
        Config(
            model=str(write_endless(folder)), name="m", loading=Loading(device="cpu", threads=1, **loading)
        )
    )


class Breaking:
    """The mailbox and the status of a service whose device fails at the third token."""

    def __init__(self, mailbox):
        self.mailbox, self.tokens = mailbox, 0

    def take(self):
        events = self.mailbox.wait()
        self.tokens += len(events)
        failed = [SimpleNamespace(id=event.id, error="the card fell off the bus") for event in events]
        return failed if self.tokens >= 3 else events

    def status(self):
        return SimpleNamespace(seconds_stuck=0, failure="the card fell off the bus" * (self.tokens >= 3))


def test_after_a_device_error_requests_fail_and_the_server_ends(tmp_path, monkeypatch):
    api = api_for(tmp_path, max_context=4096)
    breaking = Breaking(api.engine._mailbox)
    monkeypatch.setattr(type(breaking.mailbox), "take", lambda _: breaking.take())
    api.engine.status = breaking.status
    asked = []

    def ask(url):
        asked.append(
            asyncio.get_running_loop().run_in_executor(None, Server(url).ask, "/v1/chat/completions", CHAT)
        )

    async def main():
        with pytest.raises(DeviceError, match="fell off the bus"):  # which the command turns into exit code 1
            await http.serve(api, "127.0.0.1", 0, ask)
        return await asked[0]

    status, answer = asyncio.run(main())
    assert (status, answer["error"]["message"]) == (500, "the card fell off the bus")


def test_a_lost_cuda_context_ends_the_process(tmp_path, device, monkeypatch):
    if device == "cpu":
        pytest.skip("only a GPU has a context to lose")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("trap")), prepend=":")
    flags = (f"--device={device}", "--max-context=500000", "--max-batch=1")
    with serving(write_endless(tmp_path), *flags, code=1) as server:
        stream = server.chat(stream=True)
        assert len(list(islice(stream, 6))) == 6
        server.process.send_signal(signal.SIGUSR1)
        with pytest.raises(openai.APIError, match="CUDA failed"):
            list(stream)
        assert server.process.wait(PATIENCE) == 1


def test_a_client_that_stops_reading_is_cut_off(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "_WRITE_SECONDS", 0.05)
    api = api_for(tmp_path, max_context=2**19, kv_memory=2**30)

    def client(url):
        server = Server(url)
        silent = server.send(
            "/v1/chat/completions", CHAT | {"stream": True, "n": 8, "logprobs": True, "top_logprobs": 20}
        )
        until(lambda: server.metrics()["output_tokens_total"] > 0)
        server.wait_until_idle()
        silent.close()

    async def main():
        url = asyncio.Future()
        task = asyncio.create_task(http.serve(api, "127.0.0.1", 0, url.set_result))
        await asyncio.to_thread(client, await url)
        task.cancel()

    asyncio.run(main())


def test_health_is_a_matter_of_steps(tmp_path, monkeypatch):
    api = api_for(tmp_path, max_context=2**19)
    monkeypatch.setattr(engine, "_STUCK_SECONDS", 0)
    until(lambda: api.engine.illness() is None)  # it is idle
    api.engine.start(api.model.prepare(Request([">"], read_settings({})), 100))
    until(lambda: "no step has closed" in (api.engine.illness() or ""))


def test_bad_flags_are_refused(model):
    assert "NAME=DIR" in refusal("serve", model, "--lora", "a")
    assert "adapter_config.json" in refusal("serve", model, "--lora", f"a={model}")
    assert "no such folder" in refusal("serve", model, "--lora-folder", model / "none")
    assert "--kv-memory" in refusal("serve", model, "--gpu-memory-utilization", "0.9")
    assert "headrace serve MODEL" in refusal("serve", "--model", model)
    assert "--random-weights" in refusal("serve", model, "--load_format=dummy")
    assert "leave it out" in refusal("serve", model, "--enable-auto-tool-choice")
    assert "API key" in refusal("serve", model, "--api-key=")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("serve", model, *CPU, "--port", taken.getsockname()[1])


def test_bench_serve_reports_its_figures(model, device):
    (model / "tokenizer.json").unlink()
    flags = ("--clients=3", "--requests=2", "--prompt=20", "--tokens=8", f"--device={device}")
    figures = json.loads(headrace("bench", "serve", model, "--random-weights", *flags, "--json").stdout)
    for key in ("ms_to_first_token", "ms_between_tokens"):
        assert 0 < figures[key]["median"] <= figures[key]["p99"]
    assert (figures["tokens_per_s"] > 0, figures["device"], figures["clients"]) == (True, device, 3)
    assert "max_position_embeddings" in refusal("bench", "serve", model, "--prompt=1000")


def test_bench_serve_sends_the_settings(model):
    def bench(settings):
        sizes = "--requests=1", "--prompt=4", "--tokens=8"
        return "bench", "serve", model, "--device=cpu", *sizes, "--settings", json.dumps(settings)

    settings = {"structured_outputs": {"regex": "a{3}"}, "logprobs": 2}
    figures = json.loads(headrace(*bench(settings), "--json").stdout)
    assert (figures["settings"], figures["tokens_per_s"] > 0) == (settings, True)
    assert "min_p takes a number" in refusal(*bench({"min_p": 2}))
