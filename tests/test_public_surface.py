"""What programs may rely on: the names that the user docs show.

A line leaves public_surface.txt only where users gain from that, with the upgrade step in CHANGELOG.md.
"""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
import typer

import paceline
import paceline.fleet
from paceline.cli.main import app
from paceline.config import EngineOptions
from tests.server.servers import serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of

ROOT = Path(__file__).parents[1]
# The docs promise these APIs as a whole, so their fields are those of the official clients.
OFFICIAL_REQUESTS = {
    "/v1/completions": openai.types.completion_create_params.CompletionCreateParamsStreaming,
    "/v1/chat/completions": openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
    "/v1/responses": openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
    "/v1/messages": anthropic.types.message_create_params.MessageCreateParamsStreaming,
    "/v1/messages/count_tokens": anthropic.types.MessageCountTokensParams,
}


def words_in_code(*pages):
    """The words that the pages set as code. With no pages, those of all the user docs."""
    paths = [ROOT / "docs" / page for page in pages] or [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(path.read_text() for path in paths if path.name != "architecture.md")
    return set(re.findall(r"[\w/-]+", " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))))


# Each of these yields every name of its kind, with whether the docs show it.


def python_names():
    shown = words_in_code("python.md", "long-context.md", "fleets.md")

    def with_parameters(label, name, thing):
        if not (inspect.isfunction(thing) or thing is paceline.LLM):
            yield label, name in shown
            return
        parameters = inspect.signature(thing).parameters.values()
        by_position = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD and one.name != "self"]
        yield f"{label}({', '.join(by_position)})", name in shown
        yield from ((f"{label}({one.name}=)", one.name in shown) for one in parameters if one.kind is one.KEYWORD_ONLY)

    for module in paceline, paceline.fleet:
        for name in module.__all__:
            thing, label = getattr(module, name), f"python {module.__name__}.{name}"
            yield from with_parameters(label, name, thing)
            for base in getattr(thing, "__mro__", ()):
                if base.__module__.startswith("paceline"):
                    for member in {*vars(base), *inspect.get_annotations(base)}:
                        if not member.startswith("_"):
                            yield from with_parameters(f"{label}.{member}", member, getattr(base, member, None))


def engine_options():
    shown = words_in_code()
    for option in fields(EngineOptions):
        flag = option.name.replace("_", "-")
        is_shown = not shown.isdisjoint([f"--{flag}", f"--no-{flag}"])
        yield f"option {option.name}", is_shown
        for choice in option.metadata.get("choices", ()):
            yield f"option {option.name}={choice}", is_shown and choice in shown


def commands(command, label, shown):
    yield label, command.name in shown or not command.name
    options = {option.name for option in fields(EngineOptions)}
    if options <= {one.name for one in command.params}:
        yield f"{label} [engine options]", True
    else:
        options = set()
    flags = [flag for one in command.params if one.name not in options for flag in one.opts if flag.startswith("-")]
    yield from ((f"{label} {flag}", flag in shown) for flag in flags)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{label} {name}", shown)


def http_names(tiny):
    shown = words_in_code("serving.md", "agents.md", "embeddings.md")
    with drafter_thread(tiny) as drafter, target_of(tiny, drafter.address) as target, serving(target) as server:
        description = server.http.get("/openapi.json").json()
        metrics = server.http.get("/metrics").text + drafter.http.get("/metrics").text
    for path, methods in description["paths"].items():
        yield from ((f"route {method.upper()} {path}", path.replace("{name}", "NAME") in shown) for method in methods)
        if "post" in methods:
            shape = methods["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            official = OFFICIAL_REQUESTS[path].__annotations__ if path in OFFICIAL_REQUESTS else ()
            for name in description["components"]["schemas"][shape]["properties"]:
                yield f"field {path} {name}", name in shown or name in official

    shown = words_in_code("operating.md", "remote-drafting.md", "long-context.md")
    prefixes = ["", *(word for word in shown if word.endswith("_"))]
    for name, kind in re.findall(r"^# TYPE paceline:(\w+) (\w+)", metrics, re.MULTILINE):
        endings = [name.removeprefix(prefix) for prefix in prefixes]
        yield f"series paceline:{name} {kind}", any({one, one.removesuffix("_total")} & shown for one in endings)


def test_the_record_lists_what_the_docs_show_and_all_of_it_works(tiny, tmp_path):
    all_commands = commands(typer.main.get_command(app), "command paceline", words_in_code())
    found = dict([*python_names(), *engine_options(), *all_commands, *http_names(tiny)])
    shown = {name for name, is_shown in found.items() if is_shown}
    recorded = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
    (tmp_path / "public_surface.txt").write_text("".join(f"{line}\n" for line in sorted(shown)))
    assert not recorded - found.keys(), "programs that follow the docs would break"
    assert not recorded - shown, "the docs no longer show these, though programs may use them"
    assert not shown - recorded, f"the docs now promise these, so copy {tmp_path / 'public_surface.txt'} into tests/"
