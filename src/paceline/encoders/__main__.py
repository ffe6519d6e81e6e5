"""The entry point of an encoder's process, whose arguments are the descriptors of its channel and of its lifeline."""

import gc
import os
import socket
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from paceline.encoders.batcher import CPU_BUDGET, GPU_BUDGET, Batcher
from paceline.encoders.messages import Encode
from paceline.errors import ModelError, OptionError
from paceline.hosting.channel import Channel
from paceline.hosting.child import Progress, for_the_command, run_child
from paceline.hosting.messages import Load, Remove
from paceline.hosting.room import Neighbours
from paceline.utils.logs import configure_logging
from paceline.utils.progress import Reporter
from paceline.utils.resources import usable_cores

if TYPE_CHECKING:
    from paceline.encoders.model import LibraryEncoder

_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",  # A thread that spins would take a core from the front, or from another model.
    "GOMP_SPINCOUNT": "3000",  # But within a pass, the next operation comes sooner than a sleeping thread would wake.
    "TOKENIZERS_PARALLELISM": "false",  # Its threads would be beyond --threads.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",  # What matters in its reports is checked, and raised as an error.
}


def host(channel: Channel, progress: Progress) -> None:
    """Loads the model that the first message names, and runs it until the channel is closed."""
    if not isinstance(load := channel.receive(), Load):
        return
    configure_logging(load.log_format, quiet=load.options.quiet)
    try:
        encoder = _load(load, channel)
    except Exception as error:
        channel.send(for_the_command(error))
        return
    finally:
        progress.has_loaded.set()
    Reporter(load.options.quiet).notice(encoder.ready.description)
    channel.send(encoder.ready)
    gc.freeze()  # Otherwise each full collection walks all of torch and transformers.
    run_batches(Batcher(encoder, GPU_BUDGET if encoder.device == "cuda" else CPU_BUDGET, channel.send), channel)


def run_batches(batcher: Batcher, channel: Channel) -> None:
    """Reads all that has arrived before each step. With nothing to do, it sleeps in the read."""
    while True:
        while batcher.is_idle or channel.can_receive():
            match message := channel.receive():
                case None:
                    return
                case Encode():
                    batcher.add(message)
                case Remove(request_ids):
                    for request_id in request_ids:
                        batcher.remove(request_id)
        batcher.step()


def _load(load: Load, channel: Channel) -> "LibraryEncoder":
    if load.draft_listen:
        raise OptionError(f"{load.model} is for embedding or reranking, so it cannot draft; choose a chat model")
    if not find_spec("sentence_transformers"):
        raise ModelError(f"{load.model} is for embedding or reranking, which needs pip install 'paceline[embed]'")
    gc.disable()  # Imports allocate millions of objects and free almost none.
    import torch

    from paceline.encoders.model import LibraryEncoder

    gc.enable()
    torch.set_num_threads(load.options.threads or usable_cores())
    return LibraryEncoder(load.model, load.options, Neighbours(channel, load.num_sharing) if load.num_sharing else None)


if __name__ == "__main__":
    os.environ |= _ENVIRONMENT | os.environ
    run_child(host, *(socket.socket(fileno=int(argument)) for argument in sys.argv[1:]))
