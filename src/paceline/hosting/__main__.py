"""The entry point of an engine's process, whose arguments are the descriptors of its channel and of its lifeline.

With only one argument, it is the server that forks such processes.
"""

import gc
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from paceline.errors import EncoderModelError, ModelError, OptionError
from paceline.hosting.channel import Channel
from paceline.hosting.child import Progress, for_the_command, run_child
from paceline.hosting.forks import serve_forks
from paceline.hosting.messages import Load, Ready
from paceline.hosting.room import Neighbours
from paceline.utils.imports import import_quickly
from paceline.utils.logs import configure_logging

if TYPE_CHECKING:
    from paceline.build import Runtime


def host(channel: Channel, progress: Progress) -> None:
    """Loads the model that the first message names, and runs its engine until the channel is closed."""
    import_quickly("paceline.hosting.host")
    from paceline.hosting.host import EngineHost

    if not isinstance(load := channel.receive(), Load):
        return
    configure_logging(load.log_format, quiet=load.options.quiet)
    with ExitStack() as stack:
        try:
            runtime, ready = _load(load, channel, stack)
        except EncoderModelError:
            raise  # for `run_child`
        except Exception as error:
            channel.send(for_the_command(error))
            return
        finally:
            progress.has_loaded.set()
        channel.send(ready)
        if not load.num_sharing:
            with suppress(OptionError):  # The server does the same meanwhile, and reports the error.
                runtime.input_processor.byte_vocabulary.warm_up()
        gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
        EngineHost(runtime, channel).run()
        progress.may_close.wait()


def _load(load: Load, channel: Channel, stack: ExitStack) -> "tuple[Runtime, Ready]":
    from paceline.build import build

    if load.gpus:
        _use_only(load.gpus)
    service = connect = None
    if listen := load.draft_listen:
        from paceline.draft_service.sessions import ServiceOptions
        from paceline.spec_decode.remote.keys import read_keys
        from paceline.spec_decode.remote.sockets import Listener

        keys = load.fleet.keys.drafter if load.fleet else read_keys(load.options.draft_key)
        listener = stack.enter_context(closing(Listener(listen.address, keys)))
        service = ServiceOptions(listener, listen.fairness, listen.max_requests)
    if load.fleet and load.fleet.is_drafted:
        from paceline.spec_decode.remote.client.pool import DrafterPool

        connect = partial(DrafterPool, (), load.fleet.keys.target)
    neighbours = Neighbours(channel, load.num_sharing) if load.num_sharing else None
    runtime = build(load.model, load.options, service=service, connect=connect, neighbours=neighbours)
    stack.callback(runtime.close)
    draft_address = service.listener.address if service else None
    peak_bytes = neighbours.peak_bytes if neighbours else 0
    return runtime, Ready(runtime.input_processor, runtime.description, draft_address, peak_bytes)


def _use_only(gpus: tuple[int, ...]) -> None:
    """CUDA reads the variable when it is first used, which counting the GPUs does not do."""
    import torch

    if max(gpus) >= (count := torch.cuda.device_count()):
        raise ModelError(f"the fleet asks for more gpus than the {count} of this machine; lower gpus or replicas")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in gpus)


def main() -> None:
    ends = [socket.socket(fileno=int(argument)) for argument in sys.argv[1:]]
    if len(ends) > 1:
        run_child(host, *ends)
    import_quickly("paceline.hosting.host")
    serve_forks(ends[0], partial(run_child, host))
    os._exit(0)


if __name__ == "__main__":
    main()
