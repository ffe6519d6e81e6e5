"""Other builds of the native code: sanitized, for other CPUs, and as a wheel."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

from tests.programs import need

pytestmark = pytest.mark.toolchain
ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
PIP = sys.executable, "-m", "pip"
EDITABLE_BUILD = ROOT / "build/editable"  # as in the Makefile


def run(*command, cwd=ROOT, **variables):
    environment = os.environ | {"PATH": PATH} | variables
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def configure(name, *settings):
    folder = ROOT / "build" / name
    run("cmake", "-S", ROOT, "-B", folder, "-GNinja", *(f"-D{setting}" for setting in settings))
    return folder


def build_kernel_check(folder):
    run("cmake", "--build", folder, "--target", "kernel_check")
    return folder / "kernel_check"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A wheel of the checkout. It has the same flags as the editable install, so it reuses that build's objects."""
    folder = tmp_path_factory.mktemp("wheel")
    in_place = "--no-build-isolation", f"--config-settings=build-dir={EDITABLE_BUILD}"
    run(*PIP, "wheel", "--no-deps", *in_place, "-w", folder, ".")
    return next(folder.glob("*.whl"))


def test_the_back_end_tests_pass_under_address_sanitizer_with_avx512_emulated():
    need("g++", "/usr/include/simde")
    python = f"Python_EXECUTABLE={sys.executable}", f"nanobind_DIR={nanobind.cmake_dir()}"
    folder = configure(
        "sanitized", "CMAKE_CXX_COMPILER=g++", "PACELINE_SANITIZE=ON", "PACELINE_EMULATE_AVX512=ON", *python
    )
    run("cmake", "--build", folder)
    # The sanitizer must come first, and finds C++ exceptions only if their library is there from the start.
    preload = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    # Of the many ways to split the same work, which are slow here, one is enough with threads and one without.
    # The work is split alike for every instruction set, and the conformance suite reaches each one's kernels.
    selection = "not reference and not cuda and (not test_chunks_and_threads or 3-7 or 1-110)"
    selection += " and (not test_invariance or avx512)"
    output = run(
        *(sys.executable, "-m", "pytest", "tests/backends", "-v", "-k", selection, "--capture=sys"),
        PACELINE_TEST_KERNELS=str(next(folder.glob("_kernels*.so"))),
        LD_PRELOAD=" ".join(preload),
        # CPython never frees much of its own. Undefined behavior is an illegal instruction. Nothing reads the stack of
        # an allocation but a report, and recording it at each of Python's takes much of the time.
        ASAN_OPTIONS="detect_leaks=0:handle_sigill=1:malloc_context_size=2",
    )
    assert "test_linear[avx512" in output
    assert "test_chunks_and_threads[avx512" in output


def test_arm_kernels_under_emulation():
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = "CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    program = build_kernel_check(configure("aarch64", "PACELINE_PYTHON=OFF", "PACELINE_QUICK=ON", *cross))
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
    assert run(*emulator, "neoverse-n1", program).split() == ["neon", "portable"]
    assert run(*emulator, "cortex-a72", program).split() == ["portable"]


def test_an_x86_cpu_without_avx_gets_portable_kernels(wheel):
    """The program is linked from the very objects that are in the wheel."""
    need("qemu-x86_64")
    program = build_kernel_check(EDITABLE_BUILD)
    assert run("qemu-x86_64", "-cpu", "Nehalem", program).split() == ["portable"]


def test_a_wheel_generates_outside_the_checkout(wheel, tmp_path, tiny, plain):
    from tests.engines import greedy

    run(*PIP, "install", "--no-deps", "--target", tmp_path / "site", wheel)
    # -S leaves out the hook that points this environment at the checkout.
    search_path = os.pathsep.join([str(tmp_path / "site"), *(path for path in sys.path if path.endswith("-packages"))])
    arguments = "generate", tiny, "hello", "--raw", "--temperature=0", "--max-tokens=8"
    output = run(sys.executable, "-S", tmp_path / "site/bin/paceline", *arguments, cwd=tmp_path, PYTHONPATH=search_path)
    assert output.split() == plain.generate("hello", greedy(8))[0].text.split()
