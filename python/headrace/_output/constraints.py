"""A request's constraint on the answer, as a Lark expression."""

import re
from typing import Any

from headrace._core import InputError
from headrace._output import limits
from headrace._output.expectation import Constraint
from headrace._output.schema import json_rule
from headrace._output.user_grammar import checked_lark


def regex_literal(text: str) -> str:
    return re.sub(r"\W", lambda match: rf"\x{{{ord(match[0]):x}}}", text)


def answer_rule(constraint: Constraint, budget: limits.Budget, subgrammars: list[dict[str, str]]) -> str:
    """A grammar has names of its own, so it is added to `subgrammars`."""
    value = constraint.value
    if constraint.kind == "json":
        return json_rule(value, value, budget, strict=constraint.strict)
    if constraint.kind == "choice":
        return _choice(value, budget)
    if not isinstance(value, str):
        raise InputError(f"a {constraint.kind} must be a string, not {type(value).__name__}")
    if constraint.kind == "regex":
        return _regex(value, budget)
    subgrammars.append({"name": "answer", "lark_grammar": checked_lark(value, budget)})
    return "@answer"


def _choice(choices: Any, budget: limits.Budget) -> str:
    if not isinstance(choices, list | tuple) or not choices or not all(type(c) is str for c in choices):
        raise InputError("a choice must be a list of one or more strings")
    budget.add_nodes(len(choices))
    for choice in choices:
        budget.add_text(choice)
    return f"/({'|'.join(map(regex_literal, choices))})/"


def _regex(regex: str, budget: limits.Budget) -> str:
    import llguidance

    budget.add_regex(regex)
    try:
        return f"/{llguidance.regex_to_lark(regex, 'dw')}/" if regex else '""'
    except UnicodeError:
        raise InputError("the regex has a lone surrogate") from None
