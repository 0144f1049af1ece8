"""The build's guard against a kernel that ptxas has made slow."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

GUARD = Path(__file__).parents[2] / "scripts" / "refuse-slow-kernel"
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")

pytestmark = pytest.mark.skipif(NVCC is None, reason="needs the CUDA toolkit")

SPILLS = """__global__ void __maxnreg__(24) kernel(volatile float* data) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}"""
IGNORED = '__global__ void kernel() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }'


def build(folder, source, *flags, **variables):
    (folder / "kernel.cu").write_text(source)
    command = [GUARD, NVCC, "-cubin", "-gencode=arch=compute_90a,code=sm_90a", *flags, "kernel.cu"]
    environment = os.environ | {"HEADRACE_ALLOW_SLOW_KERNEL": ""} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("source", "message"), [(SPILLS, "spilled"), (IGNORED, "C75")], ids=["spill", "C75"])
def test_a_slow_kernel_fails_the_build_unless_it_is_allowed(tmp_path, source, message):
    refused = build(tmp_path, source)
    assert refused.returncode == 1
    assert message in refused.stderr
    assert build(tmp_path, source, HEADRACE_ALLOW_SLOW_KERNEL="1").returncode == 0


def test_a_kernel_that_may_spill_only_warns_of_that(tmp_path):
    flags = ["-DHEADRACE_MAY_SPILL", "-Xptxas=--warn-on-spills"]
    warned = build(tmp_path, SPILLS, *flags)
    assert warned.returncode == 0
    assert "spilled" in warned.stderr
    assert build(tmp_path, SPILLS, *flags, "--Werror=all-warnings").returncode != 0
    assert build(tmp_path, IGNORED, *flags).returncode == 1
