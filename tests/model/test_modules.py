"""Shapes, dtypes and purity."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kimi_ref.common.op import Op
from kimi_ref.model import Kimi
from kimi_ref.presets import RELEASES
from tests.model.drawing import draw_model, every_release, few, prompt, tiny, words


def expected_outputs(model, module, args, b, t):
    """The shape and dtype of each tensor that a module returns, but for a layer's cache."""
    text, vision, dtype = model.config.text, model.config.vision, model.dtype
    wide, x = torch.promote_types(dtype, torch.float32), args[0]
    match type(module).__name__:
        case "Linear":
            return [((*x.shape[:-1], module.out_features), dtype)]
        case "Embedding":
            return [((*x.shape, text.width), dtype)]
        case "PatchProjection" | "PatchEmbed":
            return [((len(x), vision.width), dtype)]
        case "VisionTower":
            return [((8, 4, vision.width), dtype)]
        case "Projector":
            return [((8, text.width), dtype)]
        case "Sequential" | "ProjectorMLP":
            return [((len(x), module[-1].out_features), dtype)]
        case "Router":
            return [((b * t, text.moe.top_k), kind) for kind in (torch.int64, wide)]
        case "Indexer":
            c = text.indexer
            return [((b, t, min(t, c.top_k)), torch.int64), ((b, t, c.head_dim), dtype)]
        case "ShortConv":
            return [(x.shape, dtype), ((b, text.kda.conv_width - 1, x.shape[-1]), dtype)]
        case "KDA":
            c = text.kda
            history = (b, c.conv_width - 1, c.heads * c.head_dim), dtype
            return [(x.shape, dtype), ((b, c.heads, c.head_dim, c.head_dim), wide), *[history] * 3]
        case "MLA":
            index = [text.indexer.head_dim] if module.indexer else []
            widths = text.width, text.mla.kv_rank, text.mla.rope_dim, *index
            return [((b, t, width), dtype) for width in widths]
        case "Layer" | "Decoder":
            return [((b, t, text.width), dtype)]
    return [(x.shape, dtype)]


@every_release
@few
@given(st.data(), st.integers(4, 12))
def test_every_module_returns_its_shape_and_dtype(release, data, length):
    model = draw_model(data, release)
    tokens, seen = length + 3 * bool(model.config.vision), []

    def check(module, args, result):
        result = result[0] if type(module).__name__ in ("Layer", "Decoder") else result
        actual = [(x.shape, x.dtype) for x in tree_leaves(result) if x is not None]
        assert actual == expected_outputs(model, module, args, 2, tokens), module
        seen.append(module)

    for module in model.modules():
        if module is not model and not isinstance(module, Op):
            module.register_forward_hook(check)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        logits = model.to(dtype)(**prompt(model, length)).logits
        assert (logits.shape, logits.dtype) == ((2, tokens, model.config.text.vocab_size), dtype)
        assert logits.isfinite().all()
    assert set(model.decoder.layers) < set(seen)


def test_full_size_k3_builds_on_the_meta_device():
    with torch.device("meta"):
        model = Kimi(RELEASES["kimi-k3"].config)
    assert all(x.is_meta for x in model.state_dict().values())
    assert len(model.decoder.layers) == 93
    assert model.decoder.layers[1].block_sparse_moe.experts.up_proj.shape == (896, 3072, 3584)
    assert sum(x.numel() for x in model.parameters()) == pytest.approx(2.78e12, rel=0.01)


class FloatTypes(TorchDispatchMode):
    """Notes the float dtypes that each operator is given or returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        self.seen |= {(str(func), x.dtype) for x in tensors if x.is_floating_point()}
        return result


@every_release
def test_float64_never_passes_through_float32(release):
    model = tiny(release)
    inputs = prompt(model)
    with FloatTypes() as spy:
        model(**inputs)
    assert spy.seen
    assert not {(name, dtype) for name, dtype in spy.seen if dtype != torch.float64}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_16_bits_keeps_the_float32_parameters_unrounded(dtype):
    model = Kimi(tiny("kimi-k3").config)
    kept = ("A_log", "dt_bias", "e_score_correction_bias")
    for parameter in model.parameters():
        parameter.data.fill_(1.0002)
    for name, parameter in model.to(dtype).named_parameters():
        assert parameter.dtype == (torch.float32 if name.endswith(kept) else dtype)
        assert (parameter != 1).all() == name.endswith(kept)
    assert {parameter.dtype for parameter in model.double().parameters()} == {torch.float64}


@every_release
def test_no_input_cache_or_weight_is_changed(release):
    model = tiny(release)
    inputs = prompt(model) | {"attention_mask": torch.arange(14) >= torch.tensor([[0], [2]])}
    step = {
        "inputs_embeds": model.decoder.embed_tokens(words(model, 2, 2)),
        "attention_mask": torch.tensor([[1, 0], [1, 1]]),
        "position_ids": torch.tensor([[20, -1], [20, 21]]),
        "cache": model(**inputs).cache,
    }
    held = [x for x in tree_leaves((inputs, step, model.state_dict())) if x is not None]
    before = [x.clone() for x in held]
    model(**inputs)
    assert torch.equal(model(**step).logits, model(**step).logits)
    assert all(map(torch.equal, held, before))
