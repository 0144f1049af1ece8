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
MAX_REGEX_SIZE = 20_000
MAX_REGEXES_SIZE = 60_000
MAX_GROUPS = 2_000  # and quantifiers, in one regex or terminal
MAX_GRAMMAR_REPEATS = 500
MAX_GRAMMAR_CHARACTERS = 65_536
MAX_GRAMMAR_SYMBOLS = 150_000  # once it is compiled

# A regex's size is its length, with more for what is slow to compile.
_REGEX_OVERHEAD = 20
_WORD_CLASS, _UNICODE_CLASS, _FOLDED_CLASS = 20, 100, 500
_MAY_IGNORE_CASE = re.compile(r"\(\?[a-zA-Z]*[ix]")  # after x, a flag may hide behind blanks and comments


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"{what} is over the limit of {limit:,}")


def groups_in(regex: str) -> int:
    return sum(map(regex.count, "(?*{"))


def check_groups(count: int, what: str) -> None:
    """The time and memory for a run of parts that may be empty grow with the square of its length."""
    check(count, MAX_GROUPS, f"the number of groups and quantifiers in {what}")


class Budget:
    """Adds up the sizes of all the schemas, regexes and choices of a request."""

    def __init__(self) -> None:
        self._nodes = self._characters = self._expansion = self._regex_size = 0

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
        size = _REGEX_OVERHEAD + len(regex)
        if size <= MAX_REGEX_SIZE:
            unicode_classes = regex.lower().count(r"\p")
            size += _WORD_CLASS * regex.lower().count(r"\w") + _UNICODE_CLASS * unicode_classes
            if _MAY_IGNORE_CASE.search(regex):
                size += _FOLDED_CLASS * (regex.count("[") + unicode_classes)
        check(size, MAX_REGEX_SIZE, "the size of a regex")
        check_groups(groups_in(regex), "a regex")
        self._regex_size += size
        check(self._regex_size, MAX_REGEXES_SIZE, "the size of all regexes")
