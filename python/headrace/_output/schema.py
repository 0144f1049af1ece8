"""Rewrites a request's JSON schema into one that llguidance can compile safely.

llguidance recurses over a schema and multiplies out its intersections, with no bound that keeps it from
overflowing the stack or filling memory. What passes through here is bounded by `limits`, refers only to its
own `$defs`, and has only keywords that can be enforced.
"""

import json
from typing import Any, TypeAlias
from urllib.parse import unquote

from headrace._core import InputError
from headrace._output import limits

Schema: TypeAlias = dict[str, Any]

_SUBSCHEMA = {"items", "additionalItems", "additionalProperties"}
_SUBSCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SUBSCHEMA_MAPS = {"properties", "patternProperties"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Any other key is an annotation.
KEYWORDS = frozenset(
    {"type", "const", "enum", "required", "pattern", "format", "$ref"}.union(
        _SUBSCHEMA, _SUBSCHEMA_LISTS, _SUBSCHEMA_MAPS, _COUNTS, _NUMBERS, _UNSUPPORTED
    )
)

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# From OpenAPI and pydantic. They say how a value is stored or shown, and rule none out.
_HINTS = {"int32", "int64", "float", "double", "binary", "password", "path", "file-path", "directory-path"}

# A model that may choose its whitespace can go on choosing it for ever.
COMMA, COLON = ", ?", ": ?"
_LAYOUT = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}


class Unenforceable(InputError):
    pass


def resolve(root: Schema, reference: object) -> Any:
    """What a JSON pointer into `root` points at, or None."""
    if not isinstance(reference, str) or reference.split("/", 1)[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and int(step[:9]) < len(target):
            target = target[int(step[:9])]
        else:
            return None
    return target


def json_rule(schema: Any, root: Schema, budget: limits.Budget, *, strict: bool) -> str:
    """The Lark expression for `schema`, whose references point into `root`."""
    rewriter = _Rewriter(root, budget, strict)
    body = rewriter.schema(schema, 0)
    whole = {"allOf": [body], "$defs": rewriter.definitions, "x-guidance": _LAYOUT | {"lenient": not strict}}
    return "%json " + json.dumps(whole)


class _Rewriter:
    def __init__(self, root: Schema, budget: limits.Budget, strict: bool) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self._root, self._budget, self._strict = root, budget, strict

    def schema(self, schema: Any, depth: int) -> Any:
        limits.check_depth(depth, "the schema, with its references followed,")
        self._budget.spend_subschemas(1)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InputError(f"a schema must be an object or a boolean, not {type(schema).__name__}")
        rewritten = {}
        for key, value in schema.items():
            try:
                if key in KEYWORDS and (kept := self._keyword(key, value, depth + 1)) is not _OMIT:
                    rewritten[key] = kept
            except Unenforceable:
                if self._strict:
                    raise
        return rewritten

    def _keyword(self, key: str, value: Any, depth: int) -> Any:
        if key == "$ref":
            return self._reference(value, depth)
        if key in _SUBSCHEMA_LISTS or (key == "items" and isinstance(value, list)):
            return [self.schema(item, depth) for item in _need(key, value, list)]
        if key in _SUBSCHEMA:
            return self.schema(value, depth)
        if key in _SUBSCHEMA_MAPS:
            return {name: self.schema(item, depth) for name, item in _need(key, value, dict).items()}
        if key == "format" and _need(key, value, str) not in _FORMATS:
            return _OMIT if value in _HINTS else _refuse(f"the format {value[:40]!r}")
        if key in _UNSUPPORTED:
            return _OMIT if (key, value) == ("uniqueItems", False) else _refuse(f"the keyword {key}")
        return value

    def _reference(self, reference: object, depth: int) -> str:
        target = resolve(self._root, reference)
        if target is None:
            raise InputError(f"the $ref {str(reference)[:80]!r} points at nothing in this schema")
        if (name := self._names.get(str(reference))) is None:
            name = self._names[str(reference)] = f"d{len(self._names)}"
            self.definitions[name] = self.schema(target, depth)
        return f"#/$defs/{name}"


_OMIT = object()


def _need(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{key} in a schema must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _refuse(what: str) -> Any:
    raise Unenforceable(f"a strict schema cannot use {what}, which cannot be enforced")
