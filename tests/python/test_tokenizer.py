import random

import pytest

from checkpoints import (
    BOS,
    END,
    EOS,
    VOCAB,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    edit_json,
    write_json,
    write_tokenizer,
)
from headrace import InputError
from headrace._tokenizer import Tokenizer


@pytest.fixture(params=[byte_level_tokenizer, byte_fallback_tokenizer])
def oracle(request):
    return request.param()


@pytest.fixture
def tokenizer(oracle, tmp_path):
    write_tokenizer(tmp_path, oracle)
    return Tokenizer(tmp_path)


def pieces(tokenizer, ids, continues=()):
    detokenizer = tokenizer.detokenizer(continues)
    return [detokenizer.push(token) for token in ids] + [detokenizer.finish()]


def plain_ids(oracle, text):
    return oracle.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("text", ["<s>Hi</s>Hi", " Hi", "Hi  Hi\r\n", "é🦙"])
def test_encodes_as_the_file_says(tokenizer, oracle, text):
    assert tokenizer.encode(text, add_special_tokens=False) == plain_ids(oracle, text)
    assert tokenizer.encode(text, add_special_tokens=True) == [BOS, *plain_ids(oracle, text)]


def test_saved_truncation_and_padding_leave_the_prompt_alone(oracle, tmp_path):
    expected = plain_ids(oracle, "a long prompt")
    oracle.enable_truncation(4)
    oracle.enable_padding(length=64)
    write_tokenizer(tmp_path, oracle)
    assert Tokenizer(tmp_path).encode("a long prompt", add_special_tokens=False) == expected


def test_a_character_comes_out_with_its_last_byte(tokenizer, oracle):
    assert pieces(tokenizer, plain_ids(oracle, "🦙")[-4:]) == ["", "", "", "🦙", ""]


def test_only_bytes_that_cannot_complete_are_replaced(tokenizer, oracle):
    llama = plain_ids(oracle, "🦙")[-4:]
    letter = plain_ids(oracle, "x")[-1:]
    assert "".join(pieces(tokenizer, llama + llama[:2])) == "🦙\ufffd"
    assert pieces(tokenizer, llama[:2] + letter) == ["", "", "\ufffdx", ""]
    assert pieces(tokenizer, llama[3:] + letter) == ["\ufffd", "x", ""]


def test_special_tokens_and_ids_with_no_token_decode_to_nothing(tokenizer, oracle):
    ids = [BOS, VOCAB - 1, *plain_ids(oracle, "Hi Hi"), EOS, VOCAB - 1]
    assert "".join(pieces(tokenizer, ids)) == "Hi Hi"


def test_a_continuation_keeps_its_space(tokenizer, oracle):
    head = plain_ids(oracle, "Hi")
    tail = plain_ids(oracle, "Hi Hi")[len(head) :]
    assert "".join(pieces(tokenizer, tail, continues=[BOS, *head])) == " Hi"


def random_text(rng):
    return "".join(
        rng.choices(["Hi", " ", "\n", "é", "日本", "🦙", "\ufffd", "\xad", "\0", "</s>", "x"], k=12)
    )


def test_pieces_join_to_the_library_s_text(tokenizer, oracle):
    rng = random.Random(1)
    for _ in range(300):
        ids = plain_ids(oracle, random_text(rng))
        assert "".join(pieces(tokenizer, ids)) == oracle.decode(ids)


def test_decoding_may_keep_special_tokens(tokenizer, oracle):
    rng = random.Random(1)
    for _ in range(100):
        ids = plain_ids(oracle, random_text(rng))
        for skip in (False, True):
            assert tokenizer.decode(ids, skip_special_tokens=skip) == oracle.decode(ids, skip)


def test_tokens_are_looked_up(tokenizer, oracle):
    assert tokenizer.special_tokens == {"<s>": BOS, "</s>": EOS, "<|end|>": END}
    assert tokenizer.special_ids == {BOS, EOS, END}
    assert tokenizer.spelling(END) == b"<|end|>"
    assert b"".join(map(tokenizer.spelling, plain_ids(oracle, "🦙 x"))).endswith("🦙 x".encode())
    assert [tokenizer.token(i) for i in (EOS, VOCAB - 1, -1, 2**40)] == ["</s>", None, None, None]


def test_any_ids_of_a_real_vocabulary_join_to_the_library_s_text(smollm):
    tokenizer = Tokenizer(smollm)
    oracle = type(byte_level_tokenizer()).from_file(str(smollm / "tokenizer.json"))
    ids = list(range(oracle.get_vocab_size()))
    random.Random(1).shuffle(ids)
    assert "".join(pieces(tokenizer, ids)) == oracle.decode(ids)


def test_the_end_token_is_read_from_each_layout(tmp_path):
    write_tokenizer(tmp_path)
    assert Tokenizer(tmp_path).end_ids == [END]
    edit_json(tmp_path / "tokenizer_config.json", eos_token={"content": "</s>", "__type": "AddedToken"})
    assert Tokenizer(tmp_path).end_ids == [EOS]
    (tmp_path / "tokenizer_config.json").unlink()
    assert Tokenizer(tmp_path).end_ids == []
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<|end|>"}})
    assert Tokenizer(tmp_path).end_ids == [END]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b'{"a": ', b"\xff{}", b"[" * 100_000, b"version https://git-lfs.github.com/spec/v1\n"],
    ids=["empty", "list", "cut", "binary", "deep", "lfs"],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("tokens", [[], {"x": {"content": "<a>"}}, {"300": 5}, {"300": {"special": True}}])
def test_malformed_added_tokens_are_named(tmp_path, tokens):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=tokens)
    with pytest.raises(InputError, match=r"tokenizer_config\.json"):
        Tokenizer(tmp_path)
