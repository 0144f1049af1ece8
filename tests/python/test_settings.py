"""A request's settings are the same in `run`, LLM and the server, and so are the checkpoint's defaults."""

import json
import random

import pytest

from checkpoints import BOS, END, ids_of, successor_tensors, write_json, write_model
from command import headrace, refusal, run_json
from headrace import LLM, InputError
from headrace._generation.settings import SETTING_NAMES
from headrace._generation.stops import Stops, StopStrings
from headrace._llm import Keywords
from server import serving

A, B, C, D, X, CUE = ids_of("abcdx>")
# The model would say "ab<s>c" and end. Its second wishes are weaker.
WISHES = [(CUE, A, 1), (A, B, 1), (B, BOS, 1), (BOS, C, 1), (C, END, 1)]
WISHES += [(CUE, D, 0.7), (A, X, 0.7), (C, D, 0.7), (D, END, 1), (X, END, 1)]


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path, successor_tensors(WISHES))


def test_every_setting_has_a_keyword_and_a_flag():
    assert set(Keywords.__annotations__) == {*SETTING_NAMES, "raw", "logits", "lora"} - {"n"}
    for command in ("run", "chat"):
        words = headrace(command, "--help").stdout.replace(",", " ").split()
        assert {f"--{name.replace('_', '-')}" for name in SETTING_NAMES} - set(words) == {"--n"}


def flags_for(settings):
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{'' if value else 'no-'}{flag}"
        elif name == "stop":
            yield from (f"--stop={each}" for each in value or [""])
        else:
            yield f"--{flag}={json.dumps(value)}"


@pytest.mark.parametrize(
    ("stated", "cases"),
    [
        (
            {},
            [
                ({}, "abc"),
                ({"skip_special_tokens": False}, "ab<s>c"),
                ({"stop": ["<s>"]}, "ab"),
                ({"stop": ["bc"]}, "a"),
                ({"stop": ["b"], "include_stop_str_in_output": True}, "ab"),
                ({"stop": ["a"], "min_tokens": 1}, "abc"),
                ({"stop_token_ids": [B], "ignore_eos": True}, "a"),
                ({"logit_bias": {D: 100, END: 100}}, "d"),
            ],
        ),
        ({"max_new_tokens": 1}, [({}, "a"), ({"max_tokens": 2}, "ab")]),
        ({"max_length": 14}, [({}, "ab"), ({"max_tokens": 9}, "abc")]),
        ({"min_new_tokens": 5}, [({}, "abcd"), ({"min_tokens": 0}, "abc")]),
        ({"min_length": 16}, [({}, "abcd"), ({"min_tokens": 0}, "abc")]),
        ({"suppress_tokens": [B]}, [({}, "ax"), ({"suppress_tokens": []}, "abc")]),
        ({"begin_suppress_tokens": [A, END]}, [({}, "d")]),
        ({"stop_strings": "b"}, [({}, "a"), ({"stop": []}, "abc")]),
        ({"do_sample": True, "temperature": 100.0, "min_p": 0.95, "top_k": 20.0}, [({}, "abc")]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_each_interface_gives_the_same_answer(folder, stated, cases):
    write_json(folder / "generation_config.json", stated)
    llm, messages = LLM(folder, device="cpu"), [{"role": "user", "content": "?"}]
    with serving(folder, "--device=cpu", "--threads=1", "--max-batch=1") as server:
        for settings, text in cases:
            served = server.ask("/v1/chat/completions", {"messages": messages, **settings})[1]
            assert served["choices"][0]["message"]["content"] == text, settings
            assert llm.generate("?", **settings).text == text, settings
            assert run_json(folder, "-p", "?", "--device=cpu", *flags_for(settings))["text"] == text, settings


def test_a_setting_that_is_not_built_is_refused_until_it_is_overridden(folder):
    write_json(folder / "generation_config.json", {"no_repeat_ngram_size": 3})
    for command in (["run", folder, "-p", "?"], ["chat", folder], ["serve", folder]):
        assert "no_repeat_ngram_size is 3" in refusal(*command)
    with pytest.raises(InputError, match="override_generation_config"):
        LLM(folder)
    off = {"no_repeat_ngram_size": None, "max_new_tokens": 2}
    with pytest.raises(InputError, match="must be a JSON object, not 'ab'"):
        LLM(folder, override_generation_config="ab")
    assert LLM(folder, override_generation_config=off).generate("?").text == "ab"
    assert run_json(folder, "-p", "?", "--override-generation-config", json.dumps(off))["text"] == "ab"


@pytest.mark.parametrize(("stated", "kinds"), [({}, 3), ({"do_sample": False}, 1), ({"top_k": 1}, 1)])
def test_the_server_samples_unless_the_checkpoint_says_otherwise(model, stated, kinds):
    write_json(model / "generation_config.json", stated)
    with serving(model, "--device=cpu", "--threads=1", "--max-batch=1") as server:
        choices = server.ask("/v1/completions", {"prompt": "a", "n": 3, "seed": 0})[1]["choices"]
    assert len({choice["text"] for choice in choices}) == kinds


def test_a_stop_string_cuts_where_a_search_of_the_whole_text_would():
    for seed in range(1000):
        draw = random.Random(seed)
        stop = "".join(draw.choices("ab", k=1 + seed % 5))
        spans = [
            ("<s>", True)
            if draw.random() < 0.2
            else ("".join(draw.choices("ab", k=draw.randint(1, 3))), False)
            for _ in range(8)
        ]
        stops, sent = Stops(StopStrings([stop], are_kept=False)), []
        for i, span in enumerate(spans):
            sent += [] if stops.found else stops.push([span], is_last=i == len(spans) - 1)
        whole, shown = ("".join(text for text, special in each if not special) for each in (spans, sent))
        assert shown == whole.partition(stop)[0]
