"""Text to token ids and back, with the ids that transformers gives."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from headrace._core import InputError
from headrace._token_bounds import FIRST_WINDOW_CHARS, ContextError, PrefixTable, bound_by_tokenising, to_utf8
from headrace._tokenizer_config import TokenizerConfig
from headrace._tokenizer_loader import is_byte_level, load_tokenizer, steps_of

# Only a batch releases the interpreter lock, but it also starts threads that make a later fork() warn.
_LONG_TEXT_BYTES = 10_000

# Under this limit, tokenising up to it is too quick to repay building a PrefixTable.
_LONG_CONTEXT = 1 << 14

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


def _require_room(counts: Iterable[int], limit: int) -> None:
    total = 0
    for count in counts:
        total += count
        if total > limit:
            raise ContextError(total, limit)


class _Encoder:
    """Runs a pipeline on a text, unless the text has more tokens than a limit. Any thread may call it."""

    def __init__(self, pipeline: tokenizers.Tokenizer, folder: Path) -> None:
        self._pipeline = pipeline
        self._folder = folder
        self._added = list(pipeline.get_added_tokens_decoder().values())
        self._longest_added = max([1, *(len(token.content) for token in self._added)])

    def encode(
        self, text: str, limit: int, *, add_special_tokens: bool = False, offsets: bool = False
    ) -> tokenizers.Encoding:
        self.refuse_if_far_over(text, limit)
        encoding = self._run(text, add_special_tokens=add_special_tokens, offsets=offsets)
        _require_room([len(encoding)], limit)
        return encoding

    def refuse_if_far_over(self, text: str, limit: int) -> None:
        if len(text) <= max(limit, FIRST_WINDOW_CHARS):  # then its cost is in proportion to the limit
            return
        if limit >= _LONG_CONTEXT and self._prefix_table:
            _require_room(self._prefix_table.bound(text), limit)
        counts = bound_by_tokenising(text, lambda window: len(self._run(window)), self._longest_added)
        _require_room(counts, limit)

    def _run(
        self, text: str, *, add_special_tokens: bool = False, offsets: bool = False
    ) -> tokenizers.Encoding:
        is_short = len(to_utf8(text)) <= _LONG_TEXT_BYTES
        try:
            if is_short:
                return self._pipeline.encode(text, add_special_tokens=add_special_tokens)
            encode = self._pipeline.encode_batch if offsets else self._pipeline.encode_batch_fast
            return encode([text], add_special_tokens=add_special_tokens)[0]
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{self._folder}: the tokenizer cannot encode the prompt: {error}") from None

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
            dropped = [byte for name, byte in _BYTE_ALPHABET.items() if pipeline.token_to_id(name) is None]
            return PrefixTable(self._token_bytes(byte_level=True), normalize, bytes(dropped))
        has_bytes = all(pipeline.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256))
        if has_bytes and pipeline.model.byte_fallback:
            return PrefixTable(self._token_bytes(byte_level=False), normalize, b"")
        return None

    def _token_bytes(self, *, byte_level: bool) -> Iterator[bytes]:
        """The bytes of a text that each token can stand for, with a space for every U+2581."""
        to_latin1 = {ord(letter): byte for letter, byte in _BYTE_ALPHABET.items()}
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


class _PlainEncoder:
    """Encodes special tokens' spellings as plain text, and knows each token by an unguessable alias instead.

    An alias has its token's flags, so the text around it is stripped and prefixed as it would have been.
    """

    def __init__(self, pipeline: tokenizers.Tokenizer, special_ids: frozenset[int], folder: Path) -> None:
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
        self._encoder = _Encoder(plain, folder)

        self._model = pipeline.model
        self._special_ids = special_ids
        true_ids = {token.content: token_id for token_id, token in added.items()}
        self._true_ids = {i: true_ids[token.content] for i, token in plain.get_added_tokens_decoder().items()}

    def encode(self, text: str, limit: int) -> list[int]:
        ids = []
        for token_id in self._encoder.encode(text, limit).ids:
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


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.config = TokenizerConfig(folder)
        self._pipeline, self.named_tokens = load_tokenizer(self.config)
        self._encoder = _Encoder(self._pipeline, folder)
        added = self._pipeline.get_added_tokens_decoder()
        # Every added token, special or not.
        self.special_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(i for i, token in added.items() if token.special)
        end = self.named_tokens.get("eos_token")
        self.end_ids: list[int] = [] if end is None else [self.special_tokens[end]]
        self._spellings: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}  # of the tokens seen so far that are whole characters

    def encode(self, text: str, limit: int = sys.maxsize, *, add_special_tokens: bool) -> list[int]:
        """Any spelling of a special token becomes that token."""
        return list[int](self._encoder.encode(text, limit, add_special_tokens=add_special_tokens).ids)

    def encode_masked(self, text: str, mask: bytes, limit: int) -> list[int]:
        """A spelling becomes a special token only if `mask`, a byte for each character, is 1 all over it."""
        encoding = self._encoder.encode(text, limit, offsets=True)
        ids: list[int] = encoding.ids
        allowed, has_others = [], False
        for index, token_id in enumerate(ids):
            if token_id in self.special_ids:
                start, end = encoding.token_to_chars(index) or (0, 0)
                found = text[start:end]
                if core := found.strip():  # without the white space that the token swallowed
                    start += found.index(core)
                    end = start + len(core)
                if 0 in mask[start:end]:
                    has_others = True
                else:
                    allowed.append((start, end, token_id))
        if not has_others:
            return ids
        plain = self._plain_encoder
        pieces, position = [], 0
        for start, end, token_id in allowed:
            pieces += [text[position:start], plain.aliases[token_id]]
            position = end
        return plain.encode("".join([*pieces, text[position:]]), limit)

    def check_prefix(self, text: str, limit: int) -> None:
        """May raise ContextError, if no text that starts with this one can fit."""
        self._encoder.refuse_if_far_over(text.rstrip(), limit)

    @cached_property
    def _plain_encoder(self) -> _PlainEncoder:
        return _PlainEncoder(self._pipeline, self.special_ids, self.config.folder)

    def as_json(self) -> str:
        return str(self._pipeline.to_str())

    def token(self, token_id: int) -> str | None:
        """The vocabulary's own string, such as "Ġthe"."""
        token: str | None = self._pipeline.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return token

    def spelling(self, token_id: int) -> bytes:
        """What a token adds to a text that has begun. Empty for an id that has no token."""
        data = self._spellings.get(token_id)
        if data is None:
            token = self.token(token_id)
            if token is None:
                return b""
            data = token.encode() if token_id in self.special_ids else self._bytes_of(token, first=False)
            self._spellings[token_id] = data
        return data

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        detokenizer = Detokenizer(self, (), skip_special_tokens=skip_special_tokens)
        return "".join([detokenizer.push(token_id) for token_id in ids]) + detokenizer.finish()

    def detokenizer(self, continues: Sequence[int] = ()) -> "Detokenizer":
        return Detokenizer(self, continues)

    def _bytes_of(self, token: str, *, first: bool) -> bytes:
        """The `first` token of a text may lose a leading space."""
        decoder = self._pipeline.decoder
        join = " ".join if decoder is None else decoder.decode
        text: str = join([token]) if first else join(["a", token])[len(join(["a"])) :]
        if "\ufffd" in text:  # part of a character, whose bytes the library does not give out
            if match := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_ALPHABET for letter in token):
                return bytes(_BYTE_ALPHABET[letter] for letter in token)
        return text.encode()


class Detokenizer:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    _CONTEXT_TOKENS = 8  # enough to tell whether the text has begun, and to hold any unfinished character

    def __init__(
        self, tokenizer: Tokenizer, continues: Sequence[int], *, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._texts = tokenizer._texts
        self._first = True
        self._held = b""
        for token in continues[-self._CONTEXT_TOKENS :]:
            self.push(token)

    def push(self, token: int) -> str:
        """The text that a token completes. A special token, or an id that has no token, gives none."""
        if not (self._held or self._first) and (text := self._texts.get(token)) is not None:
            return text
        if token in self._skipped:
            return ""
        if self._first:
            if (name := self._tokenizer.token(token)) is None:
                return ""
            data = self._tokenizer._bytes_of(name, first=True)
        else:
            data = self._held + self._tokenizer.spelling(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        is_alone = data and not (self._held or self._first) and used == len(data)
        if is_alone and token not in self._tokenizer.special_ids:
            self._texts[token] = text
        self._first, self._held = False, data[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the text ends inside a character."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")
