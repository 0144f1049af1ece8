"""Keeping control characters in paths and names from acting on a terminal or a log."""


def printable(text: str, *, keep: str = "\n") -> str:
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text
    )
