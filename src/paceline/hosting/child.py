"""How a model's process begins and ends, whether it hosts an engine or an encoder."""

import errno
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from paceline.errors import EncoderModelError, OptionError, PacelineError
from paceline.hosting.channel import Channel
from paceline.hosting.messages import SendLoadAgain

_UNWINDING_SECONDS = 5.0


class Progress:
    """What the main thread and the thread that watches the lifeline tell each other."""

    def __init__(self) -> None:
        self.has_loaded = threading.Event()
        self.may_close = threading.Event()


def for_the_command(error: Exception) -> Exception:
    """Returns an error that the command line reports in one line, in a class that needs no import. Raises any other."""
    if isinstance(error, PacelineError):  # A subclass with further arguments could not be unpickled.
        return (OptionError if isinstance(error, OptionError) else PacelineError)(str(error))
    if isinstance(error, MemoryError):
        return MemoryError()
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OSError(error.errno, error.strerror, error.filename)
    raise error


def _end_with_the_server(lifeline: socket.socket, progress: Progress) -> None:
    """A server that is killed takes its engine with it at once, so that other ranks report a loss, not a stop."""
    while lifeline.recv(1):
        progress.may_close.set()
    if not progress.has_loaded.is_set():  # This unwinds the load, which ends any workers and restores the terminal.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
        time.sleep(_UNWINDING_SECONDS)
    os._exit(1)


def run_child(host: Callable[[Channel, Progress], None], end: socket.socket, lifeline: socket.socket) -> NoReturn:
    for one in end, lifeline:
        one.set_inheritable(False)
    progress, status = Progress(), 1
    try:
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Thread(target=_end_with_the_server, args=(lifeline, progress), daemon=True).start()
        host(Channel(end), progress)
        status = 0
    except EncoderModelError:
        _become_an_encoder(end, lifeline)
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # All is closed, and the server would have to wait for Python to take torch apart.


def _become_an_encoder(end: socket.socket, lifeline: socket.socket) -> NoReturn:
    """An engine's transformers cannot run a model. The new interpreter keeps this process's id and its sockets."""
    Channel(end).send(SendLoadAgain())
    for one in end, lifeline:
        one.set_inheritable(True)
    descriptors = str(end.fileno()), str(lifeline.fileno())
    os.execv(sys.executable, [sys.executable, "-P", "-m", "paceline.encoders", *descriptors])
