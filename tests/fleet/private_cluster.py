"""Runs a `paceline` command on a Ray cluster that stays on loopback. Ray has settings for only part of that."""

import logging
import os
import sys
from importlib import import_module
from unittest import mock

_OBJECT_STORE_BYTES = 2**28  # Only requests and responses pass through the object store.


def keep_replicas_on_loopback():
    """Binds the gRPC port of each replica to loopback. Ray would open it on every interface."""
    replica = import_module("ray.serve._private.replica")
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, f"127.0.0.1:{address.split(':')[-1]}")


if __name__ == "__main__":
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # Ray's workers import this module too.
    # Ray gives its workers a niceness of 15. On a busy host the proxy would then fail its health checks as it starts.
    os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    from paceline.cli.main import main

    # Ray's API server is not started. It would query the cloud's metadata service and contact Ray's makers, even with
    # usage statistics off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env={"worker_process_setup_hook": f"{__spec__.name}.keep_replicas_on_loopback"},
        )
    with mock.patch("ray.init"):
        main()
