"""Loading each kind of model, with sentence-transformers' own calls as the oracle."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from paceline import LLM
from paceline.config import EngineOptions
from paceline.encoders.model import LibraryEncoder
from paceline.errors import EncoderModelError, ModelError
from paceline.loader.encoders import encoder_kind
from paceline.loader.source import ModelSource
from tests.checkpoints import byte_tokenizer, write_checkpoint
from tests.encoder_models import MAX_LENGTH, add_modules, write_embedder, write_reranker, write_transformer
from tests.gguf_files import as_gguf
from tests.hub import files_in

TEXTS = ["a", "the river", "is high today"]


def load(folder, neighbours=None, **options):
    return LibraryEncoder(str(folder), EngineOptions(quiet=True, **options), neighbours)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_embeds_as_the_library(encoder, folder):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(encoder.encode(TEXTS, encoder.max_model_len), expected, atol=1e-5)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def embedder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "embedder")


def test_an_embedder_with_the_config_of_a_chat_model_is_not_taken_for_one(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    assert encoder_kind(ModelSource.find(str(tmp_path))) is None
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<|end|>")
    add_modules(tmp_path, "lasttoken", normalizes=False)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    encoder = load(tmp_path)
    assert_embeds_as_the_library(encoder, tmp_path)
    assert (encoder.ready.kind, encoder.ready.normalizes, encoder.ready.first_ids) == ("embedding", False, [])
    with pytest.raises(EncoderModelError, match=r"generates no text; run it with `paceline serve`.*/v1/embeddings"):
        LLM(str(tmp_path))


def test_an_embedder_in_gguf_is_not_taken_for_a_chat_model(tiny, tmp_path):
    with pytest.raises(ModelError, match="is an embedding or reranking model in GGUF"):
        LLM(str(as_gguf(tiny, tmp_path / "model.gguf", metadata={"llama.pooling_type": 3})))


def test_generate_says_what_to_do_with_a_reranker(tmp_path, cli):
    result = cli("generate", write_reranker(tmp_path), "Hello")
    assert result.status == 1
    assert "run it with `paceline serve`, and post to /v1/rerank" in result.err


def test_a_default_prompt_is_applied_and_counted(tmp_path):
    add_modules(write_transformer(tmp_path), prompts={"query": "find "}, default_prompt_name="query")
    encoder = load(tmp_path)
    assert_embeds_as_the_library(encoder, tmp_path)
    assert (encoder.count_tokens(["ab", "a" * 90]), encoder.ready.num_added_tokens) == ([8, 96], 6)


def test_a_saved_cross_encoder_is_a_reranker(tmp_path):
    CrossEncoder(str(write_reranker(tmp_path))).save(str(tmp_path), create_model_card=False)
    assert (tmp_path / "modules.json").exists()
    encoder, pairs = load(tmp_path), [("river", text) for text in TEXTS]
    np.testing.assert_allclose(encoder.encode(pairs, MAX_LENGTH)[:, 0], CrossEncoder(str(tmp_path)).predict(pairs))
    assert (encoder.ready.kind, encoder.ready.num_added_tokens) == ("reranking", 3)


def test_a_text_at_the_limit_fits_a_table_of_positions_that_has_unused_rows(tmp_path):
    encoder = load(add_modules(write_transformer(tmp_path, family="roberta", pad_token_id=0)))
    assert encoder.max_model_len == MAX_LENGTH - 1
    assert np.isfinite(encoder.encode(["a" * (MAX_LENGTH - 3)], encoder.max_model_len)).all()


@pytest.mark.parametrize(("given", "limit"), [(10, 10), (4096, MAX_LENGTH)])
def test_max_model_len_only_lowers_the_limit(original, given, limit):
    assert load(original, max_model_len=given).ready.max_model_len == limit


def test_the_options_of_chat_models_change_no_vector(original):
    options = {"quantization": "int8", "dtype": "bfloat16", "tokenizer": "none/such", "tensor_parallel_size": 2}
    assert_embeds_as_the_library(load(original, **options), original)


@pytest.mark.parametrize("layout", ["whole", "shards", "pickle", "bfloat16"])
def test_room_is_asked_for_the_weights_as_they_will_be_in_memory(embedder, layout):
    weights, model = embedder / "model.safetensors", SentenceTransformer(str(embedder)).transformers_model
    if layout == "pickle":
        torch.save(load_file(weights), embedder / "pytorch_model.bin")
    if layout in ("pickle", "shards"):
        weights.unlink()
    if layout == "shards":
        model.save_pretrained(embedder, max_shard_size="20KB")
    if layout == "bfloat16":
        model.bfloat16().save_pretrained(embedder)
    asked = []
    load(embedder, SimpleNamespace(wait_for_room=lambda num_bytes, free_bytes: asked.append(num_bytes)))
    assert 1 < asked[0] / (4 * model.num_parameters()) < 1.6


def test_a_model_on_the_hub_is_loaded_without_its_other_formats(original, hub):
    hub.files = files_in(original) | {"onnx/model.onnx": b"large", "pytorch_model.bin": b"large"}
    assert_embeds_as_the_library(load("a/b"), original)
    assert hub.fetched.isdisjoint({"onnx/model.onnx", "pytorch_model.bin"})


@pytest.mark.parametrize("place", ["config", "modules"])
def test_a_models_own_code_is_never_run(embedder, place, tmp_path):
    (embedder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    if place == "config":
        edit_json(embedder / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModel": "own.M"})
    else:
        (embedder / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.M"}]))
    with pytest.raises(ModelError, match="needs code of its own, which Paceline never runs"):
        load(embedder)
    assert not (tmp_path / "ran").exists()


def test_code_that_replaces_a_decoders_is_not_left_out_in_silence(tmp_path):
    add_modules(write_checkpoint(tmp_path, "qwen2"))
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Bidirectional"})
    with pytest.raises(ModelError, match="needs code of its own"):
        load(tmp_path)


def test_missing_tensors_are_not_filled_with_random_ones(embedder):
    edit_json(embedder / "config.json", num_hidden_layers=2)
    with pytest.raises(ModelError, match=r"has no tensor encoder\.layer\.1\."):
        load(embedder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut short", "sentence-transformers could not load"),
        ("modules.json", "[", "sentence-transformers could not load"),
        ("config_sentence_transformers.json", '{"model_type": "SparseEncoder"}', "is a SparseEncoder; Paceline serves"),
    ],
)
def test_a_bad_file_gets_one_line(embedder, name, content, message):
    (embedder / name).write_text(content) if content else (embedder / name).unlink()
    with pytest.raises(ModelError, match=message) as error:
        load(embedder)
    assert "\n" not in str(error.value)


def test_models_that_neither_route_fits_are_refused(tmp_path):
    with pytest.raises(ModelError, match="is a classifier with 3 labels"):
        load(write_reranker(tmp_path / "classifier", num_labels=3))
    static = SentenceTransformer(modules=[StaticEmbedding(byte_tokenizer(), embedding_dim=4)])
    static.save(str(tmp_path / "static"), create_model_card=False)
    with pytest.raises(ModelError, match="begins with a StaticEmbedding module"):
        load(tmp_path / "static")
