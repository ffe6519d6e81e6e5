"""The options of the HTTP server. This module imports nothing heavy, because --help needs it."""

from dataclasses import dataclass, field
from typing import Literal

ToolParserName = Literal[
    "auto", "hermes", "llama3_json", "qwen3_coder", "gemma4", "mistral", "granite", "olmo3", "openai"
]
ReasoningParserName = Literal["auto", "qwen3", "gemma4", "granite3.3", "mistral", "openai_gptoss", "none"]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The values of the flags that `paceline serve` adds to the engine options. Timeouts are in seconds."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    max_num_queued_reqs: int = 1024
    max_body_bytes: int = 16 * 2**20
    client_timeout: float = 60.0
    shutdown_timeout: float = 30.0
    logs_request_text: bool = False
    tool_call_parser: ToolParserName = "auto"
    reasoning_parser: ReasoningParserName = "auto"
    quiet: bool = False
