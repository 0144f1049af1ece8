"""A request and its response, in terms that belong to no web framework."""

import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from dataclasses import dataclass, field

import msgspec

_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

JSON_TYPE = {"Content-Type": "application/json"}


@dataclass
class Exchange:
    """It gathers what the log says of a request. That is never its text, or a key."""

    method: str
    path: str
    headers: Mapping[str, str]  # which ignore case
    body: AsyncIterable[bytes]
    arrival: float = field(default_factory=time.monotonic)
    id: str = field(init=False)
    route: str = "-"  # the path, if it is one of ours
    status: int = 499  # as nginx logs a client that left before its response
    figures: dict[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = self.headers.get("X-Request-Id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else os.urandom(16).hex()


@dataclass
class Response:
    body: bytes | AsyncGenerator[bytes, None]
    status: int = 200
    headers: dict[str, str] = field(default_factory=JSON_TYPE.copy)


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status)
