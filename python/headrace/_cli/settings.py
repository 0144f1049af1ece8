"""A flag for each of a request's settings, made from their one description."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from headrace import InputError
from headrace._cli import arguments
from headrace._generation.settings import ENGINE_SETTINGS, SETTING_NAMES, TextSettings, read_settings

_METAVARS = {"integer": "N", "number": "X", "tokens": "1,2,3", "biases": "JSON"}
_NAMES = [name for name in SETTING_NAMES if name != "n"]  # a command prints one answer


def _json_or_word(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError):
        return float(text)  # such as .5
    return arguments.words(text)


def _checked(name: str, parse: Callable[[str], object]) -> Callable[[str], object]:
    def read(text: str) -> object:
        try:
            read_settings({name: (value := parse(text))})
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return value

    return read


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(name: str, meaning: str, **how: Any) -> None:
        short = ["-n"] if name == "max_tokens" else []
        group.add_argument(*short, "--" + name.replace("_", "-"), default=None, help=meaning, **how)

    group = parser.add_argument_group("sampling (defaults come from generation_config.json)")
    for name, setting in ENGINE_SETTINGS.items():
        if setting.kind == "flag":
            add(name, setting.help, action="store_true")
        else:
            parse = arguments.ids if setting.kind == "tokens" else _json_or_word
            add(name, setting.help, type=_checked(name, parse), metavar=_METAVARS[setting.kind])

    group = parser.add_argument_group("text")
    for name, hint in get_type_hints(TextSettings, include_extras=True).items():
        meaning = hint.__metadata__[-1].description
        if hint.__origin__ in (bool, bool | None):
            add(name, meaning, action=argparse.BooleanOptionalAction)
        elif name == "stop":
            add(name, f"{meaning}; may be repeated", type=arguments.words, action="append", metavar="TEXT")
        elif name in _NAMES:
            add(name, meaning, type=_checked(name, _json_or_word), metavar="VALUE")


def given(options: argparse.Namespace) -> dict[str, Any]:
    """As keywords of LLM.stream."""
    values = {name: value for name in _NAMES if (value := getattr(options, name)) is not None}
    if "stop" in values:  # an empty one turns off the checkpoint's
        values["stop"] = list(filter(None, values["stop"]))
    return values
