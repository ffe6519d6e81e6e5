"""A template's loops are cut short, and it writes what transformers makes of it as it was."""

import pytest
from jinja2.sandbox import SandboxedEnvironment

from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer

MESSAGES = [{"role": role, "content": str(index)} for index, role in enumerate(["user", "tool", "tool"] * 20)]
# Each message looks for the next one of the user, as in Gemma 4's template.
SCAN = """{% for message in messages %}
{% generation %}{{ message.content }}{% endgeneration %}
{%- set scan = namespace(done=false) -%}
{%- for other in messages[loop.index:] -%}
  BODY
{%- endfor -%};
{% endfor %}"""
STEP = "{{ other.content }}{%- set scan.done = other.role == 'user' -%}"
SEARCH = """
{% for message in messages %}{% set later = namespace(any=false) %}
  {%- for one in messages[loop.index:] %}
    {%- if TEST %} {%- set later.any = true %} {%- endif %}
  {%- endfor %}
{{ later.any }}{% endfor %}"""


@pytest.mark.parametrize(
    ("body", "is_cut"),
    [
        ("{%- if not scan.done -%}STEP{%- endif -%}", True),
        ("{%- if scan.done -%}{%- elif true -%}STEP{%- endif -%}", True),
        ("{%- if not scan.done -%}STEP{%- else -%}.{%- endif -%}", False),
        ("{%- if not scan.done -%}STEP{%- endif -%}.", False),
        ("{%- if scan.done -%}.{%- else -%}STEP{%- endif -%}", False),
        ("{%- if not loop.first -%}STEP{%- endif -%}", False),
        ("{%- if other.content -%}{%- else -%}STEP{%- endif -%}", False),
    ],
)
def test_only_a_loop_that_idles_is_left(tiny, monkeypatch, body, is_cut):
    assert_same_text(tiny, monkeypatch, SCAN.replace("BODY", body.replace("STEP", STEP)), is_cut)


@pytest.mark.parametrize(
    ("test", "is_cut"),
    [("one.content in ['9', '30']", True), ("one.role == 'system'", True), ("one.role == message.role", False)],
)
def test_a_search_of_the_later_messages_is_made_once(tiny, monkeypatch, test, is_cut):
    assert_same_text(tiny, monkeypatch, SEARCH.replace("TEST", test), is_cut)


def assert_same_text(tiny, monkeypatch, template, is_cut):
    lookups, look_up = [], SandboxedEnvironment.getattr
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *given: lookups.append(1) or look_up(*given))
    tokenizer = Tokenizer(ModelSource.find(str(tiny)))
    tokenizer.configure_chat(template, allows_control_tokens=False)
    text = tokenizer.render_chat(MESSAGES)
    assert (len(lookups) <= 20 * len(MESSAGES)) == is_cut
    assert text == tokenizer.transformers_tokenizer.apply_chat_template(MESSAGES, tokenize=False)
