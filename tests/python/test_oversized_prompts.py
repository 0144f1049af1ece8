"""A prompt past the limit is refused without being tokenised whole, and one that fits never is."""

import random

import pytest

from checkpoints import BOS, SPECIALS, numeral_tokenizer
from headrace import InputError, _chat_template, _encoders
from headrace._source import Source
from headrace._text import ContextError, Text
from templates import TURN_TEMPLATES
from vocabularies import FAMILIES, WORDS, family, text_side

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches the library."""
    lengths = []
    run = _encoders._run

    def counting(pipeline, text, **options):
        lengths.append(len(text))
        return run(pipeline, text, **options)

    monkeypatch.setattr(_encoders, "_run", counting)
    return lengths


@pytest.mark.parametrize("unit", ["a", " ", "Hi there ", "日本", "🦙", "e\u0301", "</s>"])
@pytest.mark.parametrize("limit", [2048, 1 << 20])
@pytest.mark.parametrize("name", ["nfc", "metaspace"])
def test_twenty_megabytes_are_refused_after_little_work(tmp_path, tokenised, name, limit, unit):
    text = text_side(tmp_path, family(name))
    content = unit * (20_000_000 // len(unit.encode()))
    with pytest.raises(ContextError) as raw:
        text.encode_text(content, limit)
    with pytest.raises(ContextError) as chat:
        text.encode_chat([{"role": "user", "content": content}], limit)
    assert raw.value.tokens > raw.value.limit == limit == chat.value.limit < chat.value.tokens
    assert sum(tokenised) < 200_000


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_that_just_fits_gets_its_ids(tmp_path, name):
    text, reference = text_side(tmp_path, family(name)), family(name)
    rng = random.Random(1)
    for size in (300, 3000, 3000, 20_000, 20_000):
        units = rng.sample([*WORDS, *SPECIALS, "a" * 16, " " * 16, "▁"], rng.randrange(2, 6))
        prompt = "".join(rng.choice(units) * rng.choice([1, 1, 2, 9]) for _ in range(size))
        ids = reference.encode(prompt).ids
        assert text.encode_text(prompt, len(ids)) == ids
        for limit in (len(ids) - 1, len(ids) // 2):
            with pytest.raises(ContextError) as refusal:
                text.encode_text(prompt, limit)
            assert limit < refusal.value.tokens <= len(ids)


@pytest.mark.parametrize("unit", [" ", "\x04", "-", "responsibilities ", "<|im_end|>"])
def test_the_densest_text_of_a_real_vocabulary_fits(smollm, unit):
    text, prompt = Text(Source(smollm)), "Hi" * 17_000 + unit * (200_000 // len(unit))
    ids = text.tokenizer.encode(prompt, add_special_tokens=True)
    assert text.encode_text(prompt, len(ids)) == ids


@pytest.mark.parametrize("prompt", [" " * 300_000 + "<s>", "<s>" + "\n" * 300_000], ids=["left", "right"])
def test_white_space_that_a_token_swallows_fits(tmp_path, prompt):
    assert text_side(tmp_path, family("stripping")).encode_text(prompt, 1, add_special_tokens=False) == [BOS]


def test_a_long_unknown_word_fits(tmp_path):
    text = text_side(tmp_path, numeral_tokenizer())
    assert text.encode_text("x" * 300_000, 1) == [0]


def test_content_that_the_template_drops_fits(tmp_path):
    text = text_side(tmp_path, family("byte level"), TURN_TEMPLATES["text"])
    padded = [{"role": "user", "content": "Hi" + " " * 20_000_000}]
    assert text.encode_chat(padded, 20) == text.encode_chat(HI, 20)


def test_a_chat_is_measured_with_its_spellings_as_text(tmp_path):
    text = text_side(tmp_path, family("byte level"), "{{ messages[0].content }}")
    messages = [{"role": "user", "content": "</s>" * 10}]
    assert len(text.encode_chat(messages, 40).ids) == 40
    with pytest.raises(ContextError):
        text.encode_chat(messages, 39)


def test_more_messages_than_tokens_are_refused(tmp_path):
    with pytest.raises(ContextError):
        text_side(tmp_path, family("byte level")).encode_chat(HI * 1_000_000, 2048)


def test_endless_output_is_cut_short(tmp_path):
    template = "{% for i in range(n) %}{% for j in range(n) %}Hi there{% endfor %}{% endfor %}"
    with pytest.raises(ContextError):
        text_side(tmp_path, family("byte level"), template).encode_chat(HI, 2048, variables={"n": 99_999})


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'Hi' * n * n }}",
        "{{ n ** n }}",
        "{% set ns = namespace(s='Hi') %}{% for i in range(n) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{% set all = range(n) %}{% for i in all %}{% for j in all %}{% endfor %}{% endfor %}",
        "{% macro f(i) %}{{ f(i - 1) ~ f(i - 1) if i }}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_s_time_and_memory_are_bounded(tmp_path, monkeypatch, template):
    monkeypatch.setattr(_chat_template, "_BASE_SECONDS", 0.1)
    with pytest.raises(InputError, match="too large"):
        text_side(tmp_path, family("byte level"), template).encode_chat(HI, 2048, variables={"n": 99_999})


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_lone_surrogate_is_refused(tmp_path, size):
    text = text_side(tmp_path, family("byte level"), TURN_TEMPLATES["trim"])
    with pytest.raises(InputError, match="UTF-8"):
        text.encode_chat([{"role": "user", "content": "\ud800</s>\ud801" * size}], 20_000)
