"""vLLM's /tokenize and /detokenize."""

import msgspec

from headrace._generation.model import Chat, Model, Prompt
from headrace._generation.settings import Json, Settings, refuse
from headrace._server.body import Body
from headrace._text import ContextError

_MOST_TOKENS = (
    1 << 18
)  # or the context, if that is longer. Clients count prompts to learn that they do not fit


class _Tokenize(msgspec.Struct):
    prompt: str | None = None
    messages: list[Json] | None = None
    return_token_strs: bool = False


class _Detokenize(msgspec.Struct):
    tokens: list[int]


def count_prompt(model: Model, prompt: Prompt, settings: Settings) -> list[int]:
    try:
        return model.encode(prompt, settings.text, _limit(model))[0]
    except ContextError as error:
        refuse("the prompt", f"has more than {error.limit} tokens, which is the most that are counted")


def tokenize(body: Body, model: Model) -> Json:
    fields = body.take(_Tokenize)
    if (fields.prompt is None) == (fields.messages is None):
        refuse("prompt", "or messages is required, and not both")
    prompt = Chat(fields.messages or []) if fields.prompt is None else fields.prompt
    ids = count_prompt(model, prompt, body.settings())
    spellings = list(map(model.text.tokenizer.token, ids)) if fields.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": model.info.max_context,
        "tokens": ids,
        "token_strs": spellings,
    }


def detokenize(body: Body, model: Model) -> Json:
    tokens = body.take(_Detokenize).tokens
    if len(tokens) > _limit(model) or not all(0 <= token < model.info.vocab_size for token in tokens):
        refuse("tokens", f"must be up to {_limit(model)} ids from 0 to {model.info.vocab_size - 1}")
    return {"prompt": model.text.tokenizer.decode(tokens, skip_special_tokens=False)}


def _limit(model: Model) -> int:
    return max(model.info.max_context, _MOST_TOKENS)
