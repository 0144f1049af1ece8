"""Text to token ids and back. The oracle is tokenizer.json, as the `tokenizers` library runs it."""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from headrace._core import InputError
from headrace._files import present, read_json_object, read_text

# Only a batch releases the interpreter lock, but it also starts threads that make a later fork() warn.
_LONG_TEXT = 10_000

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class TokenizerConfig:
    """What tokenizer_config.json says, and special_tokens_map.json in saves that still rely on it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer_config.json"
        self.values: dict[str, Any] = read_json_object(self.path) if present(self.path) else {}
        legacy = folder / "special_tokens_map.json"
        if "added_tokens_decoder" not in self.values and present(legacy):
            self.values |= read_json_object(legacy)

    def special_tokens(self) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}."""
        tokens = {key: value for key, value in self.values.items() if key.endswith("_token")}
        texts = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()
        }
        return {key: text for key, text in texts.items() if isinstance(text, str)}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path}: not a valid tokenizer: {error}") from None
        # Files saved after training often still ask for these, which would silently change a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._path = path
        self.config = TokenizerConfig(folder)
        end_id = self._tokenizer.token_to_id(self.config.special_tokens().get("eos_token", ""))
        self.end_ids: list[int] = [] if end_id is None else [end_id]
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset([*(i for i, token in added.items() if token.special), *self.end_ids])
        self.special_tokens: dict[str, int] = {token.content: i for i, token in added.items()}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid UTF-8 (at character {error.start})") from None
        try:
            if len(text) > _LONG_TEXT:
                [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            else:
                encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # as above
            raise InputError(f"{self._path}: cannot encode the prompt: {error}") from None
        return list[int](encoding.ids)

    @cached_property
    def longest_token(self) -> int:
        """In characters, of which it stands for no more."""
        return max(map(len, self._tokenizer.get_vocab()), default=1)

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def spelling(self, token_id: int) -> bytes:
        """As bytes_of(), but a special token is spelt out."""
        piece = self.bytes_of(token_id, first=False)
        return (self._tokenizer.id_to_token(token_id) or "").encode() if piece is None else piece

    def token(self, token_id: int) -> str | None:
        token: str | None = self._tokenizer.id_to_token(token_id)
        return token

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def detokenizer(self, continues: Sequence[int] = ()) -> "Detokenizer":
        return Detokenizer(self, continues)

    def bytes_of(self, token_id: int, *, first: bool) -> bytes | None:
        """What a token adds to a text; None for a special token, or an id that has no token.

        The `first` token of a text may lose a leading space.
        """
        token = self._tokenizer.id_to_token(token_id)
        if token is None or token_id in self.special_ids:
            return None
        decoder = self._tokenizer.decoder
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

    def __init__(self, tokenizer: Tokenizer, continues: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = True
        for token in continues[-self._CONTEXT_TOKENS :]:
            self.push(token)

    def push(self, token: int) -> str:
        piece = self._tokenizer.bytes_of(token, first=self._first)
        if piece is None:
            return ""
        self._first = False
        return self._utf8.decode(piece)

    def finish(self) -> str:
        """U+FFFD if the text ends inside a character."""
        return self._utf8.decode(b"", final=True)
