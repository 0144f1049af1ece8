"""Adapters from the command line, from Python and in a server, against merged weights."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import openai
import pytest

from adapters import logprobs_of, regret, write_adapter
from checkpoints import VOCAB, numeral_tokenizer, random_tensors, write_model, write_tokenizer
from command import refusal, run_json
from headrace import LLM
from server import serving

PROMPT = list(range(3, 73))
TOLERANCE = 0.08  # of a log-probability


def sharp_tensors():
    """Attention that picks few keys makes the output depend on all of the cache."""
    tensors = random_tensors()
    return {name: tensor * 2 if "q_proj" in name else tensor for name, tensor in tensors.items()}


def ids_in(choice):
    """A model without a tokenizer spells a token as its id."""
    return [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]


def test_run_and_llm_apply_an_adapter(model, tmp_path, device):
    merged = write_adapter(tmp_path / "a", random_tensors(), 8)
    flags = ("--ids", ",".join(map(str, PROMPT)), "-n", 8, "--ignore-eos", "--device", device)
    output = run_json(model, "--lora", tmp_path / "a", *flags)["output_ids"]
    assert regret(merged, PROMPT, output) < TOLERANCE < regret(random_tensors(), PROMPT, output)

    llm = LLM(model, device=device, lora=tmp_path / "a")
    prompts = [PROMPT, PROMPT[:5], PROMPT[::-1]]
    for prompt, answer in zip(prompts, llm.generate(prompts, max_tokens=8), strict=True):
        assert regret(merged, prompt, answer.output_ids) < TOLERANCE
    assert "adapter_config.json" in refusal("run", model, "--lora", tmp_path, "-p", "Hi")


def test_adapters_load_and_unload_and_share_no_cache(model, tmp_path, device):
    (model / "tokenizer.json").unlink()
    root, base = tmp_path / "adapters", random_tensors()
    weights = {name: write_adapter(root / name, base, 4, seed=i) for i, name in enumerate("abc")}

    with serving(model, f"--device={device}", f"--lora=a={root / 'a'}", f"--lora-folder={root}") as server:

        def cached(name, tensors):
            answer = server.complete(PROMPT, model=name, logprobs=0, max_tokens=1)
            [choice] = answer.choices
            expected = logprobs_of(tensors, PROMPT)[-1, ids_in(choice)[0]]
            assert choice.logprobs.token_logprobs[0] == pytest.approx(expected, abs=0.05)
            return answer.usage.prompt_tokens_details.cached_tokens

        def load(name, path):
            return server.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})

        assert load("b", "b")[0] == 200
        assert [(m.id, m.parent) for m in server.client.models.list()] == [
            ("m", None),
            ("a", "m"),
            ("b", "m"),
        ]
        assert [cached("m", base), cached("a", weights["a"]), cached("b", weights["b"])] == [0, 0, 0]
        assert cached("a", weights["a"]) == len(PROMPT) - 1
        assert load("a", root / "c")[0] == 200
        assert cached("a", weights["c"]) == 0

        write_adapter(tmp_path / "outside", base, 4)
        (root / "link").symlink_to(tmp_path / "outside")
        (root / "loop").symlink_to("loop")
        (root / "empty").mkdir()
        for path in ("../outside", tmp_path / "outside", "link", "loop/../link", "missing", "a\0"):
            assert "must be a folder inside" in load("a", path)[1]["error"]["message"]
        status, answer = load("a", "empty")
        assert (status, answer["error"]["message"].partition(":")[0]) == (400, "empty/adapter_config.json")
        assert load("m", "a")[0] == 400
        assert cached("a", weights["c"]) == len(PROMPT) - 1

        running = server.complete(
            PROMPT, model="b", logprobs=0, max_tokens=300, stream=True, extra_body={"ignore_eos": True}
        )
        assert [server.ask("/v1/unload_lora_adapter", {"lora_name": name})[0] for name in "bbm"] == [
            200,
            404,
            400,
        ]
        assert (
            regret(weights["b"], PROMPT, [i for chunk in running for i in ids_in(chunk.choices[0])])
            < TOLERANCE
        )
        with pytest.raises(openai.NotFoundError):
            server.complete(PROMPT, model="b")


def test_2000_mixed_requests_from_256_clients(tmp_path, device, capsys):
    """A fifth of them hang up. The cache is so small that some are paused."""
    weights = {"m": sharp_tensors()}
    model = write_model(tmp_path / "model", weights["m"])
    write_tokenizer(model, numeral_tokenizer())
    flags = [f"--device={device}", "--threads=1", "--kv-memory=3MiB"]
    for name, rank, targets in (("a", 16, ["_proj"]), ("b", 4, ["q_proj", "v_proj"]), ("c", 40, ["mlp."])):
        weights[name] = write_adapter(tmp_path / name, weights["m"], rank, targets)
        flags.append(f"--lora={name}={tmp_path / name}")

    def ask(number):
        draw = random.Random(number)
        name, stream = draw.choice(list(weights)), draw.random() < 0.5
        prompt = PROMPT[: draw.choice([0, 30, 70])] + draw.choices(range(VOCAB), k=draw.randint(1, 50))
        body = {
            "model": name,
            "prompt": prompt,
            "max_tokens": draw.randint(1, 16) if number % 1000 >= 20 else 380,
            "ignore_eos": True,
            "temperature": 0,
        }
        connection = server.send("/v1/completions", body | {"stream": stream})
        try:
            if number % 5 == 0:
                connection.sock.settimeout(draw.uniform(0.001, 0.3))
                connection.getresponse().read(draw.randint(1, 2000))
                return None
            text = connection.getresponse().read().decode()
        except TimeoutError:
            assert number % 5 == 0
            return None
        finally:
            connection.close()
        events = [line.removeprefix("data: ") for line in text.split("\n\n")[:-2]] if stream else [text]
        output = [int(word) for event in events for word in json.loads(event)["choices"][0]["text"].split()]
        assert len(output) == body["max_tokens"]
        return name, prompt, output

    def crowd(name):
        """These arrive in one request and outgrow the cache together, so a pause needs no lucky timing."""
        prompts = [[first, *PROMPT[:9]] for first in range(24)]
        answer = server.complete(prompts, model=name, max_tokens=380, extra_body={"ignore_eos": True})
        assert answer.usage.completion_tokens == 24 * 380
        return [(name, prompts[each.index], list(map(int, each.text.split()))) for each in answer.choices]

    answers, crowded, resident = [], [], []
    with serving(model, *flags) as server, ThreadPoolExecutor(257) as clients:
        # A step's memory becomes resident when it first runs, which for the largest would be left to chance.
        for name, count in product(weights, (1, 2, 4, 64)):
            prompts = [[count, first, *PROMPT[:8]] for first in range(count)]
            server.complete(prompts, model=name, max_tokens=24, extra_body={"ignore_eos": True})
        for numbers, name in ((range(600), "a"), (range(600, 1300), "c"), (range(1300, 2000), "b")):
            together = clients.submit(crowd, name)
            answers += filter(None, clients.map(ask, numbers))
            crowded += together.result()
            server.wait_until_idle()
            resident.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
        pauses = server.metrics()["pauses_total"]

    regrets = [regret(weights[name], prompt, output) for name, prompt, output in answers + crowded]
    with capsys.disabled():
        print(f"\n{pauses:.0f} pauses, largest regret {max(regrets):.3f}, MiB {np.round(resident, 1)}")
    assert (len(answers), pauses > 0) == (1600, True)
    assert max(regrets) < TOLERANCE
    # A leak shows in every round, and a step that runs for the first time in only one.
    assert np.diff(resident).min() < 8 * 700 / 1000

    # The same measure finds another adapter, or another start of the prompt.
    name, prompt, output = max(answers, key=lambda answer: len(answer[2]) * (answer[0] == "b"))
    assert regret(weights["m"], prompt, output) > TOLERANCE
    assert regret(weights[name], prompt[:0:-1][1:] + prompt[-2:], output) > TOLERANCE
