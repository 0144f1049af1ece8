"""The log-probabilities of a prompt, in each interface."""

import numpy as np
import pytest

from adapters import logprobs_of
from checkpoints import BOS, END, ids_of, random_tensors, scripted_tensors, write_model
from command import run_json
from headrace import LLM
from server import serving

TEXT = "a🦙b"
IDS = [BOS, *ids_of(TEXT)]


def expected(ids):
    return logprobs_of(random_tensors(), ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = write_model(tmp_path_factory.mktemp("model"))
    with serving(folder, f"--device={device}", "--max-batch=4", "--max-context=64") as running:
        yield running


def complete(server, **body):
    status, answer = server.ask("/v1/completions", {"temperature": 0} | body)
    assert status == 200, answer
    return answer


def test_llm_scores_each_prompt_and_goes_on(model, device):
    llm, prompts = LLM(model, device=device), [[5], [5, 6], [*range(3, 270), *range(40)]]
    for max_tokens in (2, 0):  # the second time, the prompts are in the prefix cache
        answers = llm.generate(prompts, max_tokens=max_tokens, ignore_eos=True, prompt_logprobs=3)
        for prompt, answer in zip(prompts, answers, strict=True):
            first, *scored = answer.prompt_logprobs
            assert (first, len(answer.output_ids), answer.finish_reason) == (None, max_tokens, "length")
            assert [own.logprob for own in scored] == pytest.approx(expected(prompt), abs=0.05)
            for own in scored:
                assert [top.rank for top in own.top] == [1, 2, 3]
                assert (own.rank <= 3) == (own.token_id in [top.token_id for top in own.top])
    assert llm.generate([5]).prompt_logprobs is None


def test_run_prints_them(model):
    shown = run_json(model, "--ids=5,6,7", "--max-tokens=0", "--prompt-logprobs=1", "--device=cpu")
    assert shown["prompt_logprobs"][0] is None
    assert [own["logprob"] for own in shown["prompt_logprobs"][1:]] == pytest.approx(
        expected([5, 6, 7]), abs=0.05
    )


@pytest.mark.parametrize("prompt", [TEXT, IDS])
def test_echo_has_a_row_for_each_token_of_the_prompt(server, prompt):
    answer = complete(server, prompt=prompt, echo=True, logprobs=2, max_tokens=0, n=2)
    assert (answer["usage"]["completion_tokens"], len(answer["choices"])) == (0, 2)
    for choice in answer["choices"]:
        rows = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (TEXT, "length")
        assert rows["tokens"] == ["<s>", "a", *(f"bytes:\\x{byte:02x}" for byte in "🦙".encode()), "b"]
        assert rows["text_offset"] == [0, 0, 1, 1, 1, 1, 2]
        assert rows["token_logprobs"][0] is rows["top_logprobs"][0] is None
        assert rows["token_logprobs"][1:] == pytest.approx(expected(IDS), abs=0.05)
        assert rows["top_logprobs"][1]["a"] == rows["token_logprobs"][1]


def test_a_stream_echoes_what_a_whole_answer_does(server):
    asked = {"echo": True, "logprobs": 1, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    [whole] = server.complete(TEXT, **asked).choices
    chunks = [chunk.choices[0] for chunk in server.complete(TEXT, stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for column in ("tokens", "token_logprobs", "text_offset"):
        streamed = [value for chunk in chunks for value in getattr(chunk.logprobs, column)]
        assert streamed == getattr(whole.logprobs, column)
    assert (len(whole.logprobs.tokens), whole.logprobs.text_offset[len(IDS)]) == (len(IDS) + 3, len(TEXT))


def test_both_routes_have_vllms_field(server):
    messages = [{"role": "user", "content": "?"}]
    _, chat = server.ask(
        "/v1/chat/completions", {"messages": messages, "prompt_logprobs": 1, "max_tokens": 0}
    )
    ids = server.ask("/tokenize", {"messages": messages})[1]["tokens"]
    [choice] = complete(server, prompt=ids, prompt_logprobs=1, max_tokens=1)["choices"]
    for first, *entries in (chat["prompt_logprobs"], choice["prompt_logprobs"]):
        own = [entry[str(token)] for token, entry in zip(ids[1:], entries, strict=True)]
        assert (first, own[-1]["decoded_token"]) == (None, ">")
        assert [each["logprob"] for each in own] == pytest.approx(expected(ids), abs=0.05)
        for each, entry in zip(own, entries, strict=True):
            assert {other["rank"] for other in entry.values()} == {1, each["rank"]}
    status, refused = server.ask("/v1/responses", {"input": "?", "prompt_logprobs": 1})
    assert (status, refused["error"]["param"]) == (400, "prompt_logprobs")


def test_a_prompt_that_is_only_scored_may_fill_the_context(server):
    [choice] = complete(server, prompt=[5] * 64, prompt_logprobs=0, max_tokens=0)["choices"]
    assert len(choice["prompt_logprobs"]) == 64
    assert server.ask("/v1/completions", {"prompt": [5] * 64, "max_tokens": 1})[0] == 400


def test_an_end_token_after_an_echo_has_its_row(tmp_path):
    """A client that scores a prompt asks for one token, and drops the last row."""
    folder = write_model(tmp_path, scripted_tensors([*ids_of(">"), END]))
    with serving(folder, "--device=cpu", "--max-batch=1") as own:
        [choice] = own.complete(">", echo=True, logprobs=1, max_tokens=1).choices
    assert (choice.text, choice.logprobs.tokens) == (">", ["<s>", ">", "<|end|>"])
