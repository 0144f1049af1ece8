"""A request's settings, for every interface: flags, keywords and the fields of a body are all read here.

src/checkpoint/settings.h describes those that act on tokens. Those that act on text are below.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct

from headrace import _core
from headrace._core import InputError

Json = dict[str, Any]

MOST_CHOICES = 128
_MOST_STOPS, _LONGEST_STOP = 16, 256
_MAX_INT32, _MAX_UINT64 = 2**31 - 1, 2**64 - 1

_Shape = TypeVar("_Shape")


class FieldError(InputError):
    """One that names the setting, or the field of a body, that is at fault."""

    field: str | None = None


def refuse(field: str, objection: str) -> NoReturn:
    error = FieldError(f"{field[:200]} {objection}")
    error.field = field[:200]
    raise error


def convert(value: object, shape: type[_Shape], field: str = "") -> _Shape:
    """Checks `value`, which stands at `field`. As in vLLM, 2.0 passes for 2."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        objection, _, path = str(error).partition(" - at `")
        field += path.removesuffix("`").rpartition("$")[2]
        if match := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", objection, re.S):
            verdict = "is required" if match[1] == "missing required" else "is not supported"
            refuse(f"{field}.{match[2]}".lstrip("."), verdict)
        refuse(field.lstrip(".") or "the request", f"is not valid: {objection[:200]}")


@dataclass(frozen=True)
class EngineSetting:
    name: str
    kind: Literal["flag", "integer", "number", "tokens", "biases"]
    least: float
    most: float
    help: str

    def read(self, value: object) -> object:
        """In the form that GenerateOptions takes."""
        match self.kind:
            case "flag":
                return convert(value, bool, self.name)
            case "integer":
                return self._integer(value, int(self.least), int(min(self.most, _MAX_UINT64)))
            case "number":
                return self._number(value)
            case "tokens":
                if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
                    refuse(self.name, "must be a list of token ids")
                return [self._integer(token, 0, _MAX_INT32) for token in value]
            case "biases":
                if not isinstance(value, Mapping):
                    refuse(self.name, "must map token ids to numbers")
                return [(self._token_key(token), self._number(bias)) for token, bias in value.items()]

    def _integer(self, value: Any, least: int, most: int) -> int:
        is_whole = isinstance(value, int | Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not is_whole or not least <= value <= most:
            refuse(self.name, f"takes an integer from {least} to {most}, not {value!r:.60}")
        return int(value)

    def _number(self, value: Any) -> float:
        is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
        if not (is_number and self.least <= value <= self.most and math.isfinite(value)):
            refuse(self.name, f"takes a number from {self.least:g} to {self.most:g}, not {value!r:.60}")
        return float(value)

    def _token_key(self, key: object) -> int:
        """JSON's keys are strings."""
        is_numeral = isinstance(key, str) and key.isdecimal() and len(key) <= len(str(_MAX_INT32))
        return self._integer(int(str(key)) if is_numeral else key, 0, _MAX_INT32)


ENGINE_SETTINGS = {row[0]: EngineSetting(*row) for row in _core.settings}


class JsonSchema(Struct):
    schema: Json
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class _Name(Struct):
    name: str


class NamedTool(Struct):
    function: _Name
    type: Literal["function"] = "function"


_Stop = Annotated[str, Meta(max_length=_LONGEST_STOP)]


def _about(description: str) -> Meta:
    return Meta(description=description)


class TextSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES), _about("answers to each prompt")] = 1
    stop: Annotated[
        _Stop | Annotated[list[_Stop], Meta(max_length=_MOST_STOPS)] | None,
        _about("a string that ends an answer"),
    ] = None
    include_stop_str_in_output: Annotated[bool, _about("keep that string in the answer")] = False
    skip_special_tokens: Annotated[bool, _about("leave special tokens out of the answer")] = True
    add_special_tokens: Annotated[bool, _about("let the tokenizer start a raw prompt with its token")] = True
    think: Annotated[bool | None, _about("turn a thinking mode on or off (default: the template's)")] = None
    reasoning_effort: Annotated[str | None, _about("for the chat template; none is as --no-think")] = None
    chat_template_kwargs: Annotated[Json | None, _about("variables for the chat template")] = None
    add_generation_prompt: Annotated[bool | None, _about("open the assistant's next turn")] = None
    continue_final_message: Annotated[bool, _about("go on from the last message's own words")] = False
    tools: Annotated[list[Json] | None, _about("functions that the model may call, in OpenAI's shape")] = None
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool, _about("auto, none, required or a function")
    ] = "auto"
    parallel_tool_calls: Annotated[bool, _about("allow several calls in an answer")] = True
    response_format: Annotated[ResponseFormat | None, _about("JSON output, in OpenAI's shape")] = None
    structured_outputs: Annotated[
        StructuredOutputs | None, _about("one of json, json_object, regex, choice and grammar")
    ] = None


SETTING_NAMES = (*ENGINE_SETTINGS, *TextSettings.__struct_fields__)


@dataclass(frozen=True)
class Settings:
    engine: _core.GenerateOptions
    text: TextSettings


def read_settings(values: Mapping[str, object]) -> Settings:
    """None counts as absent."""
    engine, rest = _core.GenerateOptions(), {}
    for name, value in values.items():
        if value is None:
            continue
        if name in ENGINE_SETTINGS:
            setattr(engine, name, ENGINE_SETTINGS[name].read(value))
        else:
            rest[name] = value
    text = convert(rest, TextSettings)
    if isinstance(text.stop, list) and "" in text.stop:
        refuse("stop", "has an empty string")
    return Settings(engine, text)
