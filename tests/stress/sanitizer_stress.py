"""compute-sanitizer's four tools, on each kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

KERNELS = Path(__file__).with_name("each_kernel.py")
PARTS = ["products", "layers", "quantised", "fp8", "serving", "training"]
PARTS += ["layouts", "arrivals", "exchange"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sanitizer_finds_nothing(tool, part, dtype, tmp_path):
    log = tmp_path / f"{tool}.log"
    options = ["--tool", tool, "--error-exitcode", "1", "--log-file", log, "--show-backtrace", "no"]
    options += ["--print-limit", "5000"]
    if tool != "initcheck":  # which has to see torch's kernels write
        options += ["--kernel-name", "kns=grouped_gemm"]
    run = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, KERNELS, part, dtype, tool],
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        check=False,
    )
    assert run.returncode == 0, log.read_text()[:4000]
