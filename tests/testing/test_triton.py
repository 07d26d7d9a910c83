"""Real Triton kernels, interpreted in the engines' environment."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from kimi_ref.backends.kernel_checks import LIBRARIES
from kimi_ref.backends.kernel_checks.running import ready_checks

pytestmark = pytest.mark.parity
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/kernels.md").read_text(encoding="utf-8")


@pytest.fixture
def python(engines_python):
    def run(*words):
        env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        command = [engines_python, *words]
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.fixture
def outcomes(python):
    def run(library, *words):
        fixed = ["--device=cpu", "--time-limit=3600", "--no-shrink", "--json"]
        done = python("-m", "kimi_ref", "kernels", library, *words, *fixed)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return json.loads(done.stdout)["checks"]

    return run


def assert_only_known_faults(library, found, examples, also=()):
    for name, outcome in found.items():
        if ready_checks(library)[name].known or name in also:
            assert re.search("is off by|is not finite", outcome["message"]), (name, outcome)
        else:
            assert (outcome["verdict"], outcome["cases"]) == ("pass", examples), (name, outcome)


def test_the_interpreter_computes_as_torch_does(python):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/testing/interpreted.py")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("examples", [10, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_ready_checks_find_the_known_faults_and_no_others(outcomes, library, examples):
    """The tenth case is a large one."""
    found = outcomes(library, f"--examples={examples}")
    assert found.keys() == ready_checks(library).keys()
    assert_only_known_faults(library, found, examples)


def test_a_large_first_state_that_once_raised_a_false_alarm(outcomes):
    """Each token's rounded key recalls a state that is a thousand times the values' size."""
    pins = "tokens=53 batch=2 packed=False heads=3 key_dim=5 value_dim=2 state=True data=46734"
    pins += " repeated_key=False amplitude=0.001 lower_bound=None"
    found = outcomes("fla", "kda-prefill", "--examples=1", *(f"--pin={x}" for x in pins.split()))
    assert_only_known_faults("fla", found, 1)


def test_the_manuals_triton_examples_print_what_it_shows(python, tmp_path):
    pattern = r"test_triton.py runs it -->\n```python\n(.*?)```\s+```text\n(.*?)```"
    code, shown = zip(*re.findall(pattern, MANUAL, re.DOTALL), strict=True)
    (script := tmp_path / "example.py").write_text("".join(code))
    done = python(script)
    assert done.stdout == "".join(shown), done.stderr


@pytest.mark.slow
def test_the_manuals_command_prints_what_it_shows(python):
    [(words, shown)] = re.findall(r"/kimi-ref (kernels .*)\n([^`]*)```", MANUAL)
    done = python("-m", "kimi_ref", *words.split(), "--device=cpu")
    assert done.stdout == shown, done.stderr


@pytest.mark.slow
def test_sglangs_faults_shrink_to_the_manuals_cases(python):
    faults = re.findall(r"^\| `([^`]+)` \| `(\w+=[\d.]+)` \|", MANUAL, re.MULTILINE)
    assert len(faults) == 4
    for words, smallest in faults:
        done = python("-m", "kimi_ref", "kernels", "sglang", *words.split(), "--device=cpu")
        assert done.returncode == 1 and f" {smallest}," in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_ready_checks_in_float32(outcomes, library):
    """Two of SGLang's kernels keep fewer digits than float32 has."""
    found = outcomes(library, "--examples=15", "--precision=float32")
    coarse = ["kda-prefill", "situ"] if library == "sglang" else []
    assert_only_known_faults(library, found, 15, also=coarse)


@pytest.mark.slow
def test_flas_gradients(outcomes):
    names = ["kda-prefill", "conv-prefill", "residual-mix", "gated-norm"]
    found = outcomes("fla", *names, "--backward", "--examples=3", "--pin=tokens=[3,17,66]")
    assert_only_known_faults("fla", found, 3)
