"""Rewrites a request's JSON schema into one that llguidance can compile safely.

The result is within `limits`, refers only to its own `$defs`, and has only keywords that can be enforced.
"""

import itertools
import json
import sys
from typing import Any, TypeAlias, TypeGuard
from urllib.parse import unquote

from headrace._core import InputError
from headrace._output import limits
from headrace._output.expansion import charge_expansion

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

_MAX_COUNT = (1 << 31) - 1
_MAX_BOUND = 1 << 63
_MAX_POINTER = 1024

# A model that may choose its whitespace can go on choosing it for ever.
COMMA, COLON = ", ?", ": ?"
_LAYOUT = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}


def resolve(root: Schema, reference: object) -> Any:
    """What a JSON pointer into `root` points at, or None."""
    if not isinstance(reference, str) or len(reference) > _MAX_POINTER or reference[:2] not in ("#", "#/"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def is_count(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value <= _MAX_COUNT and value == int(value)


def json_rule(schema: Any, root: Schema, budget: limits.Budget, *, strict: bool) -> str:
    """The Lark expression for `schema`, whose references point into `root`."""
    rewriter = _Rewriter(root, budget, strict)
    body = rewriter.schema(schema, 0)
    charge_expansion(body, rewriter.definitions, budget)
    whole = {"allOf": [body], "$defs": rewriter.definitions, "x-guidance": _LAYOUT | {"lenient": not strict}}
    return "%json " + json.dumps(whole)


class _Rewriter:
    def __init__(self, root: Schema, budget: limits.Budget, strict: bool) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # by the id of the target
        self._root, self._budget, self._strict = root, budget, strict

    def schema(self, schema: Any, depth: int) -> Any:
        self._enter(depth)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InputError(f"a schema must be an object or a boolean, not {type(schema).__name__}")
        rewritten = {}
        for key, value in schema.items():
            if key not in KEYWORDS or _says_nothing(key, value):
                continue
            if self._can_enforce(key, value):
                rewritten[key] = self._keyword(key, value, depth + 1)
            elif self._strict:
                shown = f" {value!r:.60}" if isinstance(value, str | int | float) else ""
                raise InputError(f"the schema is strict, but its {key}{shown} cannot be enforced")
        # llguidance takes a oneOf only if it can prove the branches disjoint, and it sees no discriminator.
        if "anyOf" not in rewritten and ("discriminator" in schema or not self._strict):
            return {"anyOf" if key == "oneOf" else key: value for key, value in rewritten.items()}
        return rewritten

    def _enter(self, depth: int) -> None:
        limits.check(depth, limits.MAX_DEPTH, "the depth of the schema, with its references followed,")
        self._budget.add_nodes(1)

    def _can_enforce(self, key: str, value: Any) -> bool:
        if key == "format":
            return _need(key, value, str) in _FORMATS
        if key == "pattern":
            self._budget.add_regex(_need(key, value, str))
            return _compiles(value)
        if key in _COUNTS:
            return is_count(value)
        if key in _NUMBERS:
            return isinstance(value, int | float) and abs(value) < _MAX_BOUND
        return key not in _UNSUPPORTED

    def _keyword(self, key: str, value: Any, depth: int) -> Any:
        if key == "$ref":
            return self._reference(value, depth)
        if key in _SUBSCHEMA_LISTS or (key == "items" and isinstance(value, list)):
            items = _need(key, value, list)
            return [self.schema(item, depth) for item in (_numeric(items) if key == "anyOf" else items)]
        if key in _SUBSCHEMA:
            return self.schema(value, depth)
        if key in _SUBSCHEMA_MAPS:
            add = self._budget.add_text if key == "properties" else self._budget.add_regex
            members = {name: self.schema(item, depth) for name, item in _need(key, value, dict).items()}
            for name in members:
                add(_need("a property's name", name, str))
            return members
        if key in _COUNTS:
            return int(value)
        if key == "required":
            for name in _need(key, value, list):
                _need("a required name", name, str)
        if key in ("const", "enum", "required") or not isinstance(value, str | int | float):
            self._constant(value, depth)
        elif key == "type":
            self._budget.add_text(str(value))
        return value

    def _constant(self, value: Any, depth: int) -> None:
        self._enter(depth)
        if isinstance(value, str):
            self._budget.add_text(value)
        elif isinstance(value, dict | list):
            for item in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
                self._constant(item, depth + 1)
        elif not (value is None or (isinstance(value, int | float) and abs(value) <= sys.float_info.max)):
            raise InputError(f"a schema has a constant of type {type(value).__name__} that is not JSON")

    def _reference(self, reference: Any, depth: int) -> str:
        self._budget.add_text(_need("$ref", reference, str))
        target = resolve(self._root, reference)
        if target is None:
            raise InputError(f"the $ref {reference!r:.80} does not point into the schema itself")
        if (name := self._names.get(id(target))) is None:
            name = self._names[id(target)] = f"d{len(self._names)}"
            self.definitions[name] = self.schema(target, depth)
        return f"#/$defs/{name}"


def _need(what: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{what} in a schema must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _says_nothing(key: str, value: Any) -> bool:
    if key == "format":
        return isinstance(value, str) and value in _HINTS
    if key == "propertyNames":
        return value in (True, {}, {"type": "string"})
    return (value is None and key != "const") or (key == "uniqueItems" and value is False)


def _numeric(branches: list[Any]) -> list[Any]:
    """pydantic's Decimal is a number, or a string whose pattern looks ahead. The number will do."""
    objects = [branch for branch in branches if isinstance(branch, dict)]
    if not any(branch.get("type") == "number" for branch in objects):
        return branches
    return [b for b in branches if not (isinstance(b, dict) and str(b.get("pattern")).startswith("^(?!"))]


def _compiles(pattern: str) -> bool:
    import llguidance

    schema = json.dumps({"type": "string", "pattern": pattern})
    return not llguidance.LLMatcher.validate_grammar(f"start: %json {schema}")
