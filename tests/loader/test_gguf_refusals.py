"""A GGUF file that cannot be used gets one line with the cause."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from paceline import ModelError, OptionError
from paceline.loader.gguf.header import read_header
from tests.engines import greedy, load
from tests.gguf_files import as_gguf, convert
from tests.loader.test_gguf import CHAT, open_weights
from tests.loader.test_loading import refusal

DOWN = "blk.0.ffn_down.weight"
QUERY = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    return as_gguf(tiny, tmp_path_factory.mktemp("gguf") / "a.gguf").read_bytes()


def saved(tmp_path, data):
    (path := tmp_path / "a.gguf").write_bytes(data)
    return path


def replaced(data, offset, layout, value):
    return data[:offset] + struct.pack(layout, value) + data[offset + struct.calcsize(layout) :]


def after(data, name):
    return data.index(name.encode()) + len(name)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.type": "mmproj"}, "vision projector"),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2."),
        ({"llama.block_count": 1}, "has the tensor blk.1."),
        ({"llama.embedding_length": 128}, "rope.dimension_count"),
        ({"llama.feed_forward_length": 128}, "where its metadata needs"),
        ({"llama.expert_count": 8}, "'llama.expert_count' = 8"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "split rule 'unheard-of'"),
        ({"tokenizer.ggml.pre": None}, "--tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, "the kind 'bert'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "merges of tokens that its vocabulary lacks"),
        ({"tokenizer.ggml.tokens": 7}, "is not a list of strings"),
    ],
)
def test_metadata(tiny, tmp_path, metadata, words):
    assert words in refusal(as_gguf(tiny, tmp_path / "a.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({DOWN: None}, f"lacks the tensor {DOWN}"),
        ({"blk.0.ssm_a": np.ones(4, np.float32)}, "has the tensor blk.0.ssm_a"),
        ({QUERY: np.ones((64, 64), np.int32)}, "has the type I32"),
        ({QUERY: (np.full((64, 36), 255, np.uint8), gguf.GGMLQuantizationType.Q4_0)}, "holds NaN"),
        ({QUERY: (np.full((64, 40), 255, np.uint8), gguf.GGMLQuantizationType.Q4_1)}, "holds NaN"),
    ],
)
def test_tensors(tiny, tmp_path, tensors, words):
    assert words in refusal(as_gguf(tiny, tmp_path / "a.gguf", tensors=tensors))


DAMAGE = {
    "has GGUF version 1": lambda data: replaced(data, 4, "<I", 1),
    "big-endian": lambda data: replaced(data, 4, ">I", 3),
    "1,099,511,627,776 tensors": lambda data: replaced(data, 8, "<Q", 2**40),
    "1,099,511,627,776 metadata keys": lambda data: replaced(data, 16, "<Q", 2**40),
    "its header reaches byte": lambda data: replaced(data, 24, "<Q", 2**40),
    "1,073,741,824 items": lambda data: replaced(data, after(data, "tokenizer.ggml.token_type") + 8, "<Q", 2**30),
    "its tensors end at byte": lambda data: data[:-100],
    "overlaps another": lambda data: replaced(data, after(data, DOWN) + 12, "<Q", 2**30),
    "unknown ggml type 140": lambda data: replaced(data, after(data, DOWN) + 20, "<I", 140),
    "not a GGUF file": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_header_is_refused_before_anything_large_is_allocated(data, tmp_path, words):
    path = saved(tmp_path, DAMAGE[words](data))
    assert words in refusal(path)
    tracemalloc.start()
    with pytest.raises(ModelError):
        read_header(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**20


def test_a_file_that_is_cut_anywhere(data, tmp_path):
    for length in [*range(4, 80), *range(80, len(data) - 32, 997)]:
        with pytest.raises(ModelError, match="cut short"):
            open_weights(saved(tmp_path, data[:length]))


def test_a_changed_byte_of_the_header_is_refused_or_harmless(data, tmp_path):
    tensors_start = min(tensor.offset for tensor in read_header(saved(tmp_path, data)).tensors)
    offsets = [*range(after(data, "tokenizer.ggml.tokens") + 16), *range(tensors_start - 400, tensors_start)]
    generator, num_refused = random.Random(0), 0
    for offset in generator.sample(offsets, 120):
        try:
            open_weights(saved(tmp_path, replaced(data, offset, "B", generator.randrange(256))))
        except ModelError:
            num_refused += 1
    assert num_refused > 60


def test_the_parts_of_a_split_file(tiny, tmp_path):
    convert(tiny, tmp_path / "a.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert "give the first part" in refusal(second)
    third.replace(second)
    assert "is not part 2 of 3" in refusal(first)
    second.unlink()
    assert f"part 2 of 3 of {first} is missing" in refusal(first)


def test_a_file_that_does_not_exist(tmp_path):
    assert "there is no file" in refusal(tmp_path / "a.gguf")


def test_a_template_runs_in_the_sandbox(tiny, tmp_path):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    llm = load(as_gguf(tiny, tmp_path / "a.gguf", metadata={"tokenizer.chat_template": template}), draft="none")
    with pytest.raises(OptionError, match="unsafe"):
        llm.chat(CHAT, greedy(1))
