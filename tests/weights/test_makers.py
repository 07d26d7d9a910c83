"""Checkpoints that each format's own package wrote. `makers/make.py` makes them again."""

import json
from pathlib import Path

import pytest
import torch

import kimi_ref
from kimi_ref.weights.loading.inspection import inspect_checkpoint
from kimi_ref.weights.loading.loader import open_source
from tests.export.small import needs, small_model
from tests.weights.edits import digest

MAKERS = Path(__file__).parent / "makers"
EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"
# The format of the routed experts, and what the config declares.
EXPECTED = {
    "awq": ("AWQ", ()),
    "compressed-tensors-fp8-block": ("FP8", ("fp8-activations",)),
    "compressed-tensors-fp8-channel": ("FP8", ("fp8-activations",)),
    "compressed-tensors-fp8-tensor": ("FP8", ("fp8-activations",)),
    "compressed-tensors-int3": ("INT3", ()),
    "compressed-tensors-int4-asymmetric": ("asymmetric INT4", ()),
    "compressed-tensors-int8": ("INT8", ("int8-activations",)),
    "compressed-tensors-int8-asymmetric": ("asymmetric INT8", ("int8-activations",)),
    "compressed-tensors-int8-packed-asymmetric": ("asymmetric INT8", ()),
    "compressed-tensors-mxfp8": ("MXFP8", ("fp8-activations",)),
    "compressed-tensors-nvfp4": ("NVFP4", ("fp4-activations",)),
    "gptq": ("4-bit GPTQ", ()),
    "gptq-3-bits": ("3-bit GPTQ", ()),
    "gptq-act-order": ("4-bit GPTQ", ()),
    "gptqmodel-awq": ("AWQ", ()),
    "gptqmodel-fp8": ("FP8", ()),
    "gptqmodel-fp8-block": ("FP8", ()),
    "gptqmodel-gptq-v1": ("2-bit GPTQ", ()),
    "gptqmodel-gptq-v1-3-bits": ("3-bit GPTQ", ()),
    "gptqmodel-gptq-v2": ("4-bit GPTQ", ()),
    "mlx-affine": ("4-bit MLX affine", ()),
    "mlx-mixed-bits": ("6-bit MLX affine", ()),
    "mlx-mxfp4": ("MXFP4", ()),
    "modelopt-fp8-channel": ("FP8", ("fp8-activations",)),
    "modelopt-fp8-tensor": ("FP8", ("fp8-activations",)),
    "modelopt-int8": ("INT8", ()),
    "modelopt-mxfp4": ("MXFP4", ("fp4-activations",)),
    "modelopt-mxfp8": ("MXFP8", ("fp8-activations",)),
    "modelopt-mixed": ("NVFP4", ("fp4-expert-activations",)),
    "modelopt-nvfp4": ("NVFP4", ("fp4-activations",)),
    "quark-fp8-channel": ("FP8", ("fp8-activations",)),
    "quark-mxfp4": ("MXFP4", ("fp4-activations",)),
}


@pytest.mark.parametrize("name", sorted(p.parent.name for p in MAKERS.glob("*/decoded.json")))
def test_it_decodes_to_exactly_what_its_maker_does(name):
    weights = open_source(MAKERS / name).weights
    assert (weights.format(EXPERT).name, weights.declarations()) == EXPECTED[name]
    theirs = json.loads((MAKERS / name / "decoded.json").read_text())["matrices"]
    assert EXPERT in theirs
    for matrix, found in theirs.items():
        dtype, expected = found.split()
        assert digest(weights.read(matrix, getattr(torch, dtype))) == expected, matrix
    assert inspect_checkpoint(MAKERS / name).ok


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "modelopt-mixed", "mlx-mixed-bits"])
def test_it_runs_the_same_when_its_weights_are_streamed(name):
    ids = torch.arange(9)[None]
    held, streamed = (
        kimi_ref.trace(kimi_ref.load(MAKERS / name, on_demand=on_demand), input_ids=ids)["logits"]
        for on_demand in (False, True)
    )
    torch.testing.assert_close(streamed, held, rtol=1e-12, atol=1e-12)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("backend", "release"),
    [
        *(("mlx", release) for release in ("kimi-vl", "kimi-k2.5", "kimi-linear", "kimi-k3")),
        *(("mlx-lm", release) for release in ("kimi-linear", "kimi-k3")),
    ],
)
def test_each_release_is_read_as_mlx_lays_it_out(backend, release, tmp_path):
    needs(backend)
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_flatten

    from kimi_ref.backends import get_backend

    model, folder = small_model(release), tmp_path / "mlx"
    get_backend(backend).write_checkpoint(model, folder)
    engine = get_backend(backend)(model, folder)
    network = engine._network

    def fits(path, module):
        return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0

    nn.quantize(network, 32, 4, class_predicate=fits)
    mx.save_safetensors(str(tmp_path / "saved"), dict(tree_flatten(network.parameters())))
    (tmp_path / "saved.safetensors").replace(folder / "model.safetensors")
    ours = open_source(folder, only="text" if backend == "mlx-lm" else None).weights
    assert any(ours.format(name) for name in engine.weights())
    for name, theirs in engine.weights().items():
        # With float32 scales, MLX rounds each product before it adds the bias.
        torch.testing.assert_close(ours.read(name), theirs.double(), rtol=1e-6, atol=1e-6, msg=name)


def test_k3_is_read_as_the_converter_of_its_published_mlx_builds_writes_it():
    folder = MAKERS.parents[1] / "cases/k3-tiny-as-mlx"
    assert inspect_checkpoint(folder).ok
    comparison = kimi_ref.compare(kimi_ref.load("kimi-k3-tiny"), folder)
    assert (comparison.verdict, len(comparison.weights)) == ("sound", 266)
