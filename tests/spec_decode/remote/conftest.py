import pytest

from tests.spec_decode.remote.fleet import ServerProcess, drafter_thread, free_address


@pytest.fixture
def server_process(tmp_path):
    """Makes server processes, not yet started, and ends them afterwards."""
    made = []

    def make(model, *flags):
        made.append(ServerProcess(model, tmp_path / f"server-{len(made)}.log", *flags))
        return made[-1]

    yield make
    for server in made:
        server.kill()
        server.http.close()


@pytest.fixture
def drafter_process(server_process, tiny):
    def make(*flags, model=tiny, address=None):
        address = address or free_address()
        server = server_process(model, "--draft-listen", address, *flags)
        server.address = address
        return server

    return make


@pytest.fixture(scope="module")
def twin(tiny):
    """The target's own model as its drafter."""
    with drafter_thread(tiny) as running:
        yield running


@pytest.fixture(scope="module")
def cousin(tiny_cousin):
    with drafter_thread(tiny_cousin) as running:
        yield running
