"""The formats of tool calls, one to a file. Each is a `CallFormat` that is listed here and in `ToolParserName`."""

from paceline.chat.calls.base import CallFormat
from paceline.chat.calls.gemma4 import Gemma4Calls
from paceline.chat.calls.granite import GraniteCalls
from paceline.chat.calls.harmony import HarmonyCalls
from paceline.chat.calls.hermes import HermesCalls
from paceline.chat.calls.llama3 import Llama3Calls
from paceline.chat.calls.mistral import MistralCalls
from paceline.chat.calls.olmo3 import Olmo3Calls
from paceline.chat.calls.qwen3_coder import XmlCalls

# By vLLM's names for their parsers. A template gets the first whose sign it has, or else the Hermes format.
CALL_FORMATS: dict[str, type[CallFormat]] = {
    "openai": HarmonyCalls,
    "qwen3_coder": XmlCalls,
    "gemma4": Gemma4Calls,
    "mistral": MistralCalls,
    "granite": GraniteCalls,
    "olmo3": Olmo3Calls,
    "hermes": HermesCalls,
    "llama3_json": Llama3Calls,
}


def choose_call_format(name: str, template: str) -> CallFormat:
    if name == "auto":
        name = next((name for name, candidate in CALL_FORMATS.items() if candidate.sign in template), "hermes")
    return CALL_FORMATS[name](template)
