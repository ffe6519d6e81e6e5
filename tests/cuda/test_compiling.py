"""The interpreter accepts much that the compiler does not."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.backends.cuda import kernels
from tests.cuda.compile_kernels import SHARED_BYTES

pytestmark = pytest.mark.toolchain


def shared_bytes_by_kernel(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability)],
        cwd=Path(__file__).parents[2],
        # The assembler's optimizations take much of the time, and decide nothing that is checked here.
        env=os.environ | {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_every_kernel_compiles_for_ampere_and_fits():
    shared = shared_bytes_by_kernel(80)
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE)) == set(shared)
    assert max(shared.values()) <= SHARED_BYTES[80], shared


def test_what_only_hopper_runs_compiles_and_fits():
    shared = shared_bytes_by_kernel(90)
    assert {"_matmul", "_attend"} <= set(shared)
    assert max(shared.values()) <= SHARED_BYTES[90], shared
