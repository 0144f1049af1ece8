"""Stop strings in a text that comes in pieces."""

from collections.abc import Sequence


def partial_match(text: str, marks: Sequence[str]) -> int:
    """Where the longest end of `text` starts that may yet become one of `marks`."""
    first = max(len(text) - max(map(len, marks), default=0), 0)
    starts = (i for i in range(first, len(text)) if any(mark.startswith(text[i:]) for mark in marks))
    return next(starts, len(text))


class Stops:
    """Holds back only what may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, piece: str, *, is_last: bool) -> str:
        text = self._held + piece
        matches = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.found = bool(matches)
        end = min(matches, default=len(text) if is_last else partial_match(text, self._stops))
        self._held = text[end:]
        return text[:end]
