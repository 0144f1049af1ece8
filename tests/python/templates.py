"""Chat templates that use what real ones do, each with its output for CONVERSATION."""

CONVERSATION = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": "<think>hm</think>\nHere."},
    {"role": "user", "content": "Why?"},
]

TEMPLATES = {
    "blocks": (
        "{% for m in messages[:2] %}\n  {% if m.role %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}\n",
        "system\nuser\n",
    ),
    "namespace": (
        "{% set ns = namespace(last=none) %}{% for m in messages[::-1] %}{% if m.role == 'user' %}"
        "{% continue %}{% endif %}{% set ns.last = m.content %}{% break %}{% endfor %}"
        "{{ ns.last.split('</think>')[-1].lstrip('\\n') }}",
        "Here.",
    ),
    "tojson": (
        "{{ messages[:2] | tojson }}{{ {'b': 1, 'a': 2} | tojson(indent=1) }}",
        '[{"role": "system", "content": " Be <brief> & kind. "}, {"role": "user", "content": "Où?"}]'
        '{\n "b": 1,\n "a": 2\n}',
    ),
    "variables": (
        "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools }} {{ add_generation_prompt }} "
        "{{ enable_thinking is defined }} {{ strftime_now('%Y') | length }}",
        "<s><|end|>None True False 4",
    ),
    "generation": (
        "{% generation %}{{ messages[0].content | trim }}{% endgeneration %}",
        "Be <brief> & kind.",
    ),
}

# Each writes <s>, the role, a newline, the trimmed content and <|end|> for every message, in its own way.
_EACH = "{%% for m in messages %%}%s{%% endfor %%}"
TURN_TEMPLATES = {
    "text": _EACH % "<s>{{ m.role }}\n{{ m.content | trim }}<|end|>",
    "plus": _EACH % "{{ bos_token + m['role'] + '\n' + m.content.strip() + eos_token }}",
    "tilde": _EACH % "{{ '<s>' ~ m.role ~ '\n' ~ m.content | trim ~ '<|' ~ 'end' ~ '|>' }}",
    "format": _EACH % "{{ '<s>{}\n{c}<|end|>'.format(m.role, c=m.content.strip()) }}",
    "percent": _EACH % "{{ '<s>%s\n%s<|end|>' % (m.role, m.content.strip()) }}",
    "join": _EACH % "{{ [bos_token, m.role, '\n', m.content.strip(), eos_token] | map('string') | join }}",
    "trim": _EACH % "{{ (' <s>' + m.role + '\n' + m.content.strip() + '<|end|> ') | trim }}",
    "replace": _EACH % "{{ ('<s>' + m.role + '\n' + m.content.strip() + '§').replace('§', eos_token) }}",
    "slice": _EACH % "{{ ('.<s>' + m.role + '\n' + m.content.strip() + '<|end|>..')[1:-2] }}",
    "split": _EACH % "{{ ('.§<s>' + m.role + '\n' + m.content.strip() + '<|end|>').split('§')[1] }}",
    "filter": _EACH % "{% filter trim %} <s>{{ m.role }}\n{{ m.content | trim }}<|end|> {% endfilter %}",
    "safe": _EACH % "{{ ('<s>' + m.role + '\n') | safe + m.content.strip() | safe + eos_token | safe }}",
    "macro": "{% macro turn(m) %}<s>{{ m.role }}\n{{ m.content | trim }}<|end|>{% endmacro %}"
    + _EACH % "{{ turn(m) }}",
    "namespace": "{% set ns = namespace(out='') %}{% for m in messages %}"
    "{% set head %}<s>{{ m.role }}\n{% endset %}"
    "{% set ns.out = ns.out + head + m.content.strip() + {'end': eos_token}.get('end') %}"
    "{% endfor %}{{ ns.out }}",
}
