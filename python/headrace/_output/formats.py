"""How each family of models marks its thoughts and tool calls. The parser and the grammars both read this."""

import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Spelling:
    """One way to write tool calls: `opening CALL (separator CALL)* closing`.

    A CALL is `NAME after_name ARGUMENTS`, or without `after_name` the object
    `{"name": NAME, key: ARGUMENTS}`. Whitespace in these strings marks where whitespace may stand.
    """

    opening: str
    closing: str = ""
    separator: str = ""
    after_name: str | None = None
    key: str = "arguments"
    arguments: Literal["json", "xml"] = "json"
    is_marked: bool = True  # if not, the opening is ordinary text, and counts only before any content

    @property
    def marker(self) -> str:
        """What announces a call in the middle of content."""
        return self.opening.split()[0]


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    gap: str = ""  # what the model writes between the closing and its answer


@dataclass(frozen=True)
class Format:
    spellings: tuple[Spelling, ...]  # the first is the one that the prompt asks for
    thought: Thought | None = None

    # What the chat template can take.
    takes_tools: bool = True
    takes_system: bool = True
    takes_system_before_results: bool = True  # if not, only when the user speaks last
    takes_parallel_calls: bool = True
    takes_thought_as_part: bool = False  # as a part of the content, instead of `reasoning_content`
    needs_alternating_roles: bool = False
    needs_descriptions: bool = False
    call_id_length: int | None = None


_TAGGED = Spelling("<tool_call>\n", "\n</tool_call>")
_BARE = Spelling("", separator="; ", is_marked=False)

HERMES = Format(
    (
        _TAGGED,
        # Models that know the format only from their prompt, Qwen2.5-Coder among them, leave out its tags.
        _BARE,
        Spelling("```json\n", "\n```", is_marked=False),
        Spelling("<tools>\n", "\n</tools>", is_marked=False),
        Spelling("<tool_call>\n[ ", " ]\n</tool_call>", ", "),
    )
)

_FUNCTION = Spelling("<function=", "\n</function>\n</tool_call>", after_name=">", arguments="xml")
QWEN_XML = Format(
    (
        replace(_FUNCTION, opening="<tool_call>\n<function="),
        _FUNCTION,  # Qwen3-Coder often forgets the first tag
        _TAGGED,
    )
)

LLAMA = Format(
    (
        replace(_BARE, key="parameters"),
        Spelling("<|python_tag|> ", separator="; ", key="parameters"),
        Spelling("<function=", " </function>", after_name="> "),
    ),
    takes_parallel_calls=False,
)

_LISTED = Spelling("[TOOL_CALLS] [ ", " ]", ", ")
_NAMED = Spelling("[TOOL_CALLS] ", after_name="[ARGS] ")
MISTRAL = Format((_LISTED, replace(_LISTED, opening="[ ", is_marked=False), _NAMED), call_id_length=9)
MINISTRAL = Format((_NAMED, replace(_NAMED, after_name=""), _LISTED), call_id_length=9)

_R1_START = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
_R1_END = "\n``` <｜tool▁call▁end｜>"
_R1 = Spelling(
    f"<｜tool▁calls▁begin｜> {_R1_START}",
    f"{_R1_END} <｜tool▁calls▁end｜>",
    f"{_R1_END}\n{_R1_START}",
    after_name="\n```json\n",
)
# The template writes calls, but never the tools' definitions. The model may answer in either format.
R1 = Format((*HERMES.spellings, _R1), takes_tools=False)

# The first family whose every string is in a template's source is that template's.
_FAMILIES = (
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", '"arguments"'), HERMES),
    (("[TOOL_CALLS]", "[ARGS]"), MINISTRAL),
    (("[TOOL_CALLS]",), MISTRAL),
    (("ipython", '"parameters"'), LLAMA),
    (("<｜tool▁sep｜>",), R1),
    ((), replace(HERMES, takes_tools=False)),
)

_THOUGHTS = (
    Thought("<think>", "</think>", "\n\n"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<|channel>thought", "<channel|>"),
)


def format_of(template_source: str) -> Format:
    """A template of no known family gets Hermes' format, which `adapt_chat` then explains to the model."""
    source = template_source.replace('\\"', '"').replace("'", '"')
    family = next(family for signs, family in _FAMILIES if all(sign in source for sign in signs))
    thought = next((t for t in _THOUGHTS if t.opening in source or t.closing in source), None)
    knows_only_turns = '"user"' in source and '"system"' not in source
    return replace(
        family,
        thought=thought,
        takes_tools=family.takes_tools and "tools" in source,
        takes_system=not knows_only_turns and "System role not supported" not in source,
        takes_system_before_results="loop.last and system_message" not in source,
        takes_thought_as_part="[THINK]" in source and '== "thinking"' in source,
        needs_alternating_roles="must alternate" in source,
        needs_descriptions=re.search(r"\+\s*tool\.description", source) is not None,
    )
