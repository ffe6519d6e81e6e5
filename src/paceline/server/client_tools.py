"""Describes as functions the other tools that a client runs: custom ones, and those that an API defines itself.

An API's own models were trained on the latter, so a request has no schema for them.
"""

from typing import Any

from paceline.chat.calls.json_calls import from_json, to_json
from paceline.chat.conversation import Function

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
_LINE_RANGE = {"type": "array", "items": _INTEGER, "description": "The first and the last line to view."}
_EDITS = (
    "view shows a file or lists a folder, create writes file_text, str_replace replaces the one occurrence of old_str "
    "with new_str, and insert puts insert_text after the line insert_line."
)
_EDIT_FIELDS = dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT)
_EDIT_FIELDS_AND_LINES = {**_EDIT_FIELDS, "insert_line": _INTEGER, "view_range": _LINE_RANGE}
_EDIT_COMMANDS = ("view", "create", "str_replace", "insert")


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


def _object(*required: str, **properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


# By the tool's type. They are strict, since a client cannot even read an item whose fields are wrong.
RESPONSES_TOOLS = {
    function.name: function
    for function in (
        Function(
            "local_shell",
            "Runs a program. `command` has the program and then its arguments.",
            _object("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
            is_strict=True,
        ),
        Function(
            "shell",
            "Runs shell commands in order, and returns their output.",
            _object("commands", commands=_TEXTS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
            is_strict=True,
        ),
        Function(
            "apply_patch",
            "Creates, updates or deletes a file. In `diff`, a line begins with + if it is added, with - if it is "
            "removed, and with a space if it stays. Each hunk of an update begins with the line @@. To delete a file, "
            "leave `diff` empty.",
            _object(
                "type",
                "path",
                "diff",
                type=_one_of("create_file", "update_file", "delete_file"),
                path=_TEXT,
                diff=_TEXT,
            ),
            is_strict=True,
        ),
    )
}
# By the tool's type, less the date with which that ends.
MESSAGES_TOOLS = {
    "bash": Function(
        "bash",
        "Runs a command in a shell that keeps its state, or restarts that shell.",
        _object(command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": Function(
        "text_editor",
        f"Views and edits files: {_EDITS}",
        _object("command", "path", command=_one_of(*_EDIT_COMMANDS), **_EDIT_FIELDS_AND_LINES),
    ),
    "memory": Function(
        "memory",
        f"Keeps notes between conversations, in files under /memories: {_EDITS} delete removes path, and rename "
        "moves old_path to new_path.",
        _object(
            "command",
            command=_one_of(*_EDIT_COMMANDS, "delete", "rename"),
            **_EDIT_FIELDS_AND_LINES,
            old_path=_TEXT,
            new_path=_TEXT,
        ),
    ),
}


def custom_function(name: str, description: str | None, grammar: object) -> Function:
    """A custom tool takes free text, which becomes the one argument. The model is shown its grammar, if it has one."""
    about = f"The tool's input, in this grammar:\n{grammar}" if isinstance(grammar, str) else "The tool's input."
    return Function(name, description, _object("input", input=_TEXT | {"description": about}))


def custom_arguments(text: str) -> str:
    return to_json({"input": text})


def custom_input(arguments: str) -> str:
    """Arguments of another shape go to the tool as they were written, and it can then say what is wrong."""
    parsed = from_json(arguments)
    return parsed["input"] if isinstance(parsed, dict) and isinstance(parsed.get("input"), str) else arguments
