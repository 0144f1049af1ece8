"""An upper estimate of the work that llguidance does on a schema, where that outgrows the schema's size."""

import math
from typing import Any

from headrace._output.limits import Budget

_CHARACTERS_PER_NODE = 100
_COMPARISONS_PER_NODE = 100  # comparing two subschemas is that much cheaper than copying one
_HUGE = 1 << 40  # keeps the arithmetic short


def charge_expansion(schema: Any, definitions: dict[str, Any], budget: Budget) -> None:
    """`schema` is a rewritten one, whose every reference is a key of `definitions`."""
    _Sizes(definitions, budget).of(schema)


def _weight(value: Any) -> int:
    """The size of a JSON value, in nodes."""
    if isinstance(value, dict):
        return 1 + sum(len(key) // _CHARACTERS_PER_NODE + _weight(item) for key, item in value.items())
    if isinstance(value, list):
        return 1 + sum(map(_weight, value))
    return 1 + len(value) // _CHARACTERS_PER_NODE if isinstance(value, str) else 1


class _Sizes:
    def __init__(self, definitions: dict[str, Any], budget: Budget) -> None:
        self._definitions, self._budget = definitions, budget
        self._known: dict[str, int] = {}
        self._cycle = _weight(definitions)  # once round a cycle may pass through every definition

    def of(self, schema: Any) -> int:
        """The size with references inlined. An intersection is at most the product of its parts' sizes."""
        if not isinstance(schema, dict):
            return 1
        own, parts = 0, []
        for key, value in schema.items():
            if key == "$ref":
                parts.append(self._reference(value.rpartition("/")[2]))
            elif key == "allOf":
                parts += map(self.of, value)
            elif key in ("anyOf", "oneOf"):
                parts.append(sum(map(self.of, value)))
                if key == "oneOf":  # its branches are proved disjoint in pairs
                    self._budget.add_expansion(parts[-1] ** 2 // _COMPARISONS_PER_NODE)
            elif key in ("const", "enum"):
                parts.append(_weight(value))
            else:
                own += self._member(key, value)
        self._charge_object(schema)
        parts = [part for part in [own, *parts] if part]
        size = min(math.prod(parts), _HUGE)
        if len(parts) > 1:
            self._budget.add_expansion(size)
        return size

    def _member(self, key: str, value: Any) -> int:
        if key in ("properties", "patternProperties"):
            return sum(_weight(name) + self.of(item) for name, item in value.items())
        if key in ("items", "prefixItems", "additionalItems", "additionalProperties"):
            return sum(map(self.of, value)) if isinstance(value, list) else self.of(value)
        return _weight(value)

    def _charge_object(self, schema: dict[str, Any]) -> None:
        """Any optional property may follow any other, and each pattern is tried on each name and pattern."""
        properties, patterns = schema.get("properties", {}), len(schema.get("patternProperties", {}))
        optional = len(properties.keys() - schema.get("required", ()))
        self._budget.add_expansion(optional**2 // 10 + 100 * patterns * (patterns + len(properties)))

    def _reference(self, name: str) -> int:
        if name not in self._known:
            self._known[name] = self._cycle
            self._known[name] = self.of(self._definitions[name])
        return self._known[name]
