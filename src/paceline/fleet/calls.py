"""Calls a method on every replica of a model."""

from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

Replicas = DeploymentHandle[Any]

RAY_ERRORS = (RayError, RayServeException)
_TIMEOUT_SECONDS = 5.0


async def call_all_replicas(replicas: Replicas, method: str, *arguments: object) -> list[Any]:
    """Returns the results of the replicas that are alive. The list is empty if any replica times out."""
    try:
        broadcast = replicas.broadcast(method, *arguments)
        results = await broadcast.results_async(timeout_s=_TIMEOUT_SECONDS, return_exceptions=True)
    except (*RAY_ERRORS, TimeoutError):
        return []
    return [result for result in results if not isinstance(result, BaseException)]
