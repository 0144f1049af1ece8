"""Chat templates, rendered in a sandbox to the same bytes as transformers gives."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from headrace._core import InputError
from headrace._files import present, read_text
from headrace._tokenizer import TokenizerConfig


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _find_template(folder: Path, config: TokenizerConfig) -> tuple[Path, str]:
    path = folder / "chat_template.jinja"
    if present(path):
        return path, read_text(path)
    template = config.values.get("chat_template")
    if template is None:
        raise InputError(
            f"{folder}: has no chat template, in chat_template.jinja or tokenizer_config.json; "
            "for plain completion, use `headrace run --raw` (in Python, raw=True)"
        )
    if isinstance(template, list):  # of named templates
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    if not isinstance(template, str):
        raise InputError(f'{config.path}: chat_template must be a string, or a list with one named "default"')
    return config.path, template


def _flatten(message: object, where: str) -> dict[str, Any]:
    """Templates expect content as one string: given a list of parts, they print it or drop it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'{where} must be a mapping with a "role" and a "content"')
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    elif isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"{where} has a content part that is not text")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f'{where} must have a string, or a list of text parts, as its "content"')
    return {**message, "content": content}


class ChatTemplate:
    def __init__(self, folder: Path, config: TokenizerConfig, override: Path | None = None) -> None:
        self._path, source = (override, read_text(override)) if override else _find_template(folder, config)
        if not source.strip():
            raise InputError(f"{self._path}: the chat template is empty")
        self._source = source
        self._special_tokens = config.special_tokens()
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{self._path}: line {error.lineno} of the chat template: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{self._path}: the chat template is nested too deeply") from None

    def source_for(self, has_tools: bool) -> str:
        return self._source

    def render(self, messages: Sequence[object], **given: Any) -> str:
        """The conversation, up to the start of the assistant's next turn."""
        if not messages:
            raise InputError("the list of messages is empty")
        variables = {
            **self._special_tokens,
            "messages": [_flatten(message, f"message {i}") for i, message in enumerate(messages)],
            "documents": None,
            **given,
        }
        try:
            return self._template.render(variables)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"{self._path}: the chat template failed: {error}") from None
