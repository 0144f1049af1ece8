"""The most that one request's constraints may ask for. docs/tools.md lists the same figures.

llguidance has limits of its own for the lexer and the parser, but none for the steps before them. There it
recurses over its input and multiplies out intersections, until the stack or the memory is gone.
"""

import re

from headrace._core import InputError

MAX_TOOLS = 512
MAX_NAME_CHARACTERS = 256  # of a tool
MAX_XML_PARAMETERS = 256  # of a tool
MAX_DEPTH = 100
MAX_NODES = 20_000  # subschemas, constants and choices
MAX_CHARACTERS = 250_000  # of names, constants and choices
MAX_EXPANSION = 1_000_000  # in subschemas that llguidance copies or compares
MAX_REGEX_CHARACTERS = 20_000
MAX_GRAMMAR_CHARACTERS = 65_536

_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_CLASS = re.compile(r"\[|\\[pP]")
_FOLDED_CLASS_CHARACTERS = 200  # folding the case of a wide class takes milliseconds


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"{what} is over the limit of {limit:,}")


class Budget:
    """Adds up the sizes of all the schemas, regexes and choices of a request."""

    def __init__(self) -> None:
        self._nodes = self._characters = self._expansion = self._regex_characters = 0

    def add_nodes(self, count: int) -> None:
        self._nodes += count
        check(self._nodes, MAX_NODES, "the number of subschemas, constants and choices")

    def add_text(self, text: str) -> None:
        self._characters += len(text)
        check(self._characters, MAX_CHARACTERS, "the length of all names, constants and choices")

    def add_expansion(self, count: int) -> None:
        self._expansion += count
        check(
            self._expansion, MAX_EXPANSION, "the size of the schemas with their combinations multiplied out"
        )

    def add_regex(self, regex: str) -> None:
        self._regex_characters += len(regex)
        if len(regex) <= MAX_REGEX_CHARACTERS and _IGNORES_CASE.search(regex):
            self._regex_characters += _FOLDED_CLASS_CHARACTERS * len(_CLASS.findall(regex))
        check(self._regex_characters, MAX_REGEX_CHARACTERS, "the size of all regexes")
