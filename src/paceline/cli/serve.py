"""The `paceline serve` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import engine_flags
from paceline.cli.served_models import served_models
from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS, EngineOptions
from paceline.errors import OptionError
from paceline.hosting.forks import ForkServer
from paceline.hosting.messages import DraftListen, Load
from paceline.hosting.process import EngineProcess
from paceline.server.listener import bind
from paceline.server.options import ReasoningParserName, ServerOptions, ToolParserName
from paceline.utils.addresses import check_address
from paceline.utils.api_keys import server_keys
from paceline.utils.checks import check_number
from paceline.utils.imports import import_quickly
from paceline.utils.logs import LogFormat, configure_logging
from paceline.utils.paths import expand_home

_SECONDS_PER_DAY = 86400

Host = Annotated[str, typer.Option(help="Address to listen on. 0.0.0.0 listens on all interfaces.")]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(
        help="Require clients to send this key, as a bearer token or as x-api-key. Repeatable. Default: the keys in "
        "PACELINE_API_KEY, if that is set.",
    ),
]


@engine_flags
def serve(
    model: Annotated[
        list[str] | None,
        typer.Argument(
            help="A model on the Hugging Face Hub, a local folder, a GGUF file, or REPO:TYPE for GGUF on the Hub. If "
            "there are several, each is loaded when a request first names it."
        ),
    ] = None,
    *,
    models_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Serve every GGUF file and model folder in this folder, under its name without .gguf."
        ),
    ] = None,
    max_loaded_models: Annotated[
        int | None,
        typer.Option(min=1, help="Keep at most this many models in memory. Default: as many as there is memory for."),
    ] = None,
    idle_unload_seconds: Annotated[
        float | None,
        typer.Option(help="Unload a model that has had no request for this long. Default: only to make room."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.yaml",
            help="Read settings from this file, whose keys are `model` and the flags' names. A flag overrides its key.",
        ),
    ] = None,  # `main` has already put the file's settings among the arguments.
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on. 0 picks a free port.")] = 8000,
    api_key: ApiKeys = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="Name of the model in the API. Repeatable. Default: MODEL.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Origin to allow for CORS, or * for all. Repeatable. Default: none.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int,
        typer.Option(
            min=1,
            help="Maximum number of requests that are waiting, running or being sent to clients. Each prompt and "
            "each of its n choices counts as one. Further requests get a 429.",
        ),
    ] = ServerOptions.max_num_queued_reqs,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="Maximum size of a request's body in bytes. A larger one gets a 413.")
    ] = ServerOptions.max_body_bytes,
    client_timeout: Annotated[
        int,
        typer.Option(
            min=1,
            max=_SECONDS_PER_DAY,
            help="Drop a client that takes longer than this many seconds to send its body, or that reads none of "
            "its response for that long.",
        ),
    ] = int(ServerOptions.client_timeout),
    shutdown_timeout: Annotated[
        int,
        typer.Option(
            min=0, max=_SECONDS_PER_DAY, help="Seconds that open requests get to finish after SIGTERM or Ctrl-C."
        ),
    ] = int(ServerOptions.shutdown_timeout),
    log_format: Annotated[
        LogFormat, typer.Option(help="Format of the log on stderr, which has one line for each request.")
    ] = "text",
    enable_log_requests: Annotated[
        bool, typer.Option(help="Also log what clients write: the start of each body, and the error messages.")
    ] = False,
    tool_call_parser: Annotated[
        ToolParserName,
        typer.Option(help="Format in which the model writes tool calls. auto infers it from the chat template."),
    ] = "auto",
    reasoning_parser: Annotated[
        ReasoningParserName,
        typer.Option(
            help="How to separate the model's thinking from its answer. A family's name moves it into the "
            "`reasoning` field, none leaves it in `content`, and auto infers this from the chat template."
        ),
    ] = "auto",
    draft_listen: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Also act as a remote drafter, at tcp://HOST:PORT or ipc://PATH. Other servers use it by giving "
            "this address to --draft.",
        ),
    ] = None,
    draft_fairness: Annotated[
        int,
        typer.Option(
            min=1,
            help="With --draft-listen, give this server's HTTP requests a step after this many consecutive steps "
            "that only drafted for other servers.",
        ),
    ] = DRAFT_FAIRNESS,
    draft_max_requests: Annotated[
        int,
        typer.Option(
            min=1, help="With --draft-listen, the maximum number of other servers' requests to draft for at once."
        ),
    ] = DRAFT_MAX_REQUESTS,
    options: EngineOptions,
) -> None:
    """Start an HTTP server with the APIs of OpenAI and Anthropic.

    For example: paceline serve HuggingFaceTB/SmolLM3-3B --quantization int8 --port 8000

    The usual flags of `vllm serve` are accepted too.
    """
    if draft_listen is not None:
        draft_listen = expand_home(draft_listen)
        check_address("--draft-listen", draft_listen, listens=True, may_leave_host=options.may_draft_off_host)
    if idle_unload_seconds is not None:
        check_number("--idle-unload-seconds", idle_unload_seconds, 0, 365 * _SECONDS_PER_DAY)
        if draft_listen:
            raise OptionError("a drafter must stay loaded; leave out --idle-unload-seconds or --draft-listen")
    sources = served_models(model or [], models_dir, served_model_name or [], options, draft_listen)
    server_options = ServerOptions(
        api_keys=server_keys(api_key or ()),
        allowed_origins=tuple(allowed_origins or ()),
        max_num_queued_reqs=max_num_queued_reqs,
        max_body_bytes=max_body_bytes,
        client_timeout=client_timeout,
        shutdown_timeout=shutdown_timeout,
        logs_request_text=enable_log_requests,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        quiet=options.quiet,
    )

    configure_logging(log_format, quiet=options.quiet)
    listens = None if draft_listen is None else DraftListen(draft_listen, draft_fairness, draft_max_requests)
    loads = {names: Load(source, options, log_format, listens) for names, source in sources.items()}
    with bind(host, port, client_timeout) as listener:
        if len(loads) == 1 and not models_dir and idle_unload_seconds is None:
            ((names, load),) = loads.items()
            process = EngineProcess(load)
            import_quickly("paceline.server.modes")  # while the engine loads
            from paceline.server.modes import serve_one

            serve_one(names, process, server_options, listener)
        else:
            with closing(ForkServer()) as forks:
                import_quickly("paceline.server.modes")
                from paceline.server.modes import serve_on_demand

                serve_on_demand(loads, forks, server_options, listener, max_loaded_models, idle_unload_seconds)
