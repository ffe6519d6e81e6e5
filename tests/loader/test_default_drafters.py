"""What `--draft auto` chooses, against a hub on loopback."""

import tomllib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch

from paceline import ModelError
from paceline.backends.host import HostBackend
from paceline.backends.reference import ReferenceBackend
from paceline.bench import drafter_process
from paceline.cli import bench_remote
from paceline.config import EngineOptions
from paceline.loader import default_drafters, published_heads, siblings
from paceline.loader.discovery import find_checkpoints
from paceline.loader.memory_plan import MemoryBudget
from paceline.models.config import parse_config
from paceline.utils.resources import format_bytes
from tests.checkpoints import QWEN35, VOCAB, edited_copy, write_checkpoint
from tests.engines import DEFAULT_OPTIONS, complete, endless, runtime_with
from tests.gguf_files import as_gguf
from tests.heads import add_mtp_layer, write_dflash, write_head
from tests.hub import files_in
from tests.loader.test_gguf_families import CONVERTED
from tests.loader.test_loading import refusal, with_tensors

HEAD, SIBLING = "lab/head", "lab/sibling"
TINY = {"name": "lab/Tiny-1B", "shape": {"vocab_size": VOCAB, "hidden_size": 64}, "heads": [{"name": HEAD}]}
NAN = torch.full((64,), float("nan"))


@pytest.fixture
def published(hub, tiny_cousin, tmp_path, monkeypatch):
    """The hub, with a head and a sibling for the tiny models."""
    hub.others = {HEAD: files_in(write_dflash(tmp_path / "head")), SIBLING: files_in(tiny_cousin)}
    monkeypatch.setattr(published_heads, "_models", lambda: [TINY])
    monkeypatch.setattr(default_drafters, "default_draft_models", lambda *_: [SIBLING])
    return hub


@pytest.fixture
def start(capsys):
    """Returns the name of the chosen drafter, and the notices before the line that announces it."""

    def start(model, **options):
        capsys.readouterr()
        runtime = runtime_with(model, quiet=False, **options)
        notices = [line for line in capsys.readouterr().err.splitlines() if line.startswith(("Not ", "Downloading "))]
        return runtime.local_drafters[-1], notices

    return start


def test_the_published_head_is_announced_downloaded_once_and_changes_no_token(published, start, tiny, plain):
    published.others[HEAD]["dflash.py"] = b"raise SystemExit"
    chosen, (notice,) = start(tiny)
    size = format_bytes(len(published.others[HEAD]["model.safetensors"]))
    assert chosen == f"the DFlash head {HEAD} (int8)"
    assert notice.startswith(f"Downloading {HEAD} ({size})")
    assert "--draft lookup" in notice
    assert published.fetched == {"config.json", "model.safetensors"}

    published.requests.clear()
    assert start(tiny) == (chosen, [])
    (result,) = complete(runtime_with(tiny, draft_tokens=3), ["abc"], [endless(20)])
    assert not published.requests
    assert result.speculation.num_draft_tokens > 0
    assert result.token_ids == plain.generate("abc", endless(20))[0].token_ids


@pytest.mark.parametrize("options", [{"draft": "lookup"}, {"load_format": "dummy"}])
def test_nothing_is_fetched_that_is_not_wanted(published, start, tiny, options):
    assert start(tiny, **options) == ("prompt lookup", [])
    assert not published.requests


def test_a_published_head_comes_before_the_mtp_layer_and_that_before_a_sibling(published, start, speculators, tmp_path):
    add_mtp_layer(model := write_checkpoint(tmp_path / "model", **QWEN35), speculators)
    head = published.others.pop(HEAD)
    assert start(model)[0] == "its MTP layer (int8)"
    published.others[HEAD] = head
    assert HEAD in start(model)[0]


def test_a_file_beside_the_model_is_tried_first(published, start, tiny, tmp_path):
    model, beside = as_gguf(tiny, tmp_path / "Tiny-F32.gguf"), tmp_path / "dflash-Tiny-F32.gguf"
    beside.write_bytes(b"GGUF, but cut off")
    chosen, (damaged, _) = start(model)
    assert damaged.startswith(f"Not drafting with {beside}: ")
    assert HEAD in chosen


def test_a_head_beside_a_model_on_the_hub_is_downloaded_once_and_a_model_is_no_head(published, start, tiny, tmp_path):
    model, head = as_gguf(tiny, tmp_path / "a.gguf").read_bytes(), (CONVERTED / "head-dspark.gguf").read_bytes()
    published.files = {"m-F32.gguf": model, "dflash2-m-F32.gguf": model, "heads/dspark-m+1-F32.gguf": head}
    name = "a/b:heads/dspark-m+1-F32.gguf"
    chosen, (_, refused, announced) = start("a/b:F32")
    assert chosen == f"the DSpark head {name} (int8)"
    assert refused.endswith("but is a whole model")
    assert announced.startswith(f"Downloading {name} ({format_bytes(len(head))})")
    published.requests.clear()
    assert start("a/b:F32") == (chosen, [refused])
    assert all("dspark" not in path for _, path in published.requests)
    assert sum("/api/" in path for _, path in published.requests) == 1

    published.files = {"mtp-m-F32.gguf": model}
    assert HEAD in start("a/b:mtp-m-F32")[0]


def test_no_download_is_announced_for_a_head_whose_config_rules_it_out(published, start, tiny, tmp_path):
    published.others = {HEAD: files_in(write_dflash(tmp_path / "other", own={"projector_type": "new"}))}
    assert start(tiny)[1][0].startswith(f"Not drafting with {HEAD}: ")


def test_a_remote_benchmark_gets_a_draft_model_and_fetches_no_head(published, tiny, monkeypatch):
    monkeypatch.setattr(siblings, "default_draft_models", lambda *_: ["lab/absent", SIBLING])
    monkeypatch.setattr(drafter_process, "split_cores", nullcontext)
    monkeypatch.setattr(drafter_process, "start_drafter", lambda name, flags, cores: nullcontext(name))
    with bench_remote._target_and_drafter(str(tiny), EngineOptions(**DEFAULT_OPTIONS), 1, 1) as (_, options, remote):
        assert options.draft == (remote,) == (SIBLING,)
    assert not any(HEAD in path for _, path in published.requests)


def test_the_plan_counts_the_matrices_that_a_head_borrows_from_a_split_target(tiny, tmp_path):
    options, backend = EngineOptions(draft=write_dflash(tmp_path), tensor_parallel_size=2), ReferenceBackend()
    found = find_checkpoints(str(tiny), options, backend)
    free_bytes = found.target.weight_bytes(backend) + found.drafter.weight_bytes(backend) + 2 * VOCAB * 64 * 4
    free_bytes += backend.traits.workspace_bytes + backend.seat_table_bytes(backend.traits.default_max_num_seqs, 256)
    MemoryBudget(found, options, backend, free_bytes + 50_000)
    with pytest.raises(ModelError, match="does not fit in memory beside"):
        MemoryBudget(found, options, backend, free_bytes)


def missing(folder):
    return {"README.md": b""}


def pickled(folder):
    return files_in(write_head(folder, pickled=True))


def cut_off(folder):
    files = files_in(write_dflash(folder))
    return files | {"model.safetensors": files["model.safetensors"][:999]}


def too_deep(folder):
    return files_in(write_dflash(folder, own={"target_layer_ids": [0, 1, 9]}))


def not_finite(folder):
    return files_in(write_dflash(folder, tensors={"norm.weight": NAN}))


@pytest.mark.parametrize(
    ("make", "cause"),
    [(missing, "config.json"), (cut_off, "model.safetensors"), (too_deep, "layer"), (not_finite, "NaN")],
)
def test_a_bad_head_gives_way_unless_it_was_named(published, start, tiny, tmp_path, make, cause):
    published.others[HEAD] = make(tmp_path / "bad")
    chosen, notices = start(tiny)
    assert chosen == f"{SIBLING} (q5_k)"
    assert notices[-2].startswith(f"Not drafting with {HEAD}: ")
    assert cause in notices[-2]
    assert notices[-1].startswith(f"Downloading {SIBLING}")
    assert cause in refusal(tiny, draft=HEAD)


def test_a_pickle_is_taken_only_if_it_was_named(published, start, tiny, tmp_path):
    published.others[HEAD] = pickled(tmp_path / "pickled")
    assert SIBLING in start(tiny)[0]
    assert "pytorch_model.bin" not in published.fetched
    assert HEAD in start(tiny, draft=HEAD)[0]
    assert SIBLING in start(tiny)[0]  # not even from the cache


def test_a_drafter_with_a_larger_kv_cache_can_follow_a_damaged_one(published, start, tiny, deep, tmp_path, monkeypatch):
    monkeypatch.setattr(HostBackend, "traits", replace(HostBackend.traits, default_max_kv_bytes=2**20))
    published.others = {HEAD: not_finite(tmp_path / "bad"), SIBLING: files_in(deep)}
    assert SIBLING in start(tiny)[0]


def test_a_damaged_last_choice_leaves_lookup(published, start, tiny, tmp_path):
    published.others = {SIBLING: files_in(with_tensors(tiny, tmp_path / "sibling", {"model.norm.weight": NAN}))}
    chosen, notices = start(tiny)
    assert chosen == "prompt lookup"
    assert notices[-1].startswith(f"Not drafting with {SIBLING}: model.norm.weight")


@pytest.mark.parametrize("way", ["offline mode", "no answer"])
def test_without_a_hub_the_cache_decides_at_once(published, start, tiny, monkeypatch, way):
    head = published.others.pop(HEAD)
    start(tiny)
    published.others[HEAD] = head
    published.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", way == "offline mode")
    published.hangs_up = True
    monkeypatch.setattr(published_heads, "_models", lambda: [TINY | {"heads": [{"name": HEAD}, {"name": "lab/two"}]}])
    chosen, (notice,) = start(tiny)
    assert chosen == f"{SIBLING} (q5_k)"
    assert notice.startswith(f"Not drafting with {HEAD} or lab/two: the hub cannot be reached")
    assert len(published.requests) == (way == "no answer")


def test_a_drafter_gives_way_if_it_does_not_fit_or_crowds_out_the_context(published, start, tiny, monkeypatch):
    runner = runtime_with(tiny, draft="none").models[0]
    backend, options = runner.backend, {"max_num_seqs": 1, "draft_quantization": "none"}
    needed = runner.inventory.num_bytes(backend) + backend.traits.workspace_bytes + backend.seat_table_bytes(1, 256)

    def with_spare_bytes(num_bytes):
        monkeypatch.setattr(type(backend), "free_bytes", lambda self, ranks: needed + num_bytes)
        return start(tiny, **options)

    chosen, notices = with_spare_bytes(150_000)
    assert chosen == "prompt lookup"
    assert all(f"does not fit in memory beside {tiny}" in notice for notice in notices[-2:])
    assert not any(
        method == "GET" and f"{SIBLING}/" in path and "model.safe" in path for method, path in published.requests
    )
    assert f"the DFlash head {HEAD} does not fit in memory beside" in refusal(tiny, draft=HEAD, **options)
    assert "it would leave memory for a KV cache of only" in with_spare_bytes(500_000)[1][0]
    assert HEAD in with_spare_bytes(2_000_000)[0]


def test_nothing_is_fetched_for_a_target_that_cannot_be_loaded(published, tiny, tmp_path):
    with pytest.raises(ModelError, match="NaN"):
        runtime_with(with_tensors(tiny, tmp_path / "model", {"model.norm.weight": NAN}))
    assert not published.requests


def test_models_of_one_shape_are_told_apart_by_what_names_their_base(published, start, tiny, tmp_path, monkeypatch):
    other = TINY | {"name": "lab/Tiny2-1B", "heads": [{"name": "lab/other"}], "needs_name": True}
    monkeypatch.setattr(published_heads, "_models", lambda: [other, TINY | {"needs_name": True}])
    card = "---\nbase_model:\n- lab/Tiny-1B\n---\n# Mine\n"
    (edited_copy(tiny, tmp_path / "carded") / "README.md").write_text(card)
    (edited_copy(tiny, tmp_path / "unknown") / "README.md").write_text("---\nbase_model: [\n---\n")
    published.files = files_in(tmp_path / "carded")
    made_from_it = [
        edited_copy(tiny, tmp_path / "tiny_1b-awq"),
        edited_copy(tiny, tmp_path / "saved", _name_or_path="lab/Tiny-1B"),
        tmp_path / "carded",
        "a/b",
        as_gguf(tiny, tmp_path / "a.gguf", metadata={"general.base_model.0.name": "Tiny 1B"}),
    ]
    assert all(HEAD in start(model)[0] for model in made_from_it)
    assert SIBLING in start(tmp_path / "unknown")[0]


LARGE = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 32, "num_attention_heads": 32}
QWEN3 = LARGE | {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 36, "rope_theta": 1e6}
LLAMA = LARGE | {"model_type": "llama", "vocab_size": 128256, "rope_theta": 5e5}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
QWEN_27B = {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 64}


@pytest.mark.parametrize(
    ("config", "name", "best"),
    [
        (QWEN3, "my-tune", "deepseek-ai/dspark_qwen3_8b_block7"),
        (QWEN3 | YARN, "my-tune", "deepseek-ai/dspark_qwen3_8b_block7"),
        (QWEN3 | {"hidden_size": 2560}, "Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
        (QWEN3 | {"hidden_size": 2560, "rope_theta": 5e6}, "Qwen3-4B-Instruct-2507", None),
        (LLAMA | {"max_position_embeddings": 131072}, "Hermes-3", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        (LLAMA | {"max_position_embeddings": 8192}, "Meta-Llama-3-8B", None),
        (QWEN_27B, "Qwen3.6-27B-UD-Q4_K_XL.gguf", "z-lab/Qwen3.6-27B-DFlash"),
        (QWEN_27B, "qwen3.8:27b", "z-lab/Qwen3.8-27B-DFlash2"),
        (QWEN_27B, "my-tune", None),
        ({"model_type": "gemma4_text", "num_hidden_layers": 42}, "x", "google/gemma-4-E4B-it-assistant"),
        ({"model_type": "gpt_oss", "num_hidden_layers": 24}, "x", "z-lab/gpt-oss-20b-DFlash"),
    ],
)
def test_the_table_gives_a_model_its_own_head_or_none(config, name, best):
    assert next(iter(published_heads.published_heads(parse_config(name, config), [name])), None) == best


def test_every_head_has_a_source_and_every_shape_one_meaning():
    table = tomllib.loads(Path(published_heads.__file__).with_suffix(".toml").read_text())
    known = published_heads._shape(parse_config("it", QWEN3)).keys()
    for model in table["models"]:
        assert all(
            table["sources"][head["source"]].keys() == {"url", "licence", "licence_url"} for head in model["heads"]
        )
        assert model["shape"].keys() <= known
        alike = [one for one in table["models"] if one["shape"].items() <= model["shape"].items()]
        assert len(alike) == 1 or all(one["needs_name"] for one in alike)


def test_the_default_draft_model_is_chosen_by_config():
    def choices(config, tokens=()):
        names = siblings.default_draft_models(parse_config("it", config), dict(enumerate(tokens)))
        return [name.partition("/")[2] for name in names]

    general, qwen = "SmolLM2-135M-Instruct", LARGE | {"model_type": "qwen2", "vocab_size": 152064}
    assert choices(LLAMA | {"vocab_size": 49152}) == choices(LLAMA | {"vocab_size": 258}) == [general]
    assert choices(qwen) == ["Qwen2.5-0.5B-Instruct", general]
    assert choices(qwen, ["<\uff5cUser\uff5c>"])[0] == "DeepSeek-R1-Distill-Qwen-1.5B"
    assert choices(LLAMA | {"vocab_size": 49152, "num_hidden_layers": 2, "hidden_size": 64}) == []
