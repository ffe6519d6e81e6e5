"""What programs may rely on. A line of public_surface.txt must never go, and a new one is a promise for ever."""

import inspect
from dataclasses import fields
from pathlib import Path

import typer

import paceline
import paceline.fleet
from paceline.cli.main import app
from paceline.config import EngineOptions
from tests.server.servers import serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of


def signatures(function):
    """A function also has each signature that it had before its last optional keywords were added."""

    def spelled(one):
        return one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)

    listed = [spelled(one) for one in inspect.signature(function).parameters.values()]
    while True:
        yield str(inspect.Signature(listed)).replace("Ellipsis", "...")
        if not (listed and (last := listed.pop()).kind is last.KEYWORD_ONLY and last.default is ...):
            return


def python_names():
    for module in paceline, paceline.fleet:
        for name in module.__all__:
            thing, label = getattr(module, name), f"python {module.__name__}.{name}"
            yield from map(
                label.__add__, signatures(thing) if inspect.isfunction(thing) or thing is paceline.LLM else [""]
            )
            for base in getattr(thing, "__mro__", ()):
                if base.__module__.startswith("paceline"):
                    for member in {*vars(base), *inspect.get_annotations(base)}:
                        value = getattr(base, member, None)
                        if not member.startswith("_"):
                            yield from map(
                                f"{label}.{member}".__add__, signatures(value) if inspect.isfunction(value) else [""]
                            )
    for option in fields(EngineOptions):
        yield f"option {option.name}"
        yield from (f"option {option.name}={choice}" for choice in option.metadata.get("choices", ()))


def commands(command, words):
    options = {option.name for option in fields(EngineOptions)}
    if options <= {one.name for one in command.params}:
        yield f"{words} [engine options]"
    else:
        options = set()
    yield from (f"{words} {spelling}" for one in command.params if one.name not in options for spelling in one.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def http_names(tiny):
    with drafter_thread(tiny) as drafter, target_of(tiny, drafter.address) as target, serving(target) as server:
        description = server.http.get("/openapi.json").json()
        for path, methods in description["paths"].items():
            yield from (f"route {method.upper()} {path}" for method in methods)
            if "post" in methods:
                shape = methods["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
                yield from (
                    f"field {path} {name}" for name in description["components"]["schemas"][shape]["properties"]
                )
        for line in (server.http.get("/metrics").text + drafter.http.get("/metrics").text).splitlines():
            if line.startswith("# TYPE paceline:") and "_created " not in line:
                yield line.replace("# TYPE", "series")


def test_the_surface_is_the_one_on_record(tiny, tmp_path):
    found = {*python_names(), *commands(typer.main.get_command(app), "command paceline"), *http_names(tiny)}
    recorded = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
    (tmp_path / "public_surface.txt").write_text("".join(f"{line}\n" for line in sorted(found)))
    assert not recorded - found, "programs that use these would break"
    assert not found - recorded, f"if these are to be public, copy {tmp_path / 'public_surface.txt'} into tests/"
