import pytest

from checkpoints import edit_json, write_tokenizer
from headrace import InputError
from headrace._chat_template import ChatTemplate
from headrace._tokenizer import TokenizerConfig
from templates import CONVERSATION, TEMPLATES


@pytest.fixture
def render(tmp_path):
    def render(template, messages=CONVERSATION, **options):
        write_tokenizer(tmp_path, template=template)
        return ChatTemplate(tmp_path, TokenizerConfig(tmp_path)).render(messages, **options)

    return render


@pytest.mark.parametrize("name", TEMPLATES)
def test_renders(render, name):
    template, expected = TEMPLATES[name]
    assert render(template) == expected


def test_thinking_can_be_turned_off(render):
    assert render("{{ enable_thinking }}", think=False) == "False"


def test_the_file_wins_over_the_json(render, tmp_path):
    assert render("json") == "json"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfthe\r\nfile\r\n")
    assert render("json") == render(None) == "the\nfile"


def test_of_named_templates_the_default_is_taken(render):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert render(named) == "plain"
    with pytest.raises(InputError, match='named "default"'):
        render(named[:1])


def test_without_a_template_none_is_made_up(tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        ChatTemplate(tmp_path, TokenizerConfig(tmp_path))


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


def test_content_parts_are_flattened(render):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert render("{% for m in messages %}<{{ m.content }}>{% endfor %}", messages) == "<one\ntwo><>"


@pytest.mark.parametrize(
    "message",
    ["hi", {"content": "hi"}, {"role": "user"}, {"role": "user", "content": [{"type": "image_url"}]}],
)
def test_a_malformed_message_is_named(render, message):
    with pytest.raises(InputError, match="message 1"):
        render("x", [CONVERSATION[0], message])
