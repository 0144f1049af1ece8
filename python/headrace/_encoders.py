"""Ways to run a `tokenizers` pipeline: within a limit, for its special tokens alone, or without them."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property

import tokenizers

from headrace._core import InputError
from headrace._token_bounds import FIRST_WINDOW_CHARS, ContextError, PrefixTable, bound_by_tokenising, to_utf8
from headrace._tokenizer_loader import is_byte_level, steps_of

# Only a batch releases the interpreter lock, but it also starts threads that make a later fork() warn.
_LONG_TEXT_BYTES = 10_000

# Under this limit, tokenising up to it is too quick to repay building a PrefixTable.
_LONG_CONTEXT = 1 << 14


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_ALPHABET = _byte_alphabet()


def _require_room(counts: Iterable[int], limit: int) -> None:
    total = 0
    for count in counts:
        total += count
        if total > limit:
            raise ContextError(total, limit)


def _run(
    pipeline: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False, offsets: bool = False
) -> tokenizers.Encoding:
    is_short = len(to_utf8(text)) <= _LONG_TEXT_BYTES
    try:
        if is_short:
            return pipeline.encode(text, add_special_tokens=add_special_tokens)
        encode = pipeline.encode_batch if offsets else pipeline.encode_batch_fast
        return encode([text], add_special_tokens=add_special_tokens)[0]
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the model's tokenizer cannot encode the prompt: {error}") from None


class Encoder:
    """Runs a pipeline on a text, unless the text has more tokens than a limit. Any thread may call it."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._pipeline = pipeline
        self._added = list(pipeline.get_added_tokens_decoder().values())
        self._longest_added = max([1, *(len(token.content) for token in self._added)])

    def encode(self, text: str, limit: int, *, add_special_tokens: bool = False) -> list[int]:
        self.refuse_if_far_over(text, limit)
        return self.encode_whole(text, limit, add_special_tokens=add_special_tokens)

    def encode_whole(self, text: str, limit: int, *, add_special_tokens: bool = False) -> list[int]:
        encoding = _run(self._pipeline, text, add_special_tokens=add_special_tokens)
        _require_room([len(encoding)], limit)
        return encoding.ids

    def refuse_if_far_over(self, text: str, limit: int) -> None:
        if len(text) <= max(limit, FIRST_WINDOW_CHARS):  # then its cost is in proportion to the limit
            return
        if limit >= _LONG_CONTEXT and self._prefix_table:
            _require_room(self._prefix_table.bound(text), limit)
        counts = bound_by_tokenising(text, lambda part: len(_run(self._pipeline, part)), self._longest_added)
        _require_room(counts, limit)

    @cached_property
    def _prefix_table(self) -> PrefixTable | None:
        """None if the tokens need not spell out the text."""
        pipeline = self._pipeline
        steps = steps_of(pipeline.normalizer) + steps_of(pipeline.pre_tokenizer)
        if not isinstance(pipeline.model, tokenizers.models.BPE) or not all(map(_keeps_text, steps)):
            return None
        if pipeline.model.continuing_subword_prefix or any(t.lstrip or t.rstrip for t in self._added):
            return None
        composes = any(step["type"] == "NFC" for step in steps)
        normalize = tokenizers.normalizers.NFC().normalize_str if composes else str
        if is_byte_level(pipeline):
            dropped = [byte for name, byte in BYTE_ALPHABET.items() if pipeline.token_to_id(name) is None]
            return PrefixTable(self._token_bytes(byte_level=True), normalize, bytes(dropped))
        has_bytes = all(pipeline.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256))
        if has_bytes and pipeline.model.byte_fallback:
            return PrefixTable(self._token_bytes(byte_level=False), normalize, b"")
        return None

    def _token_bytes(self, *, byte_level: bool) -> Iterator[bytes]:
        """The bytes of a text that each token can stand for, with a space for every U+2581."""
        to_latin1 = {ord(letter): byte for letter, byte in BYTE_ALPHABET.items()}
        may_add_space = not byte_level or any(
            step.get("add_prefix_space") for step in steps_of(self._pipeline.pre_tokenizer)
        )
        # One by one, since get_vocab() holds the interpreter lock throughout.
        for token_id in range(self._pipeline.get_vocab_size(with_added_tokens=False)):
            token = self._pipeline.id_to_token(token_id) or ""
            data = token.translate(to_latin1).encode("latin-1", "replace") if byte_level else token.encode()
            yield (data := data.replace("▁".encode(), b" "))
            if may_add_space and data.startswith(b" "):
                yield data[1:]
        for added in self._added:
            yield added.content.replace("▁", " ").encode()


def _keeps_text(step: dict[str, object]) -> bool:
    """Whether a step at most splits a text, composes it, or writes SentencePiece's spaces."""
    if step["type"] == "Replace":
        return (step["pattern"], step["content"]) == ({"String": " "}, "▁")
    if step["type"] in ("Split", "Punctuation"):
        return step["behavior"] != "Removed"
    return step["type"] in ("NFC", "Prepend", "Metaspace", "ByteLevel", "Digits")


class SpecialFinder:
    """Finds the special tokens in a text as the pipeline would, without tokenising what lies between."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, ""))
        added = pipeline.get_added_tokens_decoder()
        if any(token.normalized for token in added.values()):
            self._splitter.normalizer = pipeline.normalizer
        self._splitter.add_tokens(list(added.values()))
        special = {token.content: token_id for token_id, token in added.items() if token.special}
        own = self._splitter.get_added_tokens_decoder()
        self._true_ids = {i: special[token.content] for i, token in own.items() if token.content in special}

    def find(self, text: str) -> list[tuple[int, int, int]]:
        """The start, end and id of each, without any white space that it swallows."""
        encoding = _run(self._splitter, text, offsets=True)
        found = []
        for index, token_id in enumerate(encoding.ids):
            if token_id in self._true_ids:
                start, end = encoding.token_to_chars(index) or (0, 0)
                if core := text[start:end].strip():
                    start = text.index(core, start)
                    end = start + len(core)
                found.append((start, end, self._true_ids[token_id]))
        return found


class PlainEncoder:
    """Encodes special tokens' spellings as plain text, and knows each token by an unguessable alias instead.

    An alias has its token's flags, so the text around it is stripped and prefixed as it would have been.
    """

    def __init__(self, pipeline: tokenizers.Tokenizer, special_ids: frozenset[int]) -> None:
        plain = tokenizers.Tokenizer(pipeline.model)  # shared, not copied
        plain.normalizer, plain.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
        secret = os.urandom(12).hex()
        self.aliases = {token_id: f"[{secret}:{token_id}]" for token_id in special_ids}
        added = pipeline.get_added_tokens_decoder()
        for token_id, alias in self.aliases.items():
            old = added[token_id]
            added[token_id] = tokenizers.AddedToken(
                alias, lstrip=old.lstrip, rstrip=old.rstrip, normalized=old.normalized
            )
        plain.add_tokens(list(added.values()))
        self._encoder = Encoder(plain)

        self._model = pipeline.model
        self._special_ids = special_ids
        true_ids = {token.content: token_id for token_id, token in added.items()}
        self._true_ids = {i: true_ids[token.content] for i, token in plain.get_added_tokens_decoder().items()}

    def encode(self, text: str, limit: int) -> list[int]:
        ids = []
        for token_id in self._encoder.encode(text, limit):
            if token_id in self._true_ids:
                ids.append(self._true_ids[token_id])
            elif token_id in self._special_ids:
                ids += self._spell_out(token_id)
            else:
                ids.append(token_id)
        _require_room([len(ids)], limit)
        return ids

    def _spell_out(self, token_id: int) -> list[int]:
        """A vocabulary may hold a special token as an ordinary word too. Its letters then stand for it."""
        word = self._model.id_to_token(token_id)
        if word == getattr(self._model, "unk_token", "<unk>"):  # which the text did not spell
            return [token_id]
        try:
            return [token.id for letter in word for token in self._model.tokenize(letter)]
        except Exception as error:  # as above
            raise InputError(f"the tokenizer cannot encode {word} as plain text: {error}") from None
