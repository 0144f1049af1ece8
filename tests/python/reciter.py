"""A tiny thinking model that recites an agent's loop: a call of `weather`, and after its result an answer.

Its next token depends on the last alone, so the letter that ends the prompt picks the recital.
"""

import itertools
import json

from tokenizers import Tokenizer, pre_tokenizers

from checkpoints import END, byte_level_tokenizer, successor_tensors, write_model, write_tokenizer

THOUGHT = "Let me think."
ARGUMENTS = {"city": "Oslo"}
ANSWER = "It is sunny."
REPORT = {"city": "Oslo", "sunny": True}

# The signs of Qwen3's template: Hermes' calls, and thoughts.
# Arguments must come as an object.
TEMPLATE = """
{%- if tools %}{{ tools | tojson }} Call as <tool_call>{"name": , "arguments": }</tool_call>{% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | dictsort }}{% endfor %}
<|end|>{% endfor %}
{%- set names = (tools or []) | map(attribute="function.name") | list %}
{%- set finish = names | select("in", ["final_result", "Report"]) | list %}
{%- if not add_generation_prompt %}
{%- elif enable_thinking is false %}<think></think>!
{%- elif recital is defined %}{{ recital }}
{%- elif "weather" in names and messages[-1].role != "tool" %}#
{%- elif finish %}{{ "&" if finish[0] == "final_result" else "%" }}
{%- else %}@{% endif %}"""


def _call(name, arguments):
    text = json.dumps(arguments)
    return [f'<tool_call>\n{{"name": "{name}", "arguments": {text[:5]}', f"{text[5:]}}}\n</tool_call>"]


def _thought(cut):
    """Each recital needs tokens of its own."""
    text = f"<think>\n{THOUGHT}\n</think>\n\n"
    return [text[:cut], text[cut:]]


RECITALS = {
    "#": [*_thought(10), *_call("weather", ARGUMENTS)],
    "@": [*_thought(11), "It is", " sunny."],
    "&": [*_thought(12), "".join(_call("final_result", REPORT))],
    "%": [*_thought(13), "".join(_call("Report", REPORT))],
    "!": ["It ", "is sunny."],
    "=": [
        "Both.\n" + "".join(_call("weather", ARGUMENTS)),
        '\n<tool_call>\n{"name": "time", "arguments": {}}',
    ],
}
# Where a schema forbids the answer in words, this is the model's second wish.
_INSTEAD = (_thought(11)[1], json.dumps(REPORT))


def write_reciter(folder):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    description = json.loads(byte_level_tokenizer().to_str())
    vocab = description["model"]["vocab"]

    def token(text):
        return vocab.setdefault(to_bytes.pre_tokenize_str(text)[0][0], len(vocab))

    pairs = [(token(_INSTEAD[0]), token(_INSTEAD[1]), 0.6), (token(_INSTEAD[1]), END, 1)]
    for cue, pieces in RECITALS.items():
        pairs += [(*pair, 1) for pair in itertools.pairwise([token(cue), *map(token, pieces), END])]
    write_model(
        folder, successor_tensors(pairs, len(vocab)), vocab_size=len(vocab), max_position_embeddings=8192
    )
    write_tokenizer(folder, Tokenizer.from_str(json.dumps(description)), TEMPLATE)
    return folder
