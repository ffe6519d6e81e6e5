"""A fleet as a Ray Serve application."""

import re
from collections.abc import Sequence

from ray import serve
from ray.serve import Application

from paceline.fleet.file import Member
from paceline.fleet.ingress import Ingress
from paceline.fleet.replica import Replica
from paceline.server.options import ServerOptions
from paceline.spec_decode.remote.keys import new_keys

# Ray's access log would write out paths, which are the client's text.
LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# Paceline's own limit is the one that answers 429.
_ONGOING_REQUESTS = 2 * ServerOptions.max_num_queued_reqs


def application(members: Sequence[Member], api_keys: tuple[str, ...]) -> Application:
    by_name, keys = {member.name: member for member in members}, new_keys()
    options = ServerOptions(model_names=tuple(by_name), api_keys=api_keys)
    bound: dict[str, Application] = {}

    def bind(member: Member) -> Application:
        if member.name not in bound:
            drafters = bind(by_name[member.drafted_by]) if member.drafted_by else None
            drafts = any(other.drafted_by == member.name for other in members)
            bound[member.name] = serve.deployment(
                name=deployment_name(member.name),
                num_replicas=member.replicas,
                ray_actor_options={"num_cpus": member.cpus, "num_gpus": member.gpus},
                max_ongoing_requests=_ONGOING_REQUESTS,
                health_check_period_s=2,
                graceful_shutdown_timeout_s=options.shutdown_timeout,
                logging_config=LOGGING,
            )(Replica).bind(member, keys, drafts, drafters)
        return bound[member.name]

    ingress = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_ONGOING_REQUESTS,
        logging_config=LOGGING,
    )
    return ingress(Ingress).bind({member.name: bind(member) for member in members}, options)


def deployment_name(name: str) -> str:
    """Ray puts it in the names of files and actors. Other characters are spelled by number, so no two names meet."""
    return "model-" + re.sub(r"[^A-Za-z0-9.-]", lambda match: f"_{ord(match[0]):x}_", name)
