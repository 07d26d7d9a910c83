"""Real backends load the `-small` checkpoints of the releases that they have, and pass."""

import pytest

import kimi_ref
from kimi_ref.backends import Shape, check, get_backend
from kimi_ref.backends.base import Options
from kimi_ref.cli import main

pytestmark = [pytest.mark.parity, pytest.mark.slow]
MODULES = {
    "transformers": "transformers",
    "mlx": "mlx_vlm",
    "mlx-lm": "mlx_lm",
    "llamacpp": "llama_cpp",
}
PAIRS = [(name, release) for name in MODULES for release in get_backend(name).releases]


@pytest.mark.parametrize(("backend", "release"), PAIRS)
def test_a_backend_passes_on_a_small_preset(backend, release):
    pytest.importorskip(MODULES[backend])
    model = kimi_ref.load(f"{release}-small")
    grids = [(1, 2, 4)] if model.config.vision and backend != "mlx-lm" else []
    cases = [Shape(tokens=18, grids=grids, steps=(3, 1))]
    result = check(model, backend, correct="all", cases=cases, shrink=False)
    assert result.verdict == "pass", str(result)


@pytest.mark.parametrize("release", get_backend("transformers").releases)
def test_transformers_passes_every_probe_that_it_takes_in_bfloat16(release, tmp_path):
    pytest.importorskip("transformers")
    assert main(["synth", f"{release}-small", str(tmp_path), "--decoded"]) == 0
    model = kimi_ref.load(tmp_path)
    backend = get_backend("transformers")(model, tmp_path, Options(precision="bfloat16"))
    reports = {
        name: kimi_ref.diff(model, inputs | backend.run(inputs), precision="bfloat16")
        for name, inputs in kimi_ref.probes(model.config).items()
        if "cu_seqlens" not in inputs and ("pixel_values" not in inputs or "expanded" in name)
    }
    assert {name: r.summary() for name, r in reports.items() if r.verdict != "pass"} == {}
