"""Times the streaming parser for each token of content, of a thought and of a call's arguments."""

import itertools
import time

from headrace._output import Expectation, Parser, Tool, format_of

WORDS = ["The", " quick", " brown", " fox", ",", " which", " is", " 3", ".", " "]
ROWS = ['{"', "id", '":', " 12", ",", ' "', "name", '":', ' "', "fox", '"},', " "]
TOOLS = [Tool("write", {"properties": {"text": {"type": "string"}}})]
HERMES = format_of('tools <think> <tool_call> "arguments"')
XML = format_of("tools <tool_call> <function= <parameter=")
CALL = '<tool_call>{"name": "write", "arguments": '

# The expectation, the text that leads into the part that is timed, and the tokens that repeat there.
CASES = {
    "content": (Expectation(HERMES), "So", WORDS),
    "content, with tools": (Expectation(HERMES, TOOLS), "So", WORDS),
    "thought": (Expectation(HERMES, TOOLS), "<think>So", WORDS),
    "JSON arguments, a string": (Expectation(HERMES, TOOLS), CALL + '{"text": "', WORDS),
    "JSON arguments, objects": (Expectation(HERMES, TOOLS), CALL + '{"rows": [', ROWS),
    "XML arguments, a string": (Expectation(XML, TOOLS), "<function=write>\n<parameter=text>\nSo", WORDS),
}
LENGTHS = (100, 10_000)


def microseconds_per_token(expectation: Expectation, start: str, words: list[str], length: int) -> float:
    tokens = list(itertools.islice(itertools.cycle(words), length))
    parser = Parser(expectation)
    parser.push(start)
    began = time.perf_counter()
    for token in tokens:
        parser.push(token)
    return (time.perf_counter() - began) / length * 1e6


def main() -> None:
    print(f"{'µs a token, best of 20':26}", *(f"{length:>8,}" for length in LENGTHS))
    for name, case in CASES.items():
        times = (min(microseconds_per_token(*case, length) for _ in range(20)) for length in LENGTHS)
        print(f"{name:26}", *(f"{each:8.2f}" for each in times))


if __name__ == "__main__":
    main()
