import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from paceline import OptionError, PacelineError
from tests.engines import assert_idle, complete, endless, load, outcome, random_prompt, runtime_with

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_command_line_does_not_import_torch_to_start():
    script = "import sys, paceline.cli.main; print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_source_tree_that_is_not_installed_knows_its_version():
    script = "import importlib.metadata as m; m.version = None; from paceline.cli.main import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "--version"], text=True)
    assert version("paceline") in printed


def test_a_batch_makes_collections_rare_and_puts_the_threshold_back(plain):
    runtime, usual, during = plain._runtime, gc.get_threshold(), []
    requests = runtime.input_processor.create_requests("a", endless(2))
    runtime.sync_engine.results([requests], on_result=lambda: during.append(gc.get_threshold()[0]))
    assert during[0] > usual[0]
    assert gc.get_threshold() == usual


def test_every_spelling_of_a_prompt_gives_one_answer(plain):
    (expected,) = plain.generate(["<|turn|>user:Hello<|turn|>assistant:"], endless(9))
    results = plain.generate(expected.prompt_token_ids, endless(9)) + plain.chat(HELLO, endless(9))
    results += plain.chat([HELLO, HELLO], endless(9))
    assert [outcome(result) for result in results] == [outcome(expected)] * 4
    assert plain.generate([]) == []


def test_a_stream_joins_to_the_result(self_drafting):
    (expected,) = self_drafting.chat(HELLO, endless(30, logprobs=1))
    pieces = list(self_drafting.stream(HELLO, endless(30, logprobs=1)))
    assert "".join(pieces) == "".join(piece.text for piece in pieces) == expected.text
    assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == expected.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_streams_interleave_and_an_abandoned_one_is_freed(self_drafting):
    kept, dropped = (self_drafting.stream(prompt, endless(100)) for prompt in "ab")
    text = next(kept)
    next(dropped)
    other = self_drafting.generate("a", endless(100))[0].text
    assert text + "".join(kept) == other
    dropped = self_drafting.stream("b", endless(100))
    next(dropped)
    del dropped
    assert_idle(self_drafting._runtime)


def test_threads_share_one_model(plain, self_drafting):
    prompts = [random_prompt(10 + seed, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: self_drafting.generate(prompt, endless(30))[0], prompts))
    assert list(map(outcome, results)) == list(map(outcome, plain.generate(prompts, endless(30))))


def test_the_model_works_after_an_interrupt_in_mid_step(tiny, plain, monkeypatch):
    llm = load(tiny)
    bystander = llm.stream("b", endless(50))
    next(bystander)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._runtime.engine.table, "verify", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(random_prompt(40), endless(9))
    with pytest.raises(PacelineError, match="interrupted"):
        list(bystander)
    assert_idle(llm._runtime)
    assert outcome(llm.generate(random_prompt(40), endless(9))[0]) == outcome(
        plain.generate(random_prompt(40), endless(9))[0]
    )


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("", {}, "empty"),
        ("a" * 256, {}, "256 tokens leave no room in the context of 256"),
        ("a" * 10**7, {}, "more than 256 tokens"),
        ("a\ud800", {}, "not valid Unicode"),
        ([5, 258], {}, "0 to 257, not 258"),
        ([5, "a"], {}, "token id in prompt"),
        (None, {}, "text or a list of token ids"),
        ("a", {"logit_bias": {258: 1}}, "token id in logit_bias"),
        ("a", {"stop_token_ids": [258]}, "token id in stop_token_ids"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_refused_before_any_runs(plain, prompt, settings, words):
    with pytest.raises(OptionError, match=words):
        plain.generate(["fine", prompt], endless(5, **settings))
    assert_idle(plain._runtime)


def test_bad_messages_are_refused(plain):
    for messages in [], "Hello", [{"role": "user"}], [{"role": "user", "content": 3}]:
        with pytest.raises(OptionError, match="messages must be"):
            plain.chat(messages)


def test_closing_frees_the_model(tiny):
    import weakref

    with load(tiny) as llm:
        llm.generate("a", endless(3))
        model = weakref.ref(llm._runtime.engine.runner)
    assert model() is None
    with pytest.raises(PacelineError, match="closed"):
        llm.generate("a")


def test_closing_ends_an_open_stream_with_an_error(tiny):
    with load(tiny, draft="none") as llm:
        pieces = llm.stream("a", endless(50))
        next(pieces)
    with pytest.raises(PacelineError, match="closed before the answer was finished"):
        next(pieces)


def test_ctrl_c_at_any_line_of_a_step_leaves_the_engine_whole(tiny):
    runtime = runtime_with(tiny, is_behind=True, draft="lookup", draft_tokens=3, max_num_seqs=2)
    prompts, params, lines = [random_prompt(18), [5, 6, 7] * 2], [endless(4), endless(3)], set()

    def answers(interrupted_line=None):
        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("/scheduler.py", "/request.py", "/allocator.py")):
                return None
            lines.add(line := (frame.f_code, frame.f_lineno))
            if line == interrupted_line:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return trace

        sys.settrace(trace)
        try:
            return [result.token_ids for result in complete(runtime, prompts, params)]
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
            assert_idle(runtime)

    expected = answers()
    assert [answers(line) for line in list(lines)].count(None) > 100
    assert answers() == expected


def test_ctrl_c_does_not_wait_for_a_prefill(tiny, monkeypatch):
    llm, reached = load(tiny), []
    monkeypatch.setattr(
        llm._runtime.engine.runner, "run", lambda *_: reached.append(signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_prompt(40), endless(9))
    assert not reached
