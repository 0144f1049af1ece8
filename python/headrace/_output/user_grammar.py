"""A request's own grammar, in Lark or GBNF, as Lark that is within `limits`."""

import graphlib
import json
import re
from collections import defaultdict

from headrace._core import InputError
from headrace._output import limits
from headrace._output.schema import json_rule

# An unclosed string or regex matches too, which keeps the scan linear.
_TOKEN = re.compile(
    r"""(?P<ignored>"(?:\\.|[^"\\])+"?|(?://|\#).*|<[^<>\s]+>)
    | /(?P<regex>(?:\\.|[^/\\])+)/?(?P<flags>[a-z]*)
    | (?P<json>%json\s*)
    | (?P<name>%?[\w-]+)(?P<defines>[ \t]*(?:\.[ \t]*-?\d+[ \t]*)?:)?
    | (?P<options>\][ \t.\d-]*:)
    | (?P<operator>""|[?*(\[{~])""",
    re.VERBOSE,
)


def checked_lark(grammar: str, budget: limits.Budget) -> str:
    """The regexes and schemas inside a grammar are held to the same limits as any other."""
    limits.check(len(grammar), limits.MAX_GRAMMAR_CHARACTERS, "the length of the grammar")
    lark = _from_gbnf(grammar) if re.search(r"(?m)^[ \t]*root[ \t]*::=", grammar) else grammar
    terminals = _Terminals()
    parts, done, at, repeats = [], 0, 0, 0
    while token := _TOKEN.search(lark, at):
        at = token.end()
        terminals.take(token)
        repeats += token["operator"] in ("{", "~")
        if token["regex"]:
            budget.add_regex(f"(?{token['flags']}){token['regex']}" if token["flags"] else token["regex"])
        elif token["json"]:
            try:
                schema, at = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError):
                raise InputError("the grammar has a %json that no valid schema follows") from None
            parts += [lark[done : token.start()], json_rule(schema, schema, budget, strict=False)]
            done = at
    limits.check(repeats, limits.MAX_GRAMMAR_REPEATS, "the number of counted repeats in the grammar")
    terminals.check()
    return "".join([*parts, lark[done:]])


class _Terminals:
    """A terminal is one regex with the terminals that it names inlined, so it may be huge."""

    def __init__(self) -> None:
        self._groups: dict[str, int] = defaultdict(int)
        self._names: dict[str, list[str]] = defaultdict(list)
        self._current: str | None = None  # None in a rule, which is not inlined

    def take(self, token: re.Match[str]) -> None:
        name = token["name"]
        if token["options"] or name == "%ignore":  # a rule with options is a terminal too
            self._current = f"at character {token.start()}"
        elif token["defines"]:
            self._current = None if name.islower() else name
        elif self._current:
            self._groups[self._current] += (not token["ignored"]) + limits.groups_in(token["regex"] or "")
            self._names[self._current] += [name] if name and not name.islower() else []

    def check(self) -> None:
        try:
            order = list(graphlib.TopologicalSorter(self._names).static_order())
        except graphlib.CycleError as error:
            raise InputError(f"the grammar's terminal {error.args[1][0]:.60} refers to itself") from None
        for name in order:
            self._groups[name] += sum(self._groups[inner] for inner in self._names[name])
            limits.check_groups(self._groups[name], f"the grammar's terminal {name:.60}")


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    # In EBNF, an alternative may start a line. GBNF wants its bar on the line before.
    lines: list[str] = []
    for line in grammar.split("\n"):
        if lines and line.lstrip().startswith("|"):
            lines[-1] = f"{lines[-1].rstrip()} {line}"
        else:
            lines.append(line)
    try:
        return gbnf_to_lark("\n".join(lines))
    except RecursionError:
        raise InputError("the grammar is nested too deeply") from None
    except Exception as error:  # the converter raises Exception itself
        raise InputError(f"the grammar is not valid GBNF: {error!s:.200}") from None
