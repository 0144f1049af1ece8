"""Text that arrives in pieces, read by generators that yield whenever they need more of it."""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")

# Tells whether a piece of text needs the reader's attention.
Watch: TypeAlias = Callable[[str], object]
# Yields None, or a Watch if it holds nothing back and would only pass on text that the Watch lets by.
Reader: TypeAlias = Generator[Watch | None, None, _T]
Write: TypeAlias = Callable[[str], object]

SPECIAL = "\ud800"  # stands for each character of a special token; no decoded text has a lone surrogate
_BLANKS = re.compile(r"\s*")
_MAX_TRIMMED = 32  # bounds what is held back, and so the work for each token


@lru_cache
def _searches(markers: tuple[str, ...], trims: bool) -> tuple[re.Pattern[str], Watch]:
    """The pattern finds a whole marker as its group, or else an ending that may yet become one."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = "|".join({re.escape(marker[:i]) for marker in markers for i in range(len(marker))})
    blanks = rf"\s{{0,{_MAX_TRIMMED}}}" if trims else ""
    watched = {re.escape(marker[0]) for marker in markers} | {r"(?<!\S)\Z" if trims else r"\A\Z"}
    return re.compile(rf"{blanks}(?:({whole})|(?:{starts})\Z)"), re.compile("|".join(watched)).search


class Source:
    """Markers match special tokens and ordinary text alike, but only ordinary text is ever taken out."""

    def __init__(self) -> None:
        self._text = ""
        self._plain = ""  # the same, with SPECIAL in the place of special tokens
        self._at = 0
        self._is_pinned = False
        self.has_ended = False
        self.is_truncated = False

    def feed(self, text: str, special: bool) -> None:
        plain = SPECIAL * len(text) if special else text
        if self._is_pinned:
            self._text += text
            self._plain += plain
        else:
            self._text = self._text[self._at :] + text
            self._plain = self._plain[self._at :] + plain
            self._at = 0

    def attempt(self, reader: Reader[_T], *, keeps: bool = True) -> Reader[_T]:
        """Runs `reader`, and gives back what it read unless it `keeps` that and its result is true."""
        start, was_pinned, self._is_pinned = self._at, self._is_pinned, True
        result = yield from reader
        self._is_pinned = was_pinned
        if not (result and keeps):
            self._at = start
        return result

    def take(self, length: int) -> str:
        taken = self._plain[self._at : self._at + length]
        self._at += len(taken)
        return taken.replace(SPECIAL, "")

    def peek(self, length: int = 1) -> Reader[str]:
        """The next characters, or fewer at the end."""
        while len(self._text) < self._at + length and not self.has_ended:
            yield None
        return self._plain[self._at : self._at + length]

    def span(self, characters: re.Pattern[str], write: Write | None = None) -> Reader[str]:
        """Takes a run that matches `[...]*`, and peeks at the character after it."""
        while True:
            run = characters.match(self._plain, self._at)
            assert run is not None
            self._at = run.end()
            if write and run[0]:
                write(run[0])
            if self._at < len(self._plain) or self.has_ended:
                return self._plain[self._at : self._at + 1]
            yield None

    def skip_blanks(self) -> Reader[str]:
        return self.span(_BLANKS)

    def accept(self, *options: str) -> Reader[str]:
        """Takes the longest of `options` that comes next, or nothing."""
        longest = max(map(len, options))
        while True:
            ahead = self._text[self._at : self._at + longest]
            if self.has_ended or not any(o != ahead and o.startswith(ahead) for o in options):
                found = max((o for o in options if ahead.startswith(o)), key=len, default="")
                self._at += len(found)
                return found
            yield None

    def phrase(self, *parts: str) -> Reader[bool]:
        """Takes the words of `parts`, with any whitespace before each. If one is missing, takes nothing."""
        return self.attempt(self._words(" ".join(parts).split()))

    def _words(self, words: list[str]) -> Reader[bool]:
        for word in words:
            yield from self.skip_blanks()
            if not (yield from self.accept(word)):
                return False
        return True

    def closing(self, *words: str) -> Reader[bool]:
        """Like `phrase`, but the end of the text may cut the words off."""
        return self.attempt(self._closing(words))

    def _closing(self, words: Collection[str]) -> Reader[bool]:
        for word in words:
            yield from self.skip_blanks()
            if not (yield from self.accept(word)):
                is_cut_off = self.has_ended and word.startswith(self._text[self._at :])
                self._at = len(self._text)
                return is_cut_off
        return True

    def comes_next(self, words: Collection[str]) -> Reader[bool]:
        """Like `closing`, but takes nothing."""
        return self.attempt(self._closing(words), keeps=False)

    def until(
        self, markers: Collection[str], write: Write, *, trims: bool = False, is_verbatim: bool = False
    ) -> Reader[str]:
        """Passes text to `write` up to the first marker, and returns that marker without taking it.

        At the end it returns "", and leaves what could have become a marker. With `trims`, it also leaves
        the whitespace before a marker. `is_verbatim` says that `write` only passes text on.
        """
        pattern, watch = _searches(tuple(markers), trims)
        while True:
            found = pattern.search(self._text, self._at)
            assert found is not None
            if text := self.take(found.start() - self._at):
                write(text)
            if found[1] or self.has_ended:
                return found[1] or ""
            yield watch if is_verbatim and not found[0] else None

    def rest(self) -> str:
        return self.take(len(self._text))
