"""Lower bounds on a text's number of tokens, which refuse an oversized prompt before it is tokenised whole.

Tokenising takes about a second and 200 MB for every few megabytes, and cannot be interrupted. Each bound
here walks the text in windows, and yields what each window adds, so the caller stops once it has enough.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from headrace._core import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FIRST_WINDOW_CHARS = 1 << 13
_WINDOW_CHARS = 1 << 17
_NORMALIZED_CHARS = 1 << 15
_CUT_TOKENS = 32  # more than cutting a text in two adds to its tokens, by undoing merges near the cut
_SPACES = re.compile(r"\s*")


class ContextError(InputError):
    """The prompt has at least `tokens` tokens, which is more than `limit`."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens = tokens
        self.limit = limit

    def __str__(self) -> str:
        return f"the prompt has at least {self.tokens} tokens, and the context has room for {self.limit}"


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise InputError(f"the prompt is not valid UTF-8: it has the lone surrogate U+{code:04X}") from None


def _windows(text: str) -> Iterator[tuple[int, int]]:
    start, size = 0, FIRST_WINDOW_CHARS
    while start < len(text):
        yield start, min(start + size, len(text))
        start, size = start + size, min(2 * size, _WINDOW_CHARS)


def bound_by_tokenising(text: str, count: Callable[[str], int], longest_added: int) -> Iterator[int]:
    """Holds for any tokenizer, and is close to the true number.

    An added token with lstrip or rstrip swallows any amount of white space. So each window is counted
    with the nearest other characters on either side, and their tokens are taken off again.
    """
    before = ""
    next_word = 0
    for start, end in _windows(text):
        window = text[start:end]
        next_word = max(next_word, end)
        while (match := _SPACES.match(text, next_word, next_word + _WINDOW_CHARS)) and match[0]:
            next_word = match.end()
        after = text[next_word : next_word + longest_added]
        yield max(0, count(before + window + after) - len(to_utf8(before + after)) - _CUT_TOKENS)
        before = (before + window).rstrip()[-longest_added:]


class PrefixTable:
    """A looser bound at a hundredth of the cost, for a tokenizer whose tokens spell out the text's bytes.

    A token reaches no further than the longest in the vocabulary that starts with the same 4 or 8 bytes.
    The bound is the fewest such hops that cross the text. Hash collisions only lengthen a hop.
    """

    _HASH_BITS = 20

    def __init__(self, tokens: Iterable[bytes], normalize: Callable[[str], str], dropped: bytes) -> None:
        """`dropped` are the bytes that the tokenizer leaves out, for want of a token."""
        import numpy as np  # slow to import

        self._normalize = normalize
        self._dropped = dropped
        heads, lengths = bytearray(), []
        for token in tokens:
            heads += token[:8].ljust(8, b"\0")
            lengths.append(len(token))
        self._longest = max(lengths)
        words, sizes = np.frombuffer(heads, "<u8"), np.array(lengths, np.int32)
        self._reach = np.full(1 << self._HASH_BITS, 3, np.int32)  # a shorter token may start anywhere
        keys = np.where(sizes < 8, words & 0xFFFFFFFF, words)
        np.maximum.at(self._reach, self._hash(keys), sizes)

    def _hash(self, words: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (words * 0x9E3779B97F4A7C15 >> 64 - self._HASH_BITS).view("<i8")

    def bound(self, text: str) -> Iterator[int]:
        import numpy as np

        for start, end in _windows(text):
            window = text[start:end]
            if not window.isascii():
                to_utf8(window)
                # In pieces, since the library holds the interpreter lock meanwhile.
                pieces = (window[i : i + _NORMALIZED_CHARS] for i in range(0, len(window), _NORMALIZED_CHARS))
                window = "".join(map(self._normalize, pieces)).replace("▁", " ")
            data = window.encode().translate(None, self._dropped)
            size = len(data)
            words = np.ndarray(size, "<u8", data + bytes(8), strides=(1,)).copy()
            reach = np.maximum(self._reach[self._hash(words)], self._reach[self._hash(words & 0xFFFFFFFF)])
            furthest = np.maximum.accumulate(reach + np.arange(size, dtype=np.int32)).data
            position = hops = 0
            while position < size:
                position = furthest[position]
                hops += 1
            yield max(0, hops - self._longest // 3 - _CUT_TOKENS)  # the window may start inside a token
