"""Honest steps whose gradients are far from the exact ones, and must not fail."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.detection.gradients import judged_step

ROOT = Path(__file__).parents[2]
HARD = {
    "a saturated router": ["h1006", "h1013", "h1018", "h1020"],
    "a norm that cancels most of its gradient": ["h1028", "h1044", "h1130", "h1373", "h1437"],
    "equal tokens": ["h1029", "h1104", "h1357", "h7207", "h7495", "h9181", "h9434", "h11282"],
    "rows that a fast decay all but removes": ["h9082"],
    "a saturated softmax": ["h7020"],
    "an indexer under autocast": ["h1426"],
}


@pytest.mark.thorough
@pytest.mark.parametrize("trial", [trial for trials in HARD.values() for trial in trials])
def test_it_does_not_fail(trial):
    assert judged_step(trial).verdict != "fail"


@pytest.mark.parity
@pytest.mark.parametrize(
    ("case", "unclear"),
    [
        ("kimi-linear fast-decays 80-tokens", []),
        pytest.param("kimi-k3 slow-decays 80-tokens", [], marks=pytest.mark.slow),
        # In MLA, and not in fla's kernels: that gradient is as small as its round-off.
        pytest.param("kimi-k3 massive packed", ["q_a_layernorm"], marks=pytest.mark.slow),
    ],
)
def test_flas_backward_kernels_pass_inside_a_whole_model(engines_python, case, unclear):
    command = [engines_python, Path(__file__).with_name("fla_step.py"), *case.split()]
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.stdout.startswith("INCONCLUSIVE" if unclear else "PASS"), said
    assert re.findall(r"(?m)^unclear .*\.(\w+)\.weight\.grad$", done.stdout) == unclear, said
    assert re.search(r"(?m)^ok .*A_log\.grad$", done.stdout), said
