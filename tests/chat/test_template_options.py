"""--chat-template, and the effort that a template is given."""

import json

import pytest

from paceline import PacelineError
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Conversation, Turn
from tests.chat.models import processor_with

SOURCE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Hello", "is not a chat template"),
        ("{{ a }}\n{% if %}", "line 2 of"),
        ("User: {{ prompt }}", "leaves the user's message out"),
        ("{% for m in messages %}{{ m.role }}{{ m.text }}{% endfor %}", "leaves the user's message out"),
        ("{{ raise_exception('never') }}", "never"),
        (json.dumps({"template": SOURCE}), 'no template under "chat_template"'),
        (json.dumps({"chat_template": SOURCE})[:-1], "not valid JSON"),
        ("// a comment\n" + json.dumps({"chat_template": SOURCE}), "not valid JSON"),
        (json.dumps({"chat_template": "{{ prompt }}"}), "leaves the user's message out"),
    ],
)
def test_a_bad_template_is_refused_at_start(tiny, tmp_path, source, message):
    with pytest.raises(PacelineError, match=message):
        processor_with(tiny, source, tmp_path)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("chat_template.json", json.dumps({"chat_template": SOURCE}, indent=2)),
        ("renamed.txt", json.dumps({"bos_token": None, "chat_template": [{"name": "default", "template": SOURCE}]})),
        ("needs_system.jinja", "{{ raise_exception('no') if messages[0].role != 'system' }}" + SOURCE),
    ],
    ids=["json", "named", "needs a system message"],
)
def test_a_template_is_found_in_the_files_that_hold_one(tiny, tmp_path, name, source):
    tokenizer = processor_with(tiny, source, tmp_path, name).tokenizer
    assert tokenizer.render_chat([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]) == "[a][b]"


@pytest.mark.parametrize("otherwise", ["raise_exception('no')", "'default'"])
def test_an_effort_becomes_the_nearest_that_the_template_takes(tiny, tmp_path, otherwise):
    source = "{% set e = reasoning_effort | default('low') %}{{ enable_thinking }} "
    processor = processor_with(
        tiny, f"{source}{{{{ e if e in ('low', 'medium', 'xhigh') else {otherwise} }}}}{SOURCE}", tmp_path
    )
    chat_format = ChatFormat(processor)
    expected = {"low": "True low", "medium": "True medium", "high": "True xhigh"}
    if "raise" in otherwise:
        expected |= {"none": "False low", "minimal": "True low", "max": "True xhigh"}
    for effort, shown in expected.items():
        prompt = chat_format.encode(Conversation(turns=[Turn("user", "a")], reasoning_effort=effort))
        assert processor.tokenizer.decode(prompt) == f"{shown}[a]"
