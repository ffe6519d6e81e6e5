"""Logits against peft."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import ModelError
from paceline.backends.cpu.backend import CpuBackend
from paceline.config import EngineOptions
from paceline.loader.discovery import open_target
from paceline.training.draft import TargetWeights
from paceline.utils.progress import Reporter
from tests.adapters import CONFIG, PREFIX, WEIGHTS, peft_logits, write_adapter, write_with_peft
from tests.checkpoints import VOCAB, write_checkpoint
from tests.engines import greedy, load, random_prompt
from tests.gguf_files import ARCHITECTURES, convert, encode, with_weights, write_gguf
from tests.loader.test_gguf_families import CONVERTED, write_source
from tests.models.logits import oracle_logits, oracle_model, our_logits
from tests.models.test_logits import FAMILIES

TOKENS = random_prompt(40)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_matches(model, adapter, **options):
    expected = peft_logits(model, adapter, TOKENS)
    assert np.abs(expected - oracle_logits(model, TOKENS)).max() > 0.1
    np.testing.assert_allclose(our_logits(adapter, TOKENS, **options), expected, atol=5e-4)


# Between them these have every way of stacking, fusing, cutting and tying matrices.
@pytest.mark.parametrize("family", ["phi4-mini", "granite4", "olmo2", "gemma4-edge", "gemma4-moe", "qwen3.5-moe"])
def test_every_dense_matrix_of_a_family(tmp_path, family):
    model = write_checkpoint(tmp_path / "model", **FAMILIES[family])
    assert_matches(model, write_with_peft(tmp_path / "adapter", model))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 7, r"layers\.1\..*": 2}, "alpha_pattern": {"^lm_head": 1.5}},
        {"target_modules": r".*\.[vu]p?_proj", "exclude_modules": ["layers.0.mlp.up_proj"], "pickled": True},
        {"target_modules": ["k_proj", "gate_proj", "lm_head", "model.layers.0.mlp.up_proj"], "layers_to_transform": 1},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_the_settings_of_peft(tmp_path, settings):
    model = write_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    assert_matches(model, write_with_peft(tmp_path / "adapter", model, **settings), backend="reference")


def test_a_router_is_adapted_as_a_parameter_and_its_patterns_name_that(tmp_path):
    model = write_checkpoint(tmp_path / "model", **FAMILIES["granite-moe"])
    settings = {"target_modules": ["q_proj"], "target_parameters": ["router.weight"]}
    settings |= {"rank_pattern": {"router.weight": 2}, "alpha_pattern": {"router.weight": 20}}
    assert_matches(model, write_with_peft(tmp_path / "adapter", model, **settings))


def test_a_head_is_taught_by_the_adapted_lm_head(tiny, tmp_path):
    import peft

    target = open_target(str(write_adapter(tmp_path, tiny, ends_too=True)), EngineOptions())
    read = TargetWeights.read(target.spec, target.fetch(Reporter())[1], target.adapter, torch.device("cpu"))
    merged = peft.PeftModel.from_pretrained(oracle_model(tiny), tmp_path).merge_and_unload()
    np.testing.assert_allclose(read.teacher.lm_head, merged.lm_head.weight, atol=1e-5)


def test_an_adapter_beside_a_models_files_is_applied_to_them(tiny, tmp_path):
    folder = write_adapter(shutil.copytree(tiny, tmp_path / "both"), tiny, base_model_name_or_path="/has/moved")
    np.testing.assert_allclose(our_logits(folder, TOKENS), peft_logits(tiny, folder, TOKENS), atol=5e-4)


def test_an_adapter_of_a_multimodal_model_is_applied_to_its_text_model(tiny, tmp_path):
    expected = peft_logits(tiny, write_adapter(tmp_path, tiny), TOKENS)
    stored = {
        name.replace(".layers.", ".language_model.layers."): one for name, one in load_file(tmp_path / WEIGHTS).items()
    }
    save_file(stored | {f"{PREFIX}model.vision_tower.q_proj.lora_A.weight": torch.ones(4, 9)}, tmp_path / WEIGHTS)
    np.testing.assert_allclose(our_logits(tmp_path, TOKENS), expected, atol=5e-4)


def convert_adapter(folder, path, type_name="F32", head_dim=16):
    """Writes an adapter of the tiny Llama as llama.cpp's convert_lora_to_gguf.py does."""
    name_map, tensors = gguf.get_tensor_name_map(ARCHITECTURES["llama"], 2), {}
    for name, values in load_file(folder / WEIGHTS).items():
        if match := re.fullmatch(rf"{PREFIX}(.+)\.lora_(embedding_)?([AB])(\.weight)?", name):
            stem, factor = name_map.get_name(match[1]), match[3].lower()
            if factor == "b" and stem.endswith(("attn_q", "attn_k")):
                values = values.unflatten(0, (-1, 2, head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
            values = values.T if (stem, factor) == ("token_embd", "a") else values
            tensors[f"{stem}.weight.lora_{factor}"] = encode(values.contiguous().numpy(), type_name)
    alpha = float(json.loads((folder / CONFIG).read_text())["lora_alpha"])
    return write_gguf(
        path, "llama", {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}, tensors
    )


def peft_logprobs(model, adapter):
    return torch.from_numpy(peft_logits(model, adapter, TOKENS)).log_softmax(1)[range(39), TOKENS[1:]].numpy()


def prompt_logprobs(model, adapter, **options):
    llm = load(model, lora_modules={"one": adapter}, draft="none", kv_cache_dtype="float32", **options)
    (result,) = llm.generate(TOKENS, greedy(1, lora="one", prompt_logprobs=0))
    return np.array([entry.logprob for entry in result.prompt_logprobs[1:]])


def test_either_kind_of_file_goes_with_either_kind_of_base(tiny, tmp_path):
    folder, base_file = write_with_peft(tmp_path / "adapter", tiny), tmp_path / "base.gguf"
    convert(tiny, base_file)
    expected = peft_logprobs(tiny, folder)
    file, halved = (convert_adapter(folder, tmp_path / f"{kind}.gguf", kind) for kind in ("F32", "F16"))
    for model, adapter, tolerance in (tiny, file, 1e-3), (base_file, folder, 1e-3), (base_file, halved, 0.02):
        np.testing.assert_allclose(prompt_logprobs(model, adapter), expected, atol=tolerance)


def test_an_embedding_adapter_reads_only_the_ranks_of_its_group(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.models.lora._MAX_GROUP_RANKS", 8)
    inputs, new_lora = [], CpuBackend.new_lora

    def spy(self, weight, adapters):
        inputs.extend(part.a.shape[1] for parts in adapters for part in parts)
        return new_lora(self, weight, adapters)

    monkeypatch.setattr(CpuBackend, "new_lora", spy)
    folders = {str(seed): write_adapter(tmp_path / str(seed), tiny, seed, ends_too=True) for seed in range(3)}
    llm = load(tiny, lora_modules=folders, draft="none", kv_cache_dtype="float32")
    assert [size for size in inputs if size < 64] == [8, 8, 4]  # The others are the layers' own inputs.
    results = llm.generate([TOKENS] * 3, [greedy(1, lora=name, prompt_logprobs=0) for name in folders])
    for result, folder in zip(results, folders.values(), strict=True):
        logprobs = [entry.logprob for entry in result.prompt_logprobs[1:]]
        np.testing.assert_allclose(logprobs, peft_logprobs(tiny, folder), atol=1e-3)


def test_a_gguf_file_has_the_a_of_any_embedding_transposed(tmp_path):
    model = write_checkpoint(tmp_path / "model", **FAMILIES["gemma4-edge"])
    folder = write_with_peft(tmp_path / "adapter", model, target_modules=["embed_tokens_per_layer"], lora_alpha=3)
    stored, stem = load_file(folder / WEIGHTS), f"{PREFIX}model.embed_tokens_per_layer.lora_embedding_"
    factors = {"a": stored[stem + "A"].T.contiguous(), "b": stored[stem + "B"]}
    tensors = {f"per_layer_token_embd.weight.lora_{name}": one.numpy() for name, one in factors.items()}
    file = write_gguf(tmp_path / "a.gguf", "gemma4", {"general.type": "adapter", "adapter.type": "lora"}, tensors)
    expected = peft_logprobs(model, folder)
    np.testing.assert_allclose(prompt_logprobs(model, file), expected, atol=1e-3)


def test_the_padding_that_a_gguf_file_of_gemma_3_has_dropped_is_dropped_from_an_adapter(tmp_path):
    write_source("gemma3", model := tmp_path / "model", None)
    folder = write_with_peft(tmp_path / "adapter", model, target_modules=["embed_tokens", "lm_head"])
    expected = peft_logprobs(model, folder)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": 320}))
    stored = load_file(folder / WEIGHTS)

    def over_the_file(num_rows):
        def padded(one):
            sizes = [num_rows - size if size == VOCAB else 0 for size in one.shape]
            return torch.nn.functional.pad(one, (0, sizes[1], 0, sizes[0]), value=9)

        save_file({name: padded(one) for name, one in stored.items()}, folder / WEIGHTS)
        return prompt_logprobs(CONVERTED / "gemma3.gguf", folder, tokenizer=model)

    np.testing.assert_allclose(over_the_file(320), expected, atol=1e-3)
    with pytest.raises(ModelError, match="added tokens"):
        over_the_file(VOCAB + 1)


def test_a_quantized_base_whose_stacked_matrices_differ_in_format(tmp_path):
    model = write_checkpoint(tmp_path / "model", intermediate_size=128)
    types = {"attn_v": "Q8_0", "ffn_up": "Q5_0"}
    weights = convert(model, file := tmp_path / "base.gguf", types=lambda name: types.get(name.split(".")[-2], "Q4_0"))
    decoded = with_weights(model, tmp_path / "decoded", weights)
    adapter = write_adapter(tmp_path / "adapter", model, base_model_name_or_path=str(file))
    expected = peft_logits(decoded, adapter, TOKENS)
    for backend in "auto", "reference":
        error = np.linalg.norm(our_logits(adapter, TOKENS, backend=backend) - expected)
        assert error < 0.1 * np.linalg.norm(oracle_logits(decoded, TOKENS) - expected)
