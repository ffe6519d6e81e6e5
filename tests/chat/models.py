"""Tiny models with a chat template of a test's choice."""

from tests.engines import runtime_with

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<function_calls>", "</function_calls>"]


def processor_with(model, source, folder, name="template.jinja", **options):
    (folder / name).write_text(source)
    return runtime_with(model, draft="none", chat_template=folder / name, **options).input_processor
