"""--report, and the benchmark of both methods together. No speed is asserted."""

import base64
import json
import os
import re
import sys

import pytest

from paceline.bench.charts import Chart
from paceline.bench.html_report import html_report
from paceline.bench.report import Report
from tests.checkpoints import edited_copy

MARKUP = "_<script>window.broken=1</script>$\\frac{$\x00"
VIEW = "--kv-budget", 32, "--kv-window", 16, "--refresh-interval", 5


@pytest.fixture
def model(tiny, tmp_path):
    return edited_copy(tiny, tmp_path / "model", max_position_embeddings=1024)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    return tmp_path / "text"


def titles(path):
    page = path.read_text()
    captions = re.findall("<figcaption>(.*)</figcaption>", page)
    pictures = re.findall(r'base64,([^"]+)', page)
    assert [b"<svg" in base64.b64decode(picture) for picture in pictures] == [True] * len(captions)
    return captions


@pytest.mark.parametrize(
    ("command", "first", "count"),
    [
        ("decode MODEL --num-prompts 2 --max-tokens 8 --repeats 1", "Speed-up by prompt category", 2),
        ("prefill MODEL --prompt-tokens 20 --repeats 1", "Prefill of 20 tokens", 1),
        ("rows MODEL --context 16 --repeats 1", "Cost against rows", 1),
        ("perplexity MODEL TEXT --window-tokens 50 --windows 3", "Perplexity along the text", 1),
        (
            "long MODEL TEXT --context 200 --context 300 --max-tokens 20 --repeats 1 " + " ".join(map(str, VIEW)),
            "Speed against context",
            3,
        ),
        ("plan --verify-ms 10 --draft-ms 1 --concurrency 32 --draft-tokens 1", "Modes against batch size", 2),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_a_benchmarks_plots(cli, model, text, tmp_path, command, first, count):
    words = [{"MODEL": model, "TEXT": text}.get(word, word) for word in command.split()]
    done = cli("bench", *words, "--report", tmp_path / "page.html")
    assert done.status == 0, done.err
    found = titles(tmp_path / "page.html")
    assert (found[0].partition(",")[0], len(found)) == (first, count)
    for caveat in "(simulated)", "the host spends in Python":
        assert (caveat in (tmp_path / "page.html").read_text()) == (words[0] == "plan")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each model needs a core")
@pytest.mark.usefixtures("patient_target")
def test_both_methods_beside_each_alone(cli, model, text, tmp_path):
    flags = "--draft", model, "--draft-tokens", 3, "--context", 300, "--concurrency", 2, "--max-tokens", 60, *VIEW
    flags += "--drafter-cores", 1, "--repeats", 1, "--json", "--report", tmp_path / "page"
    done = cli("bench", "combined", model, text, *flags)
    assert done.status == 0, done.err
    cells = {cell["contender"]: cell for cell in json.loads(done.out)["results"]["cells"]}
    assert {name for name, cell in cells.items() if cell["drift"] is not None} == {"partial", "both"}
    assert cells["plain"]["tokens_per_step"] == 1 < cells["remote"]["tokens_per_step"]
    assert titles(tmp_path / "page") == ["Speed at 300 tokens of context"]
    assert "too few for 4 documents" in cli("bench", "combined", model, text, "--draft", model, "--context", 300).err


def test_it_loads_nothing_and_text_stays_text(browser, tmp_path):
    charts = [Chart.of(MARKUP, "x", "y", [(MARKUP, place, 1.0)]) for place in (MARKUP, 2)]
    report = Report("decode", {}, {}, [[MARKUP], [MARKUP]], [MARKUP], charts)
    arguments = ["bench", "--peer", "http://user:secret@127.0.0.1/v1", MARKUP]
    page, requested = browser.new_page(), []
    page.on("request", lambda request: requested.append(request.url))
    page.set_content(html_report(report, report.document(None), arguments))
    assert page.locator("img").evaluate_all("all => all.map(one => one.naturalWidth > 0)") == [True, True]
    assert page.locator("td").text_content() == MARKUP[:-1]
    assert page.locator("code").text_content().startswith("paceline bench --peer http://127.0.0.1/v1 ")
    assert (page.locator("script").count(), requested) == (0, [])


def test_a_missing_extra_is_reported_before_anything_is_measured(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "paceline[report]" in cli("bench", "rows", "no model", "--report", tmp_path / "page").err
