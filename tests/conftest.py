import atexit
import gc
import importlib.util
import io
import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.startup import sitecustomize

# Only `make gpu-check` uses a GPU. Everything else runs the CUDA back end in Triton's interpreter.
if not os.environ.get("PACELINE_TEST_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

# A shell's background job inherits an ignored SIGINT, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The workers share the cores, and torch's threads would spin while they wait for one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

# tests/native runs the back-end tests again on a sanitized build of the extension.
if kernels_file := os.environ.get("PACELINE_TEST_KERNELS"):
    spec = importlib.util.spec_from_file_location("paceline.backends.cpu._kernels", kernels_file)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

with suppress(ModuleNotFoundError):  # `make gpu-check` does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")

# The folders with the longest files run first, so that no worker is left alone with one at the end.
SLOWEST_FOLDERS = ["native", "cuda", "remote", "distributed", "fleet", "server", "engine", "training", "bench"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(SLOWEST_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


def pytest_collection_finish(session):
    if os.environ.get("TRITON_INTERPRET") == "1" and any(item.get_closest_marker("cuda") for item in session.items):
        with suppress(ModuleNotFoundError):  # Triton exists only for Linux, and each test that needs it will say so
            importlib.import_module("tests.triton_interpreter").speed_up()
    gc.freeze()  # what has been imported stays for good, so later collections need not scan it
    atexit.register(gc.unfreeze)  # extensions report what is never collected as leaked


def fail_on_drafter_failures(records, expected=None):
    """Reads the new records. With no `expected` pattern there must be none; with one, some, and all must match it."""
    failures = [json.loads(line) for line in records.readlines()]
    if unexpected := [failure for failure in failures if not (expected and re.search(expected, failure["message"]))]:
        first = unexpected[0]
        pytest.fail(f"{first['message']} (the first of {len(unexpected)})\n{first['traceback']}", pytrace=False)
    if expected and not failures:
        pytest.fail(f"no drafter failed, but the test is marked drafter_fails({expected!r})", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def drafter_failure_records(tmp_path_factory):
    """The file in which tests/startup/sitecustomize.py records the drafters' exceptions, open for reading."""
    path = tmp_path_factory.mktemp("drafters") / "failures.jsonl"
    path.touch()
    with pytest.MonkeyPatch.context() as patch, path.open() as records:
        patch.setenv("PACELINE_TEST_DRAFTER_FAILURES", str(path))
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        yield records
        fail_on_drafter_failures(records)


@pytest.fixture(scope="module", autouse=True)
def _between_modules(drafter_failure_records):
    gc.collect()  # frees the last module's engines, with their threads and memory
    gc.freeze()  # The rest, such as what that module imported, stays for good.
    yield
    fail_on_drafter_failures(drafter_failure_records)


@pytest.fixture(autouse=True)
def _drafters_fail_only_where_expected(request, drafter_failure_records):
    """An exception in a drafter fails the test, unless the test is marked `drafter_fails` with a pattern for it."""
    fail_on_drafter_failures(drafter_failure_records)  # these come from the set-up of shared fixtures
    yield
    marker = request.node.get_closest_marker("drafter_fails")
    fail_on_drafter_failures(drafter_failure_records, marker.args[0] if marker else None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_cousin(tmp_path_factory):
    """The same model with noise on its weights: a drafter that is often right."""
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("cousin"), noise=0.005)


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """The folders of two LoRA adapters of `tiny`, by name. The second has a chat template of its own."""
    from tests.adapters import OWN_TEMPLATE, write_adapter

    folders = {"a": write_adapter(tmp_path_factory.mktemp("a"), tiny, 1)}
    folders["org/b"] = write_adapter(tmp_path_factory.mktemp("b"), tiny, 2, rank=7)
    (folders["org/b"] / "chat_template.jinja").write_text(OWN_TEMPLATE)
    return folders


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A long context, and enough layers that two of them are a small part of its KV."""
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=7, max_position_embeddings=1280)


@pytest.fixture(scope="session")
def speculators():
    from tests import speculators_oracle

    return speculators_oracle


@pytest.fixture(scope="session")
def plain(tiny):
    from tests.engines import load

    return load(tiny, draft="none")


@pytest.fixture(scope="session")
def self_drafting(tiny):
    from tests.engines import load_self_drafting

    return load_self_drafting(tiny)


@pytest.fixture(scope="session")
def real_plain():
    """SmolLM2-135M with no drafter."""
    from tests.engines import REAL_MODEL, load

    return load(REAL_MODEL, draft="none", quantization="int8")


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A hub with the one repository a/b. Set its `files`."""
    from tests.hub import serve

    with serve(tmp_path_factory.mktemp("cache"), monkeypatch) as server:
        yield server


@pytest.fixture
def patient_target(monkeypatch):
    """For every test whose outcome would otherwise depend on how soon a remote drafter answers."""
    from tests.spec_decode.remote.patience import make_targets_patient

    make_targets_patient(monkeypatch)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from tests.programs import need

    need("chromium")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[loopback_only])


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process."""
    from paceline.cli.main import main
    from tests.engine_on_thread import keep_engines_in_this_process

    keep_engines_in_this_process(monkeypatch)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=caught.value.code or 0, out=out, err=err)

    return run
