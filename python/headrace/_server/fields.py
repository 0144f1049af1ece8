"""Typed reading of a request's JSON. Null counts as absent."""

from __future__ import annotations

import json
from typing import Any, NoReturn, TypeVar

from headrace._options import MAX_INT32
from headrace._server.errors import ApiError

_Value = TypeVar("_Value", str, bool, list[Any], dict[str, Any])
_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def parse_json(text: str | bytes) -> object:
    """Raises ValueError."""
    try:
        return json.loads(text, parse_constant=_no_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class Fields:
    """An object, which remembers what has been asked of it."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(400, f"{path or 'the body'} must be an object", param=path or None)
        self._values: dict[str, Any] = value
        self._prefix = path and path + "."
        self._read: set[str] = set()

    @classmethod
    def parse(cls, body: bytes) -> Fields:
        try:
            return cls(parse_json(body))
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    def refuse(self, key: str, objection: str) -> NoReturn:
        name = self._prefix + key[:100]
        raise ApiError(400, f"{name} {objection}", param=name)

    def any(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key)

    def get(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.any(key)
        if value is not None and not isinstance(value, kind):
            self.refuse(key, f"must be {_NAMES[kind]}")
        return value

    def need(self, key: str, kind: type[_Value]) -> _Value:
        value = self.get(key, kind)
        return self.refuse(key, "is required") if value is None else value

    def integer(self, key: str, least: int, most: int = MAX_INT32) -> int | None:
        value: int | None = self.any(key)
        if value is not None and not (type(value) is int and least <= value <= most):
            self.refuse(key, f"must be an integer from {least} to {most}")
        return value

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self.any(key)
        if value is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most:
            self.refuse(key, f"must be a number from {least:g} to {most:g}")
        return float(value)

    def inner(self, key: str) -> Fields:
        return Fields(self.get(key, dict) or {}, self._prefix + key)

    def each(self, key: str) -> list[Fields]:
        items = self.get(key, list) or []
        return [Fields(item, f"{self._prefix}{key}[{i}]") for i, item in enumerate(items)]

    def unread(self) -> dict[str, Any]:
        return {
            key: value for key, value in self._values.items() if key not in self._read and value is not None
        }

    def refuse_unread(self) -> None:
        for key in self.unread():
            self.refuse(key, "is not supported")
