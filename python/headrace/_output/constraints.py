"""A request's constraint on the answer, as a Lark expression."""

import json
import re
from typing import Any

from headrace._core import InputError
from headrace._output import limits
from headrace._output.expectation import Constraint
from headrace._output.schema import json_rule

# Strings and comments are matched only so that nothing inside them is.
_LARK_TOKEN = re.compile(
    r'"(?:\\.|[^"\\])*"|(?://|#).*|<[^<>\s]+>|/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)|(?P<json>%json\s*)'
)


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
    subgrammars.append({"name": "answer", "lark_grammar": _checked(_as_lark(value), budget)})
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


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    limits.check(len(grammar), limits.MAX_GRAMMAR_CHARACTERS, "the length of the grammar")
    if not re.search(r"(?m)^[ \t]*root[ \t]*::=", grammar):
        return grammar
    try:
        # In EBNF, an alternative may start a line. GBNF wants its bar at the end of the line before.
        return gbnf_to_lark("\n".join(_with_continued_lines(grammar)))
    except RecursionError:
        raise InputError("the grammar is nested too deeply") from None
    except Exception as error:  # the converter raises Exception itself
        raise InputError(f"the grammar is not valid GBNF: {error!s:.200}") from None


def _with_continued_lines(grammar: str) -> list[str]:
    lines: list[str] = []
    for line in grammar.split("\n"):
        if lines and line.lstrip().startswith("|"):
            lines[-1] = f"{lines[-1].rstrip()} {line}"
        else:
            lines.append(line)
    return lines


def _checked(lark: str, budget: limits.Budget) -> str:
    """Holds the regexes and schemas inside a grammar to the same limits as any other."""
    parts, done, at = [], 0, 0
    while token := _LARK_TOKEN.search(lark, at):
        at = token.end()
        if token["regex"]:
            budget.add_regex(f"(?{token['flags']}){token['regex']}" if token["flags"] else token["regex"])
        elif token["json"]:
            try:
                schema, at = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError):
                raise InputError("the grammar has a %json that no valid schema follows") from None
            parts += [lark[done : token.start()], json_rule(schema, schema, budget, strict=False)]
            done = at
    return "".join([*parts, lark[done:]])
