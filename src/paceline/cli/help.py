"""Lists a command's flags in groups, with the ones that most people need first."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from paceline.config import EngineOptions

_COMMON = (
    "models_dir",
    "config",
    "host",
    "port",
    "api_key",
    "served_model_name",
    "quantization",
    "draft",
    "max_model_len",
    "help",
)
# The option with which each group begins, in the order of EngineOptions.
_GROUP_STARTS = {
    "draft": "Speculative decoding",
    "verify": "Long contexts",
    "quantization": "Number formats and hardware",
    "max_model_len": "Scheduling and the KV cache",
    "revision": "Loading",
}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles, title = {}, ""
        for option in fields(EngineOptions):
            titles[option.name] = title = _GROUP_STARTS.get(option.name, title)
        titles |= dict.fromkeys(_COMMON, "Common options")
        own_title = f"Other options of {self.name}"
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": [], own_title: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                groups.setdefault(
                    "Arguments" if is_argument else titles.get(parameter.name or "", own_title), []
                ).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)
