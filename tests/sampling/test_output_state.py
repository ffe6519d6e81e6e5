from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from paceline.backends.segments import ints
from paceline.engine.output_processor import OutputProcessor
from paceline.engine.outputs import join_outputs
from paceline.engine.step_output import StepOutput
from paceline.sampling.output_state import Detokenizer, OutputState
from paceline.sampling.stop_strings import StopStrings
from tests.engines import greedy

KNOWN_TEXTS = defaultdict(dict)  # shared by all examples, as it is by all requests


def answer_of(decode, max_tokens, stops=(), min_tokens=0, prompt=()):
    return OutputState(
        Detokenizer(decode, prompt, KNOWN_TEXTS[decode]),
        stops=StopStrings(stops, {}) if stops else None,
        end_tokens={-1},
        min_tokens=min_tokens,
        max_tokens=max_tokens,
    )


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def stream(answer, tokens, cuts=None):
    pieces = []
    ends = [index + 1 for index in range(len(tokens)) if cuts is None or index in cuts or index == len(tokens) - 1]
    for start, end in pairwise([0, *ends]):
        answer.add_all(list(tokens[start:end]))
        pieces.append(answer.take_text())
        if answer.finish_reason:
            break
    return pieces


@given(
    st.text("ab😀", min_size=1, max_size=20),
    st.lists(st.text("ab😀", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 80)),
)
def test_the_text_ends_before_the_first_stop_wherever_steps_cut_it(text, stops, cuts):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    answer = answer_of(decode_bytes, len(text.encode()), stops)
    assert "".join(stream(answer, text.encode(), cuts)) == (text[: min(ends)[1]] if ends else text)
    assert answer.finish_reason == ("stop" if ends else "length")


@given(st.binary(min_size=1, max_size=12))
def test_broken_bytes_read_as_they_would_all_at_once(data):
    assert "".join(stream(answer_of(decode_bytes, len(data)), data)) == decode_bytes(data)


def test_text_is_held_only_while_it_may_begin_a_stop():
    assert stream(answer_of(decode_bytes, 9, ["6, 7"]), b"56, 86\xff"[:6] + b"xyz") == [
        "5",
        "",
        "",
        "",
        "6, 8",
        "",
        "6x",
        "y",
        "z",
    ]


def test_an_end_token_flushes_what_was_held():
    answer = answer_of(decode_bytes, 9, ["ab"])
    assert stream(answer, [ord("a"), -1, ord("b")]) == ["", "a"]
    assert (answer.finish_reason, answer.stop_reason) == ("stop", -1)


def test_a_stop_within_min_tokens_is_ordinary_text():
    assert "".join(stream(answer_of(decode_bytes, 9, [","], min_tokens=4), b"1,2,3,4,5")) == "1,2,3"


@pytest.mark.parametrize("tokens", [[1, 2, 3, 4, 5, 1], [0, 1, 0, 0, 1], [6, 6, 1], [2, 3, 4, 5, 2, 3, 4, 5, 1]])
def test_sentencepiece_keeps_its_spaces_and_byte_fallback(tokens):
    pieces = ["<s>", "▁word", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "▁"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    text = "".join(stream(answer_of(tokenizer.decode, len(tokens), prompt=[0, 1]), tokens))
    assert "word" + text == tokenizer.decode([0, 1, *tokens])


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"), [("<|turn|>", "a"), ("<|turn|>c", "a<|turn|>b"), ("b<|turn|>", "a<|turn|>"), ("<|turn|>x", None)]
)
def test_a_stop_may_name_a_special_token(plain, skips, stop, text):
    processor, whole = plain._runtime.input_processor, "a<|turn|>b<|turn|>c"
    tokens = processor.tokenizer.encode(whole)
    (request,) = processor.create_requests("x", greedy(len(tokens), stop=stop, skip_special_tokens=skips))
    expected = (text or whole).replace("<|turn|>", "") if skips else text or whole
    output_processor, row = OutputProcessor(processor.tokenizer), ints([request.request_id])
    output_processor.add(request.spec)
    steps = [StepOutput(row, ints([[token]]), ints([[0]]), ints([0]), {}) for token in tokens]
    output = join_outputs([output for step in steps for output in output_processor.process(step)])
    assert (output.text, output.stop_reason) == (expected, text and stop)
