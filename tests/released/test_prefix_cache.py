"""The folder of `--prefix-cache-dir`. Another release's entry is a miss, and never an error."""

import shutil
from pathlib import Path

from paceline import LLM, SamplingParams
from tests.released.fixtures import RELEASES, read_json

FOLDER = RELEASES / "e04683c/prefix-cache"
PROMPT = list(range(3, 40))


def generate(**options):
    with LLM("model", dtype="float32", draft="none", threads=1, quiet=True, prefix_cache_dir="cache", **options) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
    assert result.token_ids == read_json(FOLDER / "token-ids.json")
    return result.num_cached_tokens


def test_its_entries_are_misses_and_make_room_for_new_ones():
    shutil.copytree(FOLDER, "cache")
    released = {entry: entry.stat().st_size for entry in Path("cache/paceline-kv").iterdir()}
    assert generate() == 0
    assert all(entry.exists() for entry in released)  # A server of that release may share the folder.
    assert generate(prefix_cache_disk_bytes=int(1.5 * sum(released.values()))) == 32
    assert not all(entry.exists() for entry in released)
