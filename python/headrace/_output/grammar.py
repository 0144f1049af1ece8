"""The Lark grammar of all the answers that an expectation allows.

llguidance's lexer is greedy and never backtracks, which shapes two things here. Free text ends in a `lazy`
lexeme that includes the marker after it. And a call that could be mistaken for an answer in JSON is cut into
the same lexemes as that answer, so that both stay possible.
"""

import json
import re
from collections.abc import Iterable, Mapping

from headrace._core import InputError
from headrace._output import limits
from headrace._output.constraints import answer_rule, regex_literal
from headrace._output.expectation import Expectation, Tool
from headrace._output.formats import Spelling, Thought
from headrace._output.json_reader import quoted
from headrace._output.parameters import Parameters, Value, constants_of
from headrace._output.schema import COLON, COMMA, Schema, is_count, json_rule
from headrace._output.xml_reader import CLOSING, OPENING, VALUE_ENDS

# Forcing would tokenise the text that must come next, and so turn the spelling of a special token into one.
_PRELUDE = rf"""%llguidance {{"no_forcing": true}}
TEXT: /(?s:.*)/
BLANKS: /[ \n]{{1,2}}/
COMMA: /{COMMA}/
COLON: /{COLON}/
"""
# Whatever Python's \s matches, and so whatever the parser skips.
_ANY_BLANKS = r"[\s\x1c-\x1f]*"
_TOKEN_LIKE = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def grammar_of(expectation: Expectation, special_tokens: Mapping[str, int]) -> str:
    """`special_tokens` are those that no text in a grammar matches."""
    return _Builder(expectation, special_tokens).build()


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _loosely(phrase: str) -> str:
    """The regex of what `Source.phrase` takes."""
    return "".join(_ANY_BLANKS + regex_literal(word) for word in phrase.split())


class _Builder:
    def __init__(self, expectation: Expectation, special_tokens: Mapping[str, int]) -> None:
        self._expectation = expectation
        self._tools = expectation.callable_tools.values()
        self._special_tokens = special_tokens
        self._budget = limits.Budget()
        self._rules: dict[tuple[str, str], str] = {}
        self._arguments: dict[tuple[str, str], str] = {}
        self._subgrammars: list[dict[str, str]] = []

    def build(self) -> str:
        start = self._start()
        rules = "".join(f"{name}{options}: {body}\n" for (options, body), name in self._rules.items())
        return json.dumps(
            {"grammars": [{"lark_grammar": f"{_PRELUDE}start: {start}\n{rules}"}, *self._subgrammars]}
        )

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"r{len(self._rules)}")

    def _lazy(self, body: str) -> str:
        return self._rule(body, "[lazy]")

    def _start(self) -> str:
        expectation, thought = self._expectation, self._expectation.thought
        answer = self._rule(self._answer())
        after_thought = answer if expectation.allows_free_text else f"BLANKS? {answer}"
        if thought is None:
            has_gap = expectation.starts_after_thought and not expectation.keeps_whitespace
            return after_thought if has_gap else answer
        if expectation.keeps_whitespace:
            after_thought = f"{quoted(thought.gap)} {answer}"
        rest = f"{self._through(thought.closing)} {after_thought}"
        return rest if expectation.starts_thinking else f"{self._opening_of(thought)} {rest} | {answer}"

    def _answer(self) -> str:
        expectation = self._expectation
        limits.check(len(self._tools), limits.MAX_TOOLS, "the number of tools in a constrained answer")
        for tool in self._tools:
            limits.check(len(tool.name), limits.MAX_NAME_CHARACTERS, "the length of a tool's name")
        if expectation.allows_free_text:
            return _either(["TEXT?", *map(self._calls_after_text, expectation.spellings)])
        options = [
            f"{self._phrase(s.opening)} {self._calls(s, self._call(s))}" for s in expectation.spellings
        ]
        if expectation.constraint and expectation.tool_choice != "required":
            options.append(self._rule(answer_rule(expectation.constraint, self._budget, self._subgrammars)))
        return _either(options)

    # Markers

    def _word(self, word: str) -> str:
        parts = _TOKEN_LIKE.split(word)
        if not any(part in self._special_tokens for part in parts):
            return quoted(word)
        tokens = self._special_tokens
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else quoted(part) for part in parts if part)

    def _phrase(self, phrase: str) -> str:
        parts = re.findall(r"\s+|\S+", phrase)
        return " ".join("BLANKS?" if part.isspace() else self._word(part) for part in parts)

    def _through(self, marker: str) -> str:
        """Any text and then `marker`. The parser takes a special token's spelling for the token."""
        spelt = self._lazy(f"TEXT {quoted(marker)}")
        return spelt if self._word(marker) == quoted(marker) else f"({spelt} | TEXT? {self._word(marker)})"

    def _opening_of(self, thought: Thought) -> str:
        """It is lazy, so that it wins over free text that starts in the same way."""
        blanks = f"/{_ANY_BLANKS}/?" if self._expectation.allows_free_text else ""
        spelt = self._lazy(f"{blanks} {quoted(thought.opening)}")
        token = self._word(thought.opening)
        return spelt if token == quoted(thought.opening) else f"({spelt} | {blanks} {token})"

    # Calls

    def _calls_after_text(self, spelling: Spelling) -> str:
        if spelling.is_marked:
            rest = self._phrase(spelling.opening.removeprefix(spelling.marker))
            return f"{self._through(spelling.marker)} {rest} {self._calls(spelling, self._call(spelling))}"
        # Such a call is ordinary text up to its arguments, and until then the model is free.
        start = _loosely(f"{spelling.opening} {{") + "(" + _loosely('"type" : "function" ,') + ")?"
        key = "(" + _loosely(', "arguments" :') + "|" + _loosely(', "parameters" :') + ")"
        start += _loosely('"name" :') + _ANY_BLANKS
        first = _either(
            self._lazy(f"/{start}{regex_literal(quoted(tool.name))}{key}/")
            + f" BLANKS? {self._arguments_of(tool, spelling)} BLANKS? {self._end_of_object()}"
            for tool in self._tools
        )
        return self._calls(spelling, first)

    def _calls(self, spelling: Spelling, first: str) -> str:
        """From the first call, which follows the opening, to the end of the answer."""
        call, closing = self._call(spelling), self._phrase(spelling.closing)
        if not self._expectation.parallel_calls:
            return f"{first} {closing}"
        between = self._phrase(spelling.separator or f"{spelling.closing} {spelling.opening}")
        return f"{first} ({between} {call})* {closing} BLANKS?"

    def _call(self, spelling: Spelling) -> str:
        return self._rule(_either(self._call_of(tool, spelling) for tool in self._tools))

    def _call_of(self, tool: Tool, spelling: Spelling) -> str:
        arguments = self._arguments_of(tool, spelling)
        if spelling.after_name is not None:
            return f"{quoted(tool.name)} {self._phrase(spelling.after_name)} {arguments}"
        name, value, key = (quoted(quoted(text)) for text in ("name", tool.name, spelling.key))
        return f'"{{" {name} COLON {value} COMMA {key} COLON {arguments} {self._end_of_object()}'

    def _end_of_object(self) -> str:
        length = self._expectation.format and self._expectation.format.call_id_length
        call_id = rf'(COMMA "\"id\"" COLON /"[a-zA-Z0-9]{{{length}}}"/)?' if length else ""
        return f'{call_id} "}}"'

    def _arguments_of(self, tool: Tool, spelling: Spelling) -> str:
        key = tool.name, spelling.arguments
        if key not in self._arguments:
            try:
                body = self._xml(tool) if spelling.arguments == "xml" else self._json(tool)
            except InputError as error:
                raise InputError(f"the tool {tool.name!r}: {error}") from None
            self._arguments[key] = self._rule(body)
        return self._arguments[key]

    def _json(self, tool: Tool) -> str:
        schema = tool.schema if self._expectation.enforces(tool) else {"type": "object"}
        return json_rule(schema, schema, self._budget, strict=tool.strict)

    def _xml(self, tool: Tool) -> str:
        parameters = Parameters(tool.schema)
        limits.check(len(parameters.names), limits.MAX_XML_PARAMETERS, "the number of parameters")
        if tool.strict and not parameters.is_flat:
            raise InputError(
                "in this model's format, a strict schema can have only properties, required and "
                "additionalProperties at its top level"
            )
        elements = {name: self._element(tool, parameters, name) for name in parameters.names}
        if not elements:
            return f"{self._element(tool, parameters, None)}*" if parameters.others is not False else '""'
        if not self._expectation.enforces(tool):
            return f"{_either(elements.values())}*"
        return " ".join(
            rule if name in parameters.required else f"{rule}?" for name, rule in elements.items()
        )

    def _element(self, tool: Tool, parameters: Parameters, name: str | None) -> str:
        """One argument. With no name, it is one that the schema does not list."""
        value = parameters.value(name)
        self._budget.add_text(name or "")
        if name is not None and re.search("[>\n]", name):
            raise InputError(f"this model's format cannot spell the parameter {name[:40]!r}")
        if self._expectation.enforces(tool):
            schema, texts = value.schema, value.texts
        else:
            self._budget.add_nodes(value.size)
            schema, texts = True, ({},) if "string" in value.types else None
        # For an unquoted value too, since this is what holds its schema to the limits.
        as_json = json_rule(schema, parameters.root, self._budget, strict=tool.strict)
        closing = quoted(f"\n{CLOSING}")
        if texts:
            body = self._lazy(f"{_unquoted(value, texts)} {closing}")
        else:
            body = f"{self._rule(as_json)} {closing}"
        label = quoted(name) if name is not None else r"/\w{1,64}/"
        return self._rule(rf'BLANKS? {quoted(OPENING)} {label} ">\n" {body}')


def _unquoted(value: Value, texts: tuple[Schema, ...]) -> str:
    """The lexeme of a value that may be a string, in Qwen's XML."""
    ends = "|".join(map(regex_literal, VALUE_ENDS))
    options = ['"null"', '"None"'] if "null" in value.types else []
    for text in texts:
        if constants := constants_of(text):
            options += [quoted(constant) for constant in constants if constant is not None]
        else:
            lengths = ",".join(
                str(int(count)) if is_count(count := text.get(key)) else unstated
                for key, unstated in (("minLength", "0"), ("maxLength", ""))
            )
            options.append(f"(/(?s:.{{{lengths}}})/ & ~/(?s:.*)({ends})(?s:.*)/)")
    return _either(options)
