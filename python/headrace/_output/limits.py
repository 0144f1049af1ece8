"""The most that a request's constraints may ask for. docs/tools.md lists the same figures."""

from headrace._core import InputError

MAX_DEPTH = 128
MAX_SUBSCHEMAS = 20_000


def check_depth(depth: int, what: str) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep")


class Budget:
    """What is left for the schemas of one request together."""

    def __init__(self) -> None:
        self._subschemas = 0

    def spend_subschemas(self, count: int) -> None:
        self._subschemas += count
        if self._subschemas > MAX_SUBSCHEMAS:
            raise InputError(f"the request's schemas have more than {MAX_SUBSCHEMAS:,} subschemas")


def check_tools(names: object) -> None:
    pass
