"""A request's constraint on the answer, as a Lark expression."""

import re

from headrace._core import InputError
from headrace._output import limits
from headrace._output.expectation import Constraint
from headrace._output.json_reader import quoted
from headrace._output.schema import json_rule


def regex_literal(text: str) -> str:
    return re.sub(r"[^\w]", lambda match: rf"\x{{{ord(match[0]):x}}}", text)


def answer_rule(constraint: Constraint, budget: limits.Budget, subgrammars: list[dict[str, str]]) -> str:
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    value = constraint.value
    if constraint.kind == "json":
        return json_rule(value, value, budget, strict=constraint.strict)
    if constraint.kind == "regex":
        return f"/{llguidance.regex_to_lark(value, 'dw')}/"
    if constraint.kind == "choice":
        if not value:
            raise InputError("choice is empty")
        return " | ".join(map(quoted, value))
    subgrammars.append({"name": "answer", "lark_grammar": any_to_lark(value)})
    return "@answer"
