"""Who may ask: the API key, and the origins of browsers' pages."""

import hmac
from collections.abc import Mapping, Sequence

from headrace._server.errors import ApiError


def require_key(key: str | None, headers: Mapping[str, str]) -> None:
    """OpenAI's clients send it as a bearer token, and Anthropic's in a header of its own."""
    if key is None:
        return
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""))
    if not any(each.isascii() and hmac.compare_digest(each.strip(), key.strip()) for each in offered):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def cors_headers(allowed: Sequence[str], method: str, headers: Mapping[str, str]) -> dict[str, str]:
    if not allowed:
        return {}
    granted = {"Vary": "Origin"}
    origin = headers.get("Origin", "")
    if _is_plain(origin) and any(each.rstrip("/").lower() in ("*", origin) for each in allowed):
        granted |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "X-Request-Id"}
        if method == "OPTIONS":
            granted |= {"Access-Control-Allow-Methods": "GET, HEAD, POST", "Access-Control-Max-Age": "600"}
            if _is_plain(asked := headers.get("Access-Control-Request-Headers", "")):
                granted["Access-Control-Allow-Headers"] = asked
    return granted


def _is_plain(value: str) -> bool:
    return bool(value) and value.isascii() and value.isprintable()
