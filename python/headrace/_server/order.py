"""A request for completions, checked and put in the engine's terms."""

import re
from dataclasses import dataclass

from headrace import _core
from headrace._options import MAX_UINT64
from headrace._server.chat import read_chat
from headrace._server.errors import ApiError
from headrace._server.fields import Fields
from headrace._server.guide import json_grammar
from headrace._server.tools import Tools
from headrace._text import Text

MOST_CHOICES = 128
_MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS = 16, 256, 20
_COMPLETION_TOKENS = 16  # OpenAI's default

# These change no answer.
_IGNORED = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# Nor do these, with the values that clients send by default.
_NEUTRAL = {
    "min_p": 0,
    "min_tokens": 0,
    "typical_p": 1,
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "functions": [],
    "echo": False,
}


@dataclass(kw_only=True)
class Order:
    is_chat: bool
    prompts: list[list[int]]
    n: int
    options: _core.GenerateOptions
    shaping: _core.Shaping
    stops: list[str]
    tools: Tools | None
    grammar: str | None
    echoes: list[str]  # for each prompt, what its answers start with
    streams: bool
    streams_usage: bool


def read_order(body: Fields, text: Text, context: int, *, is_chat: bool) -> Order:
    """It may be slow, since it runs the template and the tokenizer."""
    chat = read_chat(body, text) if is_chat else None
    given = [chat.prompt] if chat else _prompts(body)
    prompts = [_encode(prompt, text, context, is_chat) for prompt in given]
    streaming = body.inner("stream_options")
    echoes = not is_chat and body.get("echo", bool)
    order = Order(
        is_chat=is_chat,
        prompts=prompts,
        n=body.integer("n", 1, MOST_CHOICES) or 1,
        options=_options(body, is_chat),
        shaping=_shaping(body, is_chat),
        stops=_stops(body),
        tools=chat.tools if chat else None,
        grammar=_grammar(body),
        echoes=[_spelt(prompt, text) if echoes else "" for prompt in given],
        streams=bool(body.get("stream", bool)),
        streams_usage=bool(streaming.get("include_usage", bool)),
    )
    if chat and chat.tools:
        if order.grammar and not chat.grammar:
            body.refuse("response_format", 'cannot go with tools while tool_choice is "auto"')
        order.grammar = chat.grammar  # an answer that must be a call has no content to give a format
    order.shaping.guided = order.grammar is not None

    if order.grammar and order.options.ignore_eos:
        body.refuse("ignore_eos", "cannot go with a schema")
    if echoes and order.shaping.logprobs is not None:
        body.refuse("echo", "cannot go with logprobs, since a prompt's are not computed")
    if order.stops and not text.has_tokenizer:
        body.refuse("stop", "needs a tokenizer, and the model has none")
    if order.n * len(order.prompts) > MOST_CHOICES:
        body.refuse("n", f"times the number of prompts must be at most {MOST_CHOICES}")
    for key, value in body.unread().items():
        if key not in _IGNORED and value != _NEUTRAL.get(key):
            body.refuse(key, "is not supported")
    return order


def _prompts(body: Fields) -> list[str | list[int]]:
    given = body.any("prompt")
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[str | list[int]] = given if is_several else [given]
    if len(prompts) > MOST_CHOICES:
        body.refuse("prompt", f"must have at most {MOST_CHOICES} prompts")
    for prompt in prompts:
        if not (
            isinstance(prompt, str) or (isinstance(prompt, list) and all(type(i) is int for i in prompt))
        ):
            body.refuse("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


def _encode(prompt: str | list[int], text: Text, context: int, is_chat: bool) -> list[int]:
    if isinstance(prompt, list):
        ids = text.encode(prompt[:context], raw=True, think=True)[0]
        count = len(prompt)
    elif (count := len(prompt) // text.tokenizer.longest_token) < context:  # or else it is not worth encoding
        ids = text.tokenizer.encode(prompt, add_special_tokens=not is_chat)  # a template writes its own
        count = len(ids)
    if count >= context:
        message = f"the prompt has at least {count} tokens, which leaves no room in the context of {context}"
        raise ApiError(
            400, message, param="messages" if is_chat else "prompt", code="context_length_exceeded"
        )
    return ids


def _spelt(prompt: str | list[int], text: Text) -> str:
    return prompt if isinstance(prompt, str) else text.tokenizer.detokenizer().push(prompt)


def _options(body: Fields, is_chat: bool) -> _core.GenerateOptions:
    options = _core.GenerateOptions()
    limits = [limit for key in ("max_tokens", "max_completion_tokens") if (limit := body.integer(key, 1))]
    options.max_tokens = min(limits, default=None if is_chat else _COMPLETION_TOKENS)
    options.temperature = body.number("temperature", 0, 2)
    options.top_p = body.number("top_p", 0, 1)
    if (top_k := body.integer("top_k", -1)) is not None:
        options.top_k = max(top_k, 0)
    if (seed := body.integer("seed", -(2**63), MAX_UINT64)) is not None:
        options.seed = seed & MAX_UINT64
    options.ignore_eos = bool(body.get("ignore_eos", bool))
    return options


def _shaping(body: Fields, is_chat: bool) -> _core.Shaping:
    shaping = _core.Shaping()
    shaping.presence_penalty = body.number("presence_penalty", -2, 2) or 0
    shaping.frequency_penalty = body.number("frequency_penalty", -2, 2) or 0
    shaping.repetition_penalty = body.number("repetition_penalty", 0.01, 100) or 1
    bias = body.inner("logit_bias")
    if not all(re.fullmatch(r"[0-9]{1,9}", token) for token in bias.unread()):
        body.refuse("logit_bias", "must have token ids as its keys")
    shaping.bias = {int(token): bias.number(token, -100, 100) or 0 for token in bias.unread()}

    if body.any("logprobs") is False and not is_chat:
        return shaping
    likeliest = body.integer("top_logprobs" if is_chat else "logprobs", 0, _MOST_LOGPROBS)
    if not is_chat:
        shaping.logprobs = likeliest
    elif body.get("logprobs", bool):
        shaping.logprobs = likeliest or 0
    elif likeliest:
        body.refuse("top_logprobs", "needs logprobs to be true")
    return shaping


def _stops(body: Fields) -> list[str]:
    given = body.any("stop")
    stops = [] if given in (None, "") else given if isinstance(given, list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops):
        body.refuse(
            "stop", f"must be a string of 1 to {_LONGEST_STOP} characters, or up to {_MOST_STOPS} such"
        )
    return stops


def _grammar(body: Fields) -> str | None:
    if body.any("response_format") is None:
        return None
    wanted = body.inner("response_format")
    kind = wanted.need("type", str)
    if kind not in ("text", "json_object", "json_schema"):
        wanted.refuse("type", 'must be "text", "json_object" or "json_schema"')
    schema = wanted.inner("json_schema").need("schema", dict) if kind == "json_schema" else {"type": "object"}
    wanted.refuse_unread()
    return None if kind == "text" else json_grammar(schema)
