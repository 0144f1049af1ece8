"""Text to token ids and back, with the ids that transformers gives."""

import codecs
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from headrace._encoders import BYTE_ALPHABET, Encoder, PlainEncoder, SpecialFinder
from headrace._tokenizer_config import TokenizerConfig
from headrace._tokenizer_loader import load_tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.config = TokenizerConfig(folder)
        self._pipeline, self.named_tokens = load_tokenizer(self.config)
        self._encoder = Encoder(self._pipeline)
        added = self._pipeline.get_added_tokens_decoder()
        # Every added token, special or not.
        self.special_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(i for i, token in added.items() if token.special)
        end = self.named_tokens.get("eos_token")
        self.end_ids: list[int] = [] if end is None else [self.special_tokens[end]]
        self._spellings: dict[int, bytes] = {i: added[i].content.encode() for i in self.special_ids}
        self._texts: dict[int, str] = {}  # of the tokens seen so far that are whole characters

    def encode(self, text: str, limit: int = sys.maxsize, *, add_special_tokens: bool) -> list[int]:
        """Any spelling of a special token becomes that token."""
        return self._encoder.encode(text, limit, add_special_tokens=add_special_tokens)

    def encode_masked(self, text: str, mask: bytes, limit: int) -> list[int]:
        """A spelling becomes a special token only if `mask`, a byte for each character, is 1 all over it."""
        self._encoder.refuse_if_far_over(text, limit)
        found = self._finder.find(text)
        allowed = [(start, end, token_id) for start, end, token_id in found if 0 not in mask[start:end]]
        if len(allowed) == len(found):
            ids = self._encoder.encode_whole(text, limit)
            if sum(token_id in self.special_ids for token_id in ids) == len(
                found
            ):  # none is an ordinary word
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
    def _finder(self) -> SpecialFinder:
        return SpecialFinder(self._pipeline)

    @cached_property
    def _plain_encoder(self) -> PlainEncoder:
        return PlainEncoder(self._pipeline, self.special_ids)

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
            data = self._spellings[token_id] = self._bytes_of(token, first=False)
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
            if all(letter in BYTE_ALPHABET for letter in token):
                return bytes(BYTE_ALPHABET[letter] for letter in token)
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
