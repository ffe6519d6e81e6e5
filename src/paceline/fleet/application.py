"""Builds the Ray Serve application of a fleet."""

import re
from collections.abc import Sequence

from ray import serve
from ray.serve import Application

from paceline.fleet.file import FleetModel
from paceline.fleet.ingress import Ingress
from paceline.fleet.replica import Replica
from paceline.server.options import ServerOptions
from paceline.server.service import ModelEntry
from paceline.spec_decode.remote.keys import new_keys

# Ray's access log is off, because it would record paths, which the client wrote.
LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# Ray's limit is set above Paceline's, so that Paceline's is reached first and the client gets a 429.
_MAX_ONGOING_REQUESTS = 2 * ServerOptions.max_num_queued_reqs


def application(members: Sequence[FleetModel], api_keys: tuple[str, ...]) -> Application:
    """Makes a deployment for each model, and an ingress before them. Each target gets a handle to its drafter."""
    by_name = {member.name: member for member in members}
    draft_keys = new_keys()
    options = ServerOptions(api_keys=api_keys)
    deployments: dict[str, Application] = {}

    def bind(member: FleetModel) -> Application:
        if member.name not in deployments:
            drafters = bind(by_name[member.drafted_by]) if member.drafted_by else None
            serves_drafts = any(other.drafted_by == member.name for other in members)
            deployments[member.name] = serve.deployment(
                name=deployment_name(member.name),
                num_replicas=member.replicas,
                ray_actor_options={"num_cpus": member.cpus, "num_gpus": member.gpus},
                max_ongoing_requests=_MAX_ONGOING_REQUESTS,
                health_check_period_s=2,
                graceful_shutdown_timeout_s=options.shutdown_timeout,
                logging_config=LOGGING,
            )(Replica).bind(member, draft_keys, serves_drafts, drafters)
        return deployments[member.name]

    ingress = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        logging_config=LOGGING,
    )
    entries = [ModelEntry.of((member.name,), member.model, member.options) for member in members]
    return ingress(Ingress).bind(entries, {member.name: bind(member) for member in members}, options)


def deployment_name(name: str) -> str:
    """Returns a name that is safe for Ray's files and actors. Other characters are escaped, so names stay distinct."""
    return "model-" + re.sub(r"[^A-Za-z0-9.-]", lambda match: f"_{ord(match[0]):x}_", name)
