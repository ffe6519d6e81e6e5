"""The Grafana dashboard's queries, in a real Prometheus that scrapes a server."""

import json
import math
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from tests.programs import need
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import free_port

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())


def test_every_query_gives_a_number(server, tmp_path):
    need("prometheus")
    job = {"job_name": "paceline", "scrape_interval": "500ms", "static_configs": [{"targets": [server.url[7:]]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    unanswered = {target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]}
    assert len(unanswered) > 10

    def are_all_answered(http):
        assert server.complete(max_tokens=8, ignore_eos=True).is_success
        with suppress(httpx.ConnectError, json.JSONDecodeError):  # Prometheus is still starting.
            for expression in list(unanswered):
                query = expression.replace("$model", ".*").replace("$__rate_interval", "1m")
                results = http.get("/api/v1/query", params={"query": query}).json()["data"]["result"]
                if not (results and all(math.isfinite(float(result["value"][1])) for result in results)):
                    return False
                unanswered.remove(expression)
        return not unanswered

    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with (
        subprocess.Popen(command, cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
    ):
        try:
            eventually(lambda: are_all_answered(http))
        finally:
            process.kill()
