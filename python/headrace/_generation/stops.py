"""Stop strings in a text that comes in pieces."""

from collections.abc import Sequence

Span = tuple[str, bool]  # a token's text or a part of it, and whether that is a special token's spelling


class StopStrings:
    """Those of a request, which its choices share."""

    def __init__(self, stops: Sequence[str], *, are_kept: bool) -> None:
        self.stops = stops
        self.are_kept = are_kept
        self.prefixes = {stop[:end] for stop in stops for end in range(1, len(stop))}


class Stops:
    """Holds back only what may be the start of a stop string.

    A stop string may spell a special token, and it may span one that the answer's text leaves out.
    """

    def __init__(self, strings: StopStrings) -> None:
        self._strings = strings
        self._held: list[Span] = []
        self.found: str | None = None

    def push(self, spans: list[Span], *, is_last: bool) -> list[Span]:
        self._held += spans
        strings, views = self._strings, self._views()
        matches = [
            (places[at], places[at + len(stop) - 1] + 1, stop)
            for text, places in views
            for stop in strings.stops
            if (at := text.find(stop)) >= 0
        ]
        if matches:
            start, end, self.found = min(matches)
            return self._release(end if strings.are_kept else start)
        starts = [
            places[at] for text, places in views for at in range(len(text)) if text[at:] in strings.prefixes
        ]
        return self._release(min(starts) if starts and not is_last else len(views[0][0]))

    def _views(self) -> list[tuple[str, Sequence[int]]]:
        """The held text with special tokens, and without. With each go its letters' places in the first."""
        spelt = "".join(text for text, _ in self._held)
        views: list[tuple[str, Sequence[int]]] = [(spelt, range(len(spelt)))]
        if any(special for _, special in self._held):
            is_hidden = [special for text, special in self._held for _ in text]
            places = [place for place, hidden in enumerate(is_hidden) if not hidden]
            views.append(("".join(spelt[place] for place in places), places))
        return views

    def _release(self, length: int) -> list[Span]:
        """A special token goes whole or not at all."""
        released = []
        while length:
            text, special = self._held[0]
            if len(text) > length:
                if not special:
                    released.append((text[:length], False))
                    self._held[0] = (text[length:], False)
                break
            released.append(self._held.pop(0))
            length -= len(text)
        return released
