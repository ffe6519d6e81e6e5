"""`paceline fleet` by itself and on a real Ray cluster. The tests share each fleet, and the last stops it."""

import ipaddress
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.fleet.file import read_fleet
from paceline.fleet.local import replica_loads
from tests.engines import endless, greedy, load
from tests.server.servers import HELLO, events, eventually
from tests.spec_decode.remote.fleet import free_port

PROMPT = "Once upon a time"


def write_fleet(folder, **models):
    (path := folder / "fleet.yaml").write_text(json.dumps({"version": 1, "models": models}, default=str))
    return path


@pytest.fixture(scope="module", params=["local", "ray"])
def fleet(request, tiny, adapters, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("fleet"), free_port()
    options = {"draft": "none", "draft_tokens": 4, "draft_mode": "ordinary"}
    file = write_fleet(
        folder,
        **{"org/large": {"model": tiny, "cpus": 0.1, "replicas": 2, "drafted_by": "small", "options": options}},
        small={"model": tiny, "cpus": 0.1, "options": {"lora_modules": {"tuned": adapters["a"]}}},
    )
    is_on_ray = request.param == "ray"
    command = [sys.executable, "-m", "tests.fleet.private_cluster" if is_on_ray else "paceline", "fleet", file]
    command += ["--port", str(port), "--api-key", "secret", *["--address=auto"] * is_on_ray]
    url, log = f"http://127.0.0.1:{port}", folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
        httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, timeout=60, trust_env=False) as http,
    ):
        try:
            eventually(lambda: "Serving at" in log.read_text() or process.poll() is not None, seconds=240)
            assert process.poll() is None, log.read_text()
            yield SimpleNamespace(http=http, url=url, log=log, process=process, is_on_ray=is_on_ray)
        finally:
            process.terminate()


def ask(fleet, model="org/large", **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    return fleet.http.post("/v1/completions", json=body | fields)


def accepted(fleet, plain):
    answer = ask(fleet).json()
    assert answer["choices"][0]["text"] == plain.generate(PROMPT, endless(40))[0].text
    return answer["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]


def series(fleet, name):
    samples = [
        one for family in text_string_to_metric_families(fleet.http.get("/metrics").text) for one in family.samples
    ]
    return [one for one in samples if one.name == f"paceline:{name}"]


def processes(fleet):
    return psutil.Process(fleet.process.pid).children(recursive=True)


def drafter(fleet):
    """Returns the actor on Ray, and otherwise the engine's process, which alone listens for targets."""
    (found,) = [
        one
        for one in processes(fleet)
        if (
            "model-small" in "".join(one.cmdline())
            if fleet.is_on_ray
            else any("paceline-" in link.laddr for link in one.net_connections("unix"))
        )
    ]
    return found


def test_the_official_client_reaches_every_model(fleet, plain):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="secret", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["org/large", "small", "tuned"]
        assert client.models.retrieve("org/large").max_model_len == 256
        for model in "org/large", "small":
            chunks = list(
                client.chat.completions.create(model=model, messages=HELLO, temperature=0, max_tokens=20, stream=True)
            )
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert (chunks[0].model, text) == (model, plain.chat(HELLO, greedy(20))[0].text)


def test_the_page_and_the_health_check_know_every_model(fleet):
    assert "<html" in fleet.http.get("/").text
    assert fleet.http.get("/page/state", params={"model": "tuned"}).json()["has_chat_template"]
    assert fleet.http.get("/health").json()["models"] == {"org/large": True, "small": True}


def test_an_adapter_is_chosen_by_its_name(fleet, adapters):
    expected = load(adapters["a"], draft="none").generate(PROMPT, endless(40))[0].text
    assert ask(fleet, "tuned").json()["choices"][0]["text"] == expected
    assert fleet.http.get("/v1/models/tuned").json()["parent"] == "small"


def test_refusals_have_openais_shape(fleet):
    for response, status, field in [
        (fleet.http.get("/v1/models", headers={"Authorization": "Bearer wrong"}), 401, None),
        (ask(fleet, "other"), 404, "model"),
        (ask(fleet, 5), 400, "model"),
        (ask(fleet, temperature=-1), 400, "temperature"),
        (fleet.http.post("/v1/completions", content=b"\xff{"), 400, None),
        (fleet.http.get("/v2"), 404, None),
    ]:
        assert (response.status_code, response.json()["error"]["param"]) == (status, field)


def test_a_stored_response_is_found_by_every_replica(fleet):
    def create(**fields):
        response = fleet.http.post("/v1/responses", json={"max_output_tokens": 4, "temperature": 0} | fields)
        assert response.is_success, response.text
        return response.json()

    first = create(input="a")
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    for _ in range(10):  # Ray chooses the replica at random.
        create(input="b", previous_response_id=first["id"])
        create(input=[*HELLO, reference, *HELLO])


def test_a_client_that_leaves_frees_its_request(fleet):
    body = {"prompt": ["abc"] * 4, "n": 64, "max_tokens": 250, "ignore_eos": True, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    eventually(
        lambda: any(one.value for one in series(fleet, "request_success_total") if "abort" in one.labels.values())
    )
    assert len({tuple(one.labels.values()) for one in series(fleet, "num_requests_running")}) == 3


def test_all_its_sockets_are_on_loopback(fleet):
    ends = [
        end.ip for one in processes(fleet) for link in one.net_connections() for end in (link.laddr, link.raddr) if end
    ]
    assert len(ends) > 10 if fleet.is_on_ray else not ends
    assert {end for end in ends if not ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback} == set()


def test_killing_the_drafter_fails_no_request_and_speculation_resumes(fleet, plain):
    eventually(lambda: accepted(fleet, plain) > 10)
    with ThreadPoolExecutor(4) as pool:
        under_way = [pool.submit(accepted, fleet, plain) for _ in range(12)]
        under_way[0].result()
        drafter(fleet).kill()
        for request in under_way:
            request.result()
    assert not fleet.is_on_ray or accepted(fleet, plain) == 0  # Without Ray, it may be back already.
    eventually(lambda: time.sleep(0.5) or accepted(fleet, plain) > 10, seconds=180)
    eventually(lambda: len(series(fleet, "remote_draft_failures_total")) == 2)  # An old address is forgotten.


def test_a_stream_whose_replica_dies_ends_with_an_error(fleet):
    body = {"model": "small", "prompt": ["abc"] * 4, "n": 64, "max_tokens": 250, "ignore_eos": True, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=body) as response:
        parts = response.iter_text()
        first = next(parts)
        drafter(fleet).kill()
        message = events(SimpleNamespace(text=first + "".join(parts)))[-1]["error"]["message"]
    assert ("was lost" if fleet.is_on_ray else "engine has failed") in message


def test_sigterm_leaves_no_process_and_no_prompt_in_the_log(fleet):
    started = processes(fleet)
    fleet.process.send_signal(signal.SIGTERM)
    assert fleet.process.wait(120) == 0
    eventually(lambda: not any(map(is_alive, started)))
    assert PROMPT not in (log := fleet.log.read_text())
    assert re.search(r"route=/v1/completions status=200 .* model=org/large .* output_tokens=40 outcome=finished", log)
    assert re.search(r"route=/v1/completions status=400 .* field=temperature", log)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_missing_model_ends_the_start(tmp_path):
    file = write_fleet(tmp_path, large={"model": tmp_path / "missing"})
    command = [sys.executable, "-m", "paceline", "fleet", file, "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert re.match("error: .*missing", done.stderr.splitlines()[-1])


def test_each_replica_gets_gpus_of_its_own_unless_it_asks_for_a_share(tmp_path):
    share = {"gpus": 0.4, "replicas": 3, "options": {"kv_cache_memory_bytes": 10**9}}
    file = write_fleet(tmp_path, a=share, b={"gpus": 2, "options": {"tensor_parallel_size": 2}}, c={"gpus": 1}, d={})
    gpus = [load.gpus for loads in replica_loads(read_fleet(file), "folder").values() for load in loads]
    assert gpus == [(0,), (0,), (1,), (2, 3), (4,), ()]
