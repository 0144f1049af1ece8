import pytest

from checkpoints import edit_json, write_tokenizer
from headrace import InputError
from headrace._generation.chat import encode_chat
from headrace._generation.settings import TextSettings
from headrace._source import Source
from headrace._text import Text
from templates import CONVERSATION, TEMPLATES


@pytest.fixture
def render(model):
    def render(template, messages=CONVERSATION, **options):
        write_tokenizer(model, template=template)
        return Text(Source(model)).encode_chat(messages, 512, **options).text

    return render


@pytest.mark.parametrize("name", TEMPLATES)
def test_renders(render, name):
    template, expected = TEMPLATES[name]
    assert render(template) == expected


def test_thinking_can_be_turned_off(render):
    assert render("{{ enable_thinking }}", variables={"enable_thinking": False}) == "False"


def test_the_file_wins_over_the_json(render, model):
    assert render("json") == "json"
    (model / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfthe\r\nfile\r\n")
    assert render("json") == render(None) == "the\nfile"


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt"])
def test_a_variable_cannot_replace_an_argument(render, name):
    with pytest.raises(InputError, match=name):
        render("x", variables={name: []})


def test_named_templates_are_chosen_by_the_tools(render):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert render(named) == render(named[1:], tools=[{}]) == "plain"
    assert render(named, tools=[{}]) == "tools"
    with pytest.raises(InputError, match='named "default"'):
        render(named[:1])


def test_a_tool_template_may_be_a_file_and_the_user_s_file_overrides_all(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (model / "chat_template.jinja").write_text("plain")
    (tmp_path / "mine.jinja").write_text("mine")
    for override, expected in ((None, ["plain", "tools"]), (tmp_path / "mine.jinja", ["mine", "mine"])):
        template = Text(Source(model), override).template
        assert [template.source_for(False), template.source_for(True)] == expected


def test_without_a_template_none_is_made_up(model):
    edit_json(model / "tokenizer_config.json", chat_template=None)
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        Text(Source(model)).encode_chat(CONVERSATION, 512)


def test_the_final_message_is_continued(render):
    messages = [{"role": "assistant", "content": "It is "}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert render("[{{ messages[0].content }} ]", messages, **options) == "[It is "
    assert render("[{{ messages[0].content | trim }}]", messages, **options) == "[It is"
    with pytest.raises(InputError, match="cannot be continued"):
        render("{{ messages[0].content[:2] }}", messages, **options)
    with pytest.raises(InputError, match="add_generation_prompt"):
        render("x", messages, continue_final_message=True)


def test_nulls_are_dropped_and_reasoning_has_all_its_names(shown):
    messages = [{"role": "assistant", "content": "", "tool_calls": [], "name": None, "reasoning": "hm"}]
    template = "{% set m = messages[0] %}{{ m | list | sort | join(' ') }}"
    assert shown(template, messages) == "content reasoning reasoning_content role thinking"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("", "template is empty"),
        ("\n{% if %}", "tokenizer_config.json: line 2"),
        ("{{ 1 | no_such_filter }}", "no_such_filter"),
        ("{{ messages[0].content + 1 }}", "the chat template failed"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_is_an_input_error(render, template, message):
    with pytest.raises(InputError, match=message):
        render(template)


@pytest.fixture
def shown(model):
    """What the template makes of messages as a caller gives them."""

    def shown(template, messages):
        write_tokenizer(model, template=template)
        return encode_chat(Text(Source(model)), messages, TextSettings(), 512)[1].prompt

    return shown


def test_content_parts_are_flattened(shown):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert shown("{% for m in messages %}<{{ m.content }}>{% endfor %}", messages) == "<one\ntwo><>"


@pytest.mark.parametrize(
    "message",
    ["hi", {"content": "hi"}, {"role": "user"}, {"role": "user", "content": [{"type": "image_url"}]}],
)
def test_a_malformed_message_is_named(shown, message):
    with pytest.raises(InputError, match=r"messages\[1\]"):
        shown("x", [CONVERSATION[0], message])


def test_a_thought_goes_back_as_a_part_where_the_template_wants_that(shown):
    template = """{% for p in messages[0].content %}
{% if p.type == 'thinking' %}[THINK]{{ p.thinking }}[/THINK]{% else %}{{ p.text }}{% endif %}{% endfor %}"""
    assert shown(template, [{"role": "assistant", "content": "b", "reasoning": "a"}]) == "[THINK]a[/THINK]b"
