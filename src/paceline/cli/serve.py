"""paceline serve"""

import logging
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from paceline.cli.options import Model, engine_flags
from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS, EngineOptions
from paceline.errors import OptionError
from paceline.server.options import ReasoningParserName, ServerOptions, ToolParserName
from paceline.utils.addresses import check_address, is_loopback
from paceline.utils.progress import Reporter

_DAY = 86400

Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all.")]
ApiKeys = Annotated[
    list[str] | None, typer.Option(envvar="PACELINE_API_KEY", help="A key that clients must send. Repeatable.")
]


@engine_flags
def serve(
    model: Model,
    *,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: ApiKeys = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API. Repeatable. Default: MODEL.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="An origin whose web pages may read answers, or *. Repeatable.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int, typer.Option(min=1, help="The most answers that may wait, run or be read at once.")
    ] = ServerOptions.max_num_queued_reqs,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = ServerOptions.max_body_bytes,
    client_timeout: Annotated[
        int, typer.Option(min=1, max=_DAY, help="Seconds that a client may take to send a body, or read nothing.")
    ] = int(ServerOptions.client_timeout),
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, max=_DAY, help="Seconds that open requests get to finish after SIGTERM.")
    ] = int(ServerOptions.shutdown_timeout),
    tool_call_parser: Annotated[
        ToolParserName, typer.Option(help="The format of tool calls; auto goes by the chat template.")
    ] = "auto",
    reasoning_parser: Annotated[
        ReasoningParserName, typer.Option(help="Splits thinking from the answer; auto goes by the chat template.")
    ] = "auto",
    draft_listen: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Also draft for other servers, at tcp://HOST:PORT or ipc://PATH."),
    ] = None,
    draft_fairness: Annotated[
        int, typer.Option(min=1, help="After this many steps for drafts in a row, this server's own users get one.")
    ] = DRAFT_FAIRNESS,
    draft_max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests to draft for at once.")
    ] = DRAFT_MAX_REQUESTS,
    options: EngineOptions,
) -> None:
    """Serve the OpenAI API over HTTP."""
    if draft_listen is not None:
        check_address("--draft-listen", draft_listen, listens=True, may_leave_host=options.may_draft_off_host)
    settings = ServerOptions(
        model_names=tuple(served_model_name or [model]),
        api_keys=check_api_keys(api_key),
        allowed_origins=tuple(allowed_origins or ()),
        max_num_queued_reqs=max_num_queued_reqs,
        max_body_bytes=max_body_bytes,
        client_timeout=client_timeout,
        shutdown_timeout=shutdown_timeout,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
    )

    from paceline.build import build
    from paceline.server.app import Service
    from paceline.server.run import Server, base_url, bind, listen, tune_interpreter_for_serving
    from paceline.spec_decode.remote.keys import read_keys
    from paceline.spec_decode.remote.server.sessions import ServiceOptions
    from paceline.spec_decode.remote.sockets import Listener

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("paceline").setLevel(logging.WARNING if options.quiet else logging.INFO)
    with bind(host, port, client_timeout) as listener, ExitStack() as stack:
        drafting = None
        if draft_listen is not None:
            door = stack.enter_context(closing(Listener(draft_listen, read_keys(options.draft_key))))
            drafting = ServiceOptions(door, draft_fairness, draft_max_requests)
        runtime = stack.enter_context(closing(build(model, options, service=drafting)))
        server = Server(Service(runtime, model, settings), settings)
        tune_interpreter_for_serving()
        listen(listener)
        if drafting:
            Reporter(options.quiet).notice(f"Drafting for others at {drafting.listener.address}")
        warn_if_open(listener.getsockname()[0], settings.api_keys)
        Reporter(options.quiet).notice(f"Serving at {base_url(*listener.getsockname()[:2])}")
        server.run([listener])
        runtime.tp_group.check()


def check_api_keys(keys: list[str] | None) -> tuple[str, ...]:
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys or ()):
        raise OptionError("--api-key must be printable ASCII with no spaces, and not empty")
    return tuple(keys or ())


def warn_if_open(host: str, keys: tuple[str, ...]) -> None:
    if not keys and not is_loopback(host):
        logging.getLogger("paceline").warning("anyone who reaches this address can use the model; see --api-key")
