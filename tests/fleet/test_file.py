import pytest

from paceline.errors import FileError
from paceline.fleet.application import deployment_name
from paceline.fleet.file import read_fleet

RELEASED = """\
version: 1
models:
  org/large:
    replicas: 2
    gpus: 4
    cpus: 8
    drafted_by: 1.5
    options:
      <<: &shared {quantization: int8}
      tensor_parallel_size: 4
  1.5:
    model: org/small
    options: *shared
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1(tmp_path, encoding):
    (path := tmp_path / "fleet.yaml").write_text(RELEASED, encoding, newline="\r\n")
    large, small = read_fleet(path)
    assert (large.name, large.model, large.replicas, large.drafted_by) == ("org/large", "org/large", 2, "1.5")
    assert (large.gpus, large.options.device, large.options.threads, large.options.draft) == (4, "cuda", 2, ("lookup",))
    assert (small.name, small.model, small.replicas, small.cpus, small.options.device) == (
        "1.5",
        "org/small",
        1,
        1,
        "cpu",
    )
    assert large.options.quantization == small.options.quantization == "int8"


def test_an_empty_option_is_one_left_out(tmp_path):
    text = "version: 1\nmodels:\n  a: {cpus: 3, drafted_by: b, options: {threads: , draft: }}\n  b:\n"
    (path := tmp_path / "fleet.yaml").write_text(text)
    options = read_fleet(path)[0].options
    assert (options.threads, options.draft) == (3, ("lookup",))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a fleet file"),
        ("version: 2", "upgrade Paceline"),
        ("version: 1\nmodel: {}", "did you mean 'models'"),
        ("version: 1\nmodels: [a]", "a mapping from names to models"),
        ("version: 1\nmodels:\n  a: {}\n  a: {}", "line 4 .* come once"),
        ("version: 1\nmodels: {a: [}", "line 2 "),
        ("version: !!python/object/apply:os.getpid []", "line 1 "),
        ("version: 2026-13-45", "not valid YAML"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param(BOMB, "over 10,000 values", id="aliases"),
        pytest.param("#" * 300_000, "larger than", id="large"),
    ],
)
def test_a_bad_file(tmp_path, text, words):
    (path := tmp_path / "fleet.yaml").write_text(text)
    with pytest.raises(FileError, match=words):
        read_fleet(path)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{replica: 2}", "did you mean 'replicas'"),
        ("{replicas: 0}", "replicas must be"),
        ("{cpus: .nan}", "cpus must be"),
        ("{gpus: 2}", "one for each rank"),
        ("{gpus: 0.5}", "needs the option kv_cache_memory_bytes"),
        ("{options: {device: cuda}}", "follows from gpus"),
        ("{options: {quantization: int3}}", "quantization must be"),
        ("{drafted_by: smal}", "did you mean 'small'"),
        ("{drafted_by: large}", "circle"),
        ("{drafted_by: small, options: {draft: other}}", "lookup or none"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, entry, words):
    (path := tmp_path / "fleet.yaml").write_text(f"version: 1\nmodels:\n  small:\n  large: {entry}")
    with pytest.raises(FileError, match=f"model 'large': .*{words}"):
        read_fleet(path)


def test_names_stay_apart_in_ray():
    assert len({deployment_name(name) for name in ["a/b", "a_b", "a_2f_b", "a#b"]}) == 4
