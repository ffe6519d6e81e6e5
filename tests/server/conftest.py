import pytest

from tests.engines import REAL_MODEL, runtime_with
from tests.server.servers import serving
from tests.server.thinker import write_thinker


@pytest.fixture(scope="module")
def server(tiny):
    with serving(runtime_with(tiny, draft=(str(tiny), "lookup"), draft_tokens=5, draft_quantization="none")) as running:
        yield running


@pytest.fixture(scope="session")
def real():
    """SmolLM2-135M as its own drafter."""
    with serving(
        runtime_with(REAL_MODEL, draft=(REAL_MODEL, "lookup"), draft_tokens=5, quantization="int8")
    ) as running:
        yield running


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))
