"""Streams Qwen's `<parameter=NAME>` elements as a JSON object. Only the schema tells "1" from 1."""

import json
import re
from typing import NoReturn

from headrace._output.json_reader import LITERALS, escaped, quoted, read_json
from headrace._output.parameters import Parameters, Value, type_of
from headrace._output.source import SPECIAL, Reader, Source, Write

OPENING, CLOSING, END = "<parameter=", "</parameter>", "</function>"
# What can end a value. Models sometimes leave out CLOSING.
VALUE_ENDS = (f"\n{CLOSING}", CLOSING, f"\n{OPENING}", f"\n{END}")

_NAME = re.compile(rf"[^>\n{SPECIAL}]*")
_FIRST_CHARACTERS = {
    "object": "{",
    "array": "[",
    "boolean": "tfTF",
    "null": "nN",
    "integer": "-0123456789",
    "number": "-0123456789",
}


def read_xml(source: Source, write: Write, parameters: Parameters, *, is_enforced: bool) -> Reader[bool]:
    """Reads up to `</function>`, and returns whether the arguments were complete."""
    write("{")
    separator = ""
    while (yield from source.phrase(OPENING)):
        parts: list[str] = []
        if not (yield from source.span(_NAME, parts.append)):
            return False
        name = "".join(parts)
        yield from source.accept(">", ">\n")
        write(f"{separator}{quoted(name)}: ")
        separator = ", "
        if not (yield from _value(source, write, parameters, parameters.value(name), is_enforced)):
            return False
    if source.is_truncated and not (yield from source.phrase(END)):
        return False
    write("}")
    return True


def _value(
    source: Source, write: Write, parameters: Parameters, value: Value, is_enforced: bool
) -> Reader[bool]:
    may_be_text = "string" in value.types and not (is_enforced and value.texts is None)
    ahead = yield from (source.peek() if may_be_text else source.skip_blanks())
    if not may_be_text and ahead in ("{", "[", '"'):
        return (yield from read_json(source, write)) and (yield from _text(source, len, parameters))

    if may_be_text and not any(ahead in _FIRST_CHARACTERS.get(name, "") for name in value.types):
        write('"')
        is_complete = yield from _text(source, lambda text: write(escaped(text)), parameters)
        write('"' * is_complete)
        return is_complete

    parts: list[str] = []
    if is_complete := (yield from _text(source, parts.append, parameters)):
        write(_typed("".join(parts), value.types if may_be_text else None))
    return is_complete


def _text(source: Source, write: Write, parameters: Parameters) -> Reader[bool]:
    while marker := (yield from source.until(VALUE_ENDS, write)):
        if (yield from source.attempt(_ends_value(source, marker, parameters))):
            return True
        write(source.take(len(marker)))
    rest = source.rest()
    if not rest.startswith(("\n", "</")):  # otherwise it is a closing tag that was cut off
        write(rest)
    return not source.is_truncated


def _ends_value(source: Source, marker: str, parameters: Parameters) -> Reader[bool]:
    """A marker is part of the value unless the rest of the call follows it."""
    if marker.endswith(CLOSING):
        source.take(len(marker))
        following = [[OPENING], [END], ["</tool_call>"]]
    else:
        following = [[END, "</tool_call>"], *([f"{OPENING}{name}>"] for name in parameters.names)]
    for words in following:
        if (yield from source.comes_next(words)):
            return True
    return False


def _typed(text: str, types: frozenset[str] | None) -> str:
    """`text` as JSON if it spells a value of one of `types`, or of any type, and otherwise as a string."""
    spelling = LITERALS.get(text.strip(), text.strip())
    try:
        found = type_of(json.loads(spelling, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return quoted(text)
    return spelling if types is None or found in types - {"string"} else quoted(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
