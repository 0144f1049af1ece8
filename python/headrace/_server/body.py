"""Reading a request's JSON. A null counts as absent."""

from codecs import BOM_UTF8
from typing import TypeVar

import msgspec

from headrace._generation.settings import Json, Settings, convert, read_settings
from headrace._server.errors import ApiError

_Fields = TypeVar("_Fields", bound=msgspec.Struct)

# These change no answer.
_IGNORED = {
    "cache_control",
    "client_metadata",
    "guided_decoding_backend",
    "inference_geo",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Nor do these, with the values that clients send by default.
_NEUTRAL: Json = {
    "background": False,
    "bad_words": [],
    "best_of": 1,
    "documents": [],
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "length_penalty": 1,
    "mm_processor_kwargs": {},
    "modalities": ["text"],
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "typical_p": 1,
    "use_beam_search": False,
    "vllm_xargs": {},
}


class Body:
    """A route takes its own fields. What is left are the settings."""

    def __init__(self, data: bytes) -> None:
        try:
            values = msgspec.json.decode(data.removeprefix(BOM_UTF8))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ApiError(400, "the body must be an object")
        self._values: Json = {key: value for key, value in values.items() if value is not None}

    def take(self, shape: type[_Fields]) -> _Fields:
        own = {key: self._values.pop(key) for key in shape.__struct_fields__ if key in self._values}
        return convert(own, shape)

    def settings(self, **translated: object) -> Settings:
        """`translated` are those that the route's API spells in its own way."""
        values = {
            key: value
            for key, value in self._values.items()
            if key not in _IGNORED and value != _NEUTRAL.get(key)
        }
        # vLLM's spellings.
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if type(seed := values.get("seed")) is int and -(2**63) <= seed < 0:
            values["seed"] = seed + 2**64
        for kind in ("json", "regex", "choice", "grammar"):
            if (guided := values.pop(f"guided_{kind}", None)) is not None:
                given = convert(values.get("structured_outputs", {}), Json, "structured_outputs")
                values["structured_outputs"] = given | {kind: guided}
        return read_settings(values | {key: value for key, value in translated.items() if value is not None})
