"""Under a load with aborts and preemption, each answer is that of the same request alone, bit for bit.

That holds too if the host is one round behind, as it is on a GPU.
"""

from contextlib import closing

import pytest

from tests import mixed_load
from tests.engines import runtime_with
from tests.spec_decode.remote.fleet import drafter_thread, target_of

PROMPTS, PARAMS = mixed_load.some_requests(24, max_prompt=170, max_answer=60)
# For the windows and the states, which come out of the same memory.
HYBRID_BYTES = {"windows": 2**17, "recurrent": 2**19, "deferred and recurrent": 2**20}


@pytest.fixture(scope="module")
def answers_of():
    """Returns a target's answers to the requests alone. Many set-ups write the same target."""
    known = {}

    def answers(model):
        files = tuple((model / name).read_bytes() for name in ("config.json", "model.safetensors"))
        if files not in known:
            known[files] = mixed_load.answers_alone(runtime_with(model, draft="none"), PROMPTS, PARAMS)
        return known[files]

    return answers


def check(runtime, answers, seed):
    outputs = mixed_load.run(runtime, PROMPTS, PARAMS, seed)
    mixed_load.assert_each_is_its_answer_alone(outputs, answers)
    assert sum(output.speculation.num_accepted_draft_tokens for output in outputs if output) > 10


@pytest.mark.parametrize("name", mixed_load.SETUPS)
def test_each_answer_is_that_of_the_request_alone(answers_of, tmp_path, name):
    model, options = mixed_load.set_up(name, tmp_path)
    page_bytes = runtime_with(model, draft="none").engine.runner.kv_cache.page_bytes
    for seed, (is_behind, num_pages) in enumerate([(False, 24), (True, 24), (True, 500)]):
        memory = {"kv_cache_memory_bytes": num_pages * page_bytes + HYBRID_BYTES.get(name, 0)}
        with closing(runtime_with(model, is_behind=is_behind, **options, **memory)) as runtime:
            check(runtime, answers_of(model), seed)
            assert runtime.engine.scheduler.preemptions


@pytest.mark.usefixtures("patient_target")
@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_with_a_remote_drafter_that_a_gpu_would_have(answers_of, tiny, mode):
    options = {"is_behind": True, "draft_mode": mode, "max_num_seqs": 5}
    options |= mixed_load.DEFERRED if mode == "hybrid" else {}
    with drafter_thread(tiny) as drafter, target_of(tiny, drafter.address, **options) as target:
        check(target, answers_of(tiny), 0)
