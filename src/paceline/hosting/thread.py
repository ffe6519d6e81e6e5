"""Hosts an engine on a thread of the server's own process, as a fleet's replica does."""

import socket
import threading

from paceline.build import Runtime
from paceline.hosting.channel import Channel
from paceline.hosting.host import EngineHost
from paceline.hosting.messages import Ready


class HostThread:
    """Has the same channel as an `EngineProcess`. The runtime stays its caller's to close."""

    def __init__(self, runtime: Runtime) -> None:
        self.ready = Ready(runtime.input_processor, runtime.description)
        self.socket, self._host_socket = socket.socketpair()
        host = EngineHost(runtime, Channel(self._host_socket))
        self._thread = threading.Thread(target=host.run, name="paceline-engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits for the current step. The client must have been closed, if it was ever connected."""
        self.socket.close()
        self._thread.join()
        self._host_socket.close()
