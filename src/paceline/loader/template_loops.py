"""Lets a chat template leave a loop that has nothing more to do.

Plain Jinja has no `break`, so a template sets a flag and idles through the rest. Gemma 4's scans the whole conversation
in that way for each message, which takes quadratic time. So does gpt-oss's, which searches all that follows each call
for an answer.
"""

import re
from functools import lru_cache

import jinja2
from jinja2 import meta, nodes

_FOR_TAG = re.compile(r"\{%-?\s*for [^%]*-%\}")  # It strips the white space after it, so another tag there adds none.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # transformers' own, which plain Jinja cannot parse
_LATER_SEARCH = re.compile(
    r"\{%- for (?P<item>\w+) in (?P<items>\w+)\[loop\.index:\] %\}\s*\{%- if (?P<test>[^%]+) %\}"
    r"\s*\{%- set (?P<flag>\w+\.\w+) = true %\}\s*\{%- endif %\}\s*\{%- endfor %\}"
)


@lru_cache(maxsize=16)
def with_breaks(template: str) -> str:
    """Returns a template that writes the same text."""
    template = _with_one_search(template)
    lines = re.split(r"\r\n|\r|\n", template)
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"], trim_blocks=True, lstrip_blocks=True)
    for loop in environment.parse(_GENERATION_TAG.sub(r"\1with", template)).find_all(nodes.For):
        line = lines[loop.lineno - 1]
        if (flag := _idling_flag(loop)) and line.count("for ") == 1 and (tag := _FOR_TAG.search(line)):
            leave = f"{{%- if {flag} -%}}{{%- break -%}}{{%- endif -%}}"
            lines[loop.lineno - 1] = line[: tag.end()] + leave + line[tag.end() :]
    return "\n".join(lines)


def _with_one_search(template: str) -> str:
    """Whether any later item passes a test is known from the place of the last one that does."""
    if not (search := _LATER_SEARCH.search(template)):
        return template
    item, items, test, flag = search.groups()
    if meta.find_undeclared_variables(jinja2.Environment().parse(f"{{{{ {test} }}}}")) != {item}:
        return template
    lookup = (
        f"{{%- if _search.over is not sameas {items} %}}{{%- set _search.over = {items} %}}"
        f"{{%- set _search.last = 0 %}}{{%- for {item} in {items} %}}"
        f"{{%- if {test} %}}{{%- set _search.last = loop.index %}}{{%- endif %}}{{%- endfor %}}{{%- endif %}}"
        f"{{%- if _search.last > loop.index %}}{{%- set {flag} = true %}}{{%- endif %}}"
    )
    return "{% set _search = namespace() +%}" + template.replace(search[0], lookup, 1)


def _idling_flag(loop: nodes.For) -> str | None:
    """Returns the flag under which the loop's body does nothing. Once that is set, nothing can run to clear it."""
    match loop.body:
        case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[])] | [nodes.If(test=flag, body=[])]:
            own_names = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx == "store")}
            match flag:
                case nodes.Getattr(node=nodes.Name(name=name), attr=attr) if name not in own_names and not loop.else_:
                    return f"{name}.{attr}"
    return None
