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
