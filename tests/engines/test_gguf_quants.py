"""K-quants and I-quants, as llama.cpp's own quantiser makes them."""

import ctypes
import os
from dataclasses import replace

import numpy as np
import pytest

import kimi_ref
from kimi_ref.backends import Shape, check
from kimi_ref.backends.llamacpp import write_gguf
from tests.export.small import assert_passes, needs, small_preset

pytestmark = [pytest.mark.parity, pytest.mark.slow]


@pytest.fixture(scope="module")
def k25(tmp_path_factory):
    """These types come in blocks of 256 columns."""
    needs("llamacpp")
    preset = small_preset("kimi-k2.5")
    text = preset.config.text
    mla = replace(text.mla, heads=2, q_rank=256, kv_rank=256, nope_dim=32, v_dim=128)
    moe = replace(text.moe, experts=4, top_k=2, expert_width=256)
    text = replace(text, width=256, dense_width=256, mla=mla, moe=moe)
    model = kimi_ref.load(replace(preset, config=replace(preset.config, text=text)))
    folder = tmp_path_factory.mktemp("quants") / "float"
    write_gguf(model, folder)
    return model, folder / "model.gguf"


def quantise(given, target, kind):
    """What `llama-quantize` does, with a made-up importance matrix. Returns the types it chose."""
    import gguf
    import llama_cpp

    random, floats = np.random.default_rng(0), ctypes.POINTER(ctypes.c_float)
    importance = {
        tensor.name.encode(): random.uniform(0.5, 2, tensor.data[..., 0, :].size).astype("f")
        for tensor in gguf.GGUFReader(given).tensors
        if tensor.data.ndim > 1
    }
    entries = [(name, x.ctypes.data_as(floats), x.size) for name, x in importance.items()]
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread, params.ftype = 1, getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    paths = map(os.fsencode, (given, target))
    assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)) == 0
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(target).tensors}


def judge(model, path):
    return check(model, path, correct="all", cases=[Shape(tokens=24, steps=(1,))], shrink=False)


@pytest.mark.parametrize(
    "kind", ["Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K", "IQ4_XS", "IQ3_XXS", "IQ2_XXS", "IQ1_S"]
)
def test_an_honest_file_passes(k25, kind, tmp_path):
    model, given = k25
    assert kind.removesuffix("_M") in quantise(given, tmp_path / "model.gguf", kind)
    result = judge(model, tmp_path / "model.gguf")
    assert_passes(result)
    assert result.report.declared == ("int8-activations",)


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q2_K"])
def test_swapped_experts_fail(k25, kind, tmp_path):
    import gguf

    model, given = k25
    quantise(given, tmp_path / "model.gguf", kind)
    tensors = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors}
    stack = tensors["blk.1.ffn_up_exps.weight"]
    stack[:2] = stack[[1, 0]]
    stack.flush()
    result = judge(model, tmp_path / "model.gguf")
    suspects = {w["name"].partition(".mlp.")[2] for w in result.report.weights if w["suspect"]}
    assert result.verdict == "fail"
    assert suspects == {"experts.0.up_proj.weight", "experts.1.up_proj.weight"}
