"""The stress suite reaches into the planner, and is run seldom. This keeps it in step."""

import os

from support import ROOT, python


def test_a_short_stress_run_passes_on_the_cpu():
    files = sorted((ROOT / "tests" / "stress").glob("*_stress.py"))
    env = os.environ | {"STRESS_PROBLEMS": "40", "CUDA_VISIBLE_DEVICES": ""}
    run = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, env=env)
    assert run.returncode == 0, run.stdout
