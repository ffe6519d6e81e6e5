import json
import shutil
import subprocess
import sys

import pytest

from paceline.cli.results_file import ResultsFile
from tests.engines import endless


@pytest.fixture
def batch(cli, tiny, tmp_path):
    def run(lines, *flags):
        (tmp_path / "in").write_text(
            "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
        )
        files = "--input", tmp_path / "in", "--output", tmp_path / "out"
        return cli("generate", tiny, *files, "--raw", "--temperature", 0, "--max-tokens", 6, "--ignore-eos", *flags)

    return run


def records(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]


def test_bad_lines_are_reported_by_number_and_the_rest_answered_in_order(batch, plain, tmp_path):
    messages = [{"role": "user", "content": "b"}]
    good = [
        {"prompt": "a", "id": "x", "max_tokens": 30},
        {"messages": messages},
        {"prompt": [5, 6], "n": 2, "logprobs": 1},
    ]
    bad = ["{oops", {"promt": "a"}, {"prompt": "a" * 300}, {"prompt": "a", "top_p": 5}, {"prompt": 3}, {"id": 1}]
    done = batch([good[0], "", *bad, *good[1:]])
    found = records(tmp_path)
    assert done.status == 1
    assert [record["line"] for record in found] == [1, *range(3, 11)]
    for record, words in zip(
        found[1:], ["JSON", "mean 'prompt'", "context", "top_p", "prompt must", "either"], strict=False
    ):
        assert words in record["error"]
        assert f"line {record['line']} of {tmp_path / 'in'}: {record['error']}" in done.err
    assert (found[0]["id"], found[0]["text"]) == ("x", plain.generate("a", endless(30))[0].text)
    assert found[-2]["token_ids"] == plain.chat(messages, endless(6))[0].token_ids
    assert [len(choice["logprobs"]) for choice in found[-1]["outputs"]] == [6, 6]


def test_an_interrupted_batch_keeps_what_was_finished_and_resumes(batch, tmp_path, monkeypatch):
    lines = [{"prompt": prompt, "max_tokens": 20 - 2 * index} for index, prompt in enumerate("aabcd")] * 2
    batch(lines)
    expected = records(tmp_path)
    (tmp_path / "out").unlink()
    add, added = ResultsFile.add, []

    def add_then_interrupt(self, line, fields):
        add(self, line, fields)
        added.append(line)
        if len(added) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(ResultsFile, "add", add_then_interrupt)
    assert batch(lines).status == 130
    assert len(records(tmp_path)) == 3
    with (tmp_path / "out").open("a") as file:
        file.write('{"version": 1, "li')  # as a crash would leave it
    assert batch(lines).status == 0
    assert (records(tmp_path), sorted(added)) == (expected, list(range(1, 11)))


def test_a_mended_input_reruns_only_what_is_new(batch, tmp_path):
    batch(["{oops", {"prompt": "a"}])
    done = batch([{"prompt": "b"}, {"prompt": "c"}, {"prompt": "a"}])
    assert (done.status, [record["line"] for record in records(tmp_path)]) == (0, [1, 2, 3])
    assert "1 of 3 prompts are already answered" in done.err


def test_results_of_another_run_are_never_overwritten(batch, tmp_path):
    batch([{"prompt": "a"}])
    ours = (tmp_path / "out").read_text()
    cases = [(ours, "another prompt, model or sampling"), ("my notes", "not a Paceline result")]
    for content, words in [*cases, (ours.replace('"version": 1', '"version": 2'), "newer Paceline")]:
        (tmp_path / "out").write_text(content)
        done = batch([{"prompt": "a"}], "--seed", 1)
        assert (done.status, (tmp_path / "out").read_text()) == (1, content)
        assert words in done.err


@pytest.mark.parametrize(
    "flag",
    [
        "--quantization=int8",
        "--dtype=bfloat16",
        "--kv-cache-dtype=int8",
        '--hf-overrides={"rope_theta": 5}',
        "--verify=partial",
        "--load-format=dummy",
        "--revision=other",
        "--allow-control-tokens",
    ],
)
def test_results_with_other_engine_options_are_refused(batch, tmp_path, flag):
    batch([{"prompt": "a"}], "--draft=none")
    ours = (tmp_path / "out").read_text()
    done = batch([{"prompt": "a"}, {"prompt": "b"}], flag)
    assert (done.status, (tmp_path / "out").read_text()) == (1, ours)
    assert f"another {flag.partition('=')[0]};" in done.err


def test_options_that_change_no_answer_may_change(batch):
    batch([{"prompt": "a"}], "--quantization=int8")
    assert batch([{"prompt": "a"}]).status == 1
    flags = "--draft=none", "--threads=1", "--max-model-len=99", "--verify=deferred", "--kv-budget=32"
    assert "1 of 1 prompts are already answered" in batch([{"prompt": "a"}], "--quantization=int8", *flags).err


def test_a_template_or_a_model_is_known_by_its_content(cli, tiny, tiny_cousin, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (tmp_path / "in").write_text('{"prompt": "a"}')

    def run(template, name="template"):
        (tmp_path / name).write_text(template)
        files = "--input", tmp_path / "in", "--output", model / "out.json", "--chat-template", tmp_path / name
        return cli("generate", model, *files, "--max-tokens=1")

    template = "{{ messages[0].content }}"
    assert run(template).status == run(template, "moved").status == 0
    assert "another --chat-template;" in run(template + "?").err
    shutil.copy(tiny_cousin / "model.safetensors", model)
    assert "another model;" in run(template).err


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_batch_that_is_killed_while_it_sorts_leaves_no_file(batch, tiny, tmp_path, has_unnamed_files):
    """Where files must have a name, the next run removes it."""
    batch([{"prompt": "a"}])
    ours = (tmp_path / "out").read_text()
    program = "import os; from paceline.cli.main import main; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    program += "main()" if has_unnamed_files else "os.O_TMPFILE = os.O_DIRECTORY; main()"  # as an old kernel reads it
    flags = "--input=in", "--output=out", "--raw", "--temperature=0", "--max-tokens=6", "--ignore-eos"
    assert subprocess.run([sys.executable, "-c", program, "generate", tiny, *flags], cwd=tmp_path).returncode == -9
    if not (has_unnamed_files and sys.platform == "linux"):
        assert len(list(tmp_path.iterdir())) == 3
        batch([{"prompt": "a"}])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    assert (tmp_path / "out").read_text() == ours


def test_a_results_file_of_format_1_resumes(cli, tmp_path):
    stored = '{"version": 1, "line": 1, "text": "b", "finish_reason": "length", "token_ids": [5], '
    stored += '"prompt_tokens": 1, "key": "0d9f54663112c73b"}\n'
    (tmp_path / "in").write_text('{"prompt": "a"}\n')
    (tmp_path / "out").write_text(stored)
    done = cli("generate", "/a/model", "--input", tmp_path / "in", "--output", tmp_path / "out", "--max-tokens", 1)
    assert (done.status, (tmp_path / "out").read_text()) == (0, stored)


def test_with_no_output_file_results_go_to_stdout(cli, tiny, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a"}\n')
    done = cli("generate", tiny, "--input", tmp_path / "in", "--max-tokens", 2, "--ignore-eos")
    assert len(json.loads(done.out)["token_ids"]) == 2
