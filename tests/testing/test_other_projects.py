"""Kernels that other people wrote: the plain PyTorch forms in fla, transformers and
compressed-tensors. Each adapter only moves arguments into place."""

import importlib.util
import inspect
from functools import cache, partial
from importlib.metadata import distribution

import pytest
import torch
from torch.func import functional_call

from kimi_ref.testing import KernelMismatch, check_kernel
from tests.testing.honest import varlen

pytestmark = pytest.mark.parity
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)
NARROW = {"key_dim": [3, 16, 32], "value_dim": [5, 16], "heads": [1, 2]}


@cache
def fla(op):
    """Importing fla's package needs Triton, which its naive files do not."""
    path = distribution("fla-core").locate_file(f"fla/ops/{op}/naive.py")
    spec = importlib.util.spec_from_file_location(f"fla_naive_{op}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def passes(kernel, mechanism, dtype, backward=True, **pins):
    assert check_kernel(kernel, mechanism, dtype=dtype, examples=20, **pins)
    if backward:
        assert check_kernel(kernel, mechanism, dtype=dtype, examples=4, backward=True, **pins)


def kda(fn):
    return varlen(lambda *args: fn(*args[:5], initial_state=args[5], output_final_state=True))


@every_dtype
def test_flas_recurrent_kda(dtype):
    passes(kda(fla("kda").naive_recurrent_kda), "kda", dtype, **NARROW)


@every_dtype
def test_flas_chunked_kda(dtype):
    kernel = kda(partial(fla("kda").naive_chunk_kda, chunk_size=16))
    passes(kernel, "kda", dtype, False, tokens=[16, 32, 64], packed=False, **NARROW)


def test_flas_chunked_kda_takes_only_whole_chunks():
    with pytest.raises(KernelMismatch, match="raised AssertionError") as caught:
        check_kernel(kda(fla("kda").naive_chunk_kda), "kda")
    assert caught.value.case.choices["tokens"] == 1


def test_flas_kda_narrows_float64():
    with pytest.raises(KernelMismatch, match="is off by"):
        check_kernel(kda(fla("kda").naive_recurrent_kda), "kda", dtype=torch.float64, **NARROW)


@every_dtype
def test_flas_attention_residuals(dtype):
    def kernel(blocks, running, norm_weight, query, eps):
        entries = [x.contiguous() for x in (*blocks, running)]
        return fla("attnres").naive_attnres(query, entries, norm_weight, rms_eps=eps)

    passes(kernel, "attn_res", dtype)


@every_dtype
@pytest.mark.parametrize("form", ["recurrent", "chunk"])
def test_transformers_kda(form, dtype):
    fn = inspect.unwrap(getattr(modeling("kimi_linear"), f"{form}_kimi_delta_attention"))
    passes(kda(fn), "kda", dtype, **NARROW)


@every_dtype
def test_transformers_convolution(dtype):
    def kernel(x, weight, history, real, cu_seqlens):
        update = inspect.unwrap(modeling("kimi_linear").causal_conv1d_update)
        window = history.mT.clone()
        return update(x.mT, window, weight[:, 0], activation="silu").mT, window.mT

    passes(kernel, "short_conv_silu", dtype, state=True, padded=False, packed=False)


@every_dtype
def test_transformers_gated_norm(dtype):
    def kernel(x, gate, weight, eps):
        norm = modeling("kimi_linear").KimiLinearRMSNormGated(len(weight), eps)
        return functional_call(norm, {"weight": weight}, (x, gate))

    passes(kernel, "gated_norm", dtype)


def router(x, weight, bias, c):
    from transformers import DeepseekV3Config

    config = DeepseekV3Config(
        hidden_size=x.shape[1],
        n_routed_experts=c.experts,
        num_experts_per_tok=c.top_k,
        n_group=c.groups,
        topk_group=c.top_groups,
        norm_topk_prob=c.renormalize,
        routed_scaling_factor=c.routed_scale,
        num_attention_heads=1,
        num_key_value_heads=1,
    )
    module = modeling("deepseek_v3").DeepseekV3TopkRouter(config)
    held = {"weight": weight, "e_score_correction_bias": bias}
    _, weights, chosen = functional_call(module, held, x.contiguous())
    return chosen, weights


@every_dtype
def test_transformers_router(dtype):
    pins = {"scoring": "sigmoid", "top_k": [2, 3, 8]}
    passes(router, "router", dtype, **pins)


def test_transformers_router_renormalises_a_single_expert():
    """Moonshot's does not. No release chooses only one."""
    with pytest.raises(KernelMismatch, match="weights") as caught:
        check_kernel(router, "router", scoring="sigmoid")
    assert (caught.value.case.choices["top_k"], caught.value.case.choices["renormalize"]) == (
        1,
        True,
    )


@every_dtype
def test_transformers_experts(dtype):
    from transformers import DeepseekV3Config

    def kernel(x, chosen, weights, gate, up, down, gating):
        config = DeepseekV3Config(
            hidden_size=128, n_routed_experts=len(gate), moe_intermediate_size=1
        )
        held = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
        module = modeling("deepseek_v3").DeepseekV3Experts(config)
        return functional_call(module, held, (x, chosen, weights))

    passes(kernel, "experts", dtype, gating="silu")


@every_dtype
def test_transformers_2d_rope(dtype):
    from transformers import Kimi_K25VisionConfig

    def kernel(x, position, theta):
        k25 = modeling("kimi_k25")
        config = Kimi_K25VisionConfig(hidden_size=x.shape[-1], num_attention_heads=1)
        cos, sin = k25.Kimi_K25VisionRotaryEmbedding(config)(x, position)
        halves = x.unflatten(-1, (-1, 2)).mT.flatten(-2)  # as its loader reorders q and k
        turned, _ = k25.apply_rotary_pos_emb_vision(halves, halves, cos, sin)
        return turned.unflatten(-1, (2, -1)).mT.flatten(-2)

    passes(kernel, "rope2d", dtype)


def patch_embed(patches, weight, bias, table, grid_thws, interpolation):
    from transformers import Kimi_K25VisionConfig

    rows, columns, width = table.shape
    config = Kimi_K25VisionConfig(
        hidden_size=width, num_attention_heads=1, pos_emb_height=rows, pos_emb_width=columns
    )
    held = {"proj.weight": weight, "proj.bias": bias, "pos_emb.position_embeddings": table}
    module = modeling("kimi_k25").Kimi_K25VisionPatchEmbed(config)
    return functional_call(module, held, (patches.contiguous(), grid_thws.contiguous()))


@every_dtype
def test_transformers_patch_embedding(dtype):
    pins = {"interpolation": "bicubic", "bias": True, "table_rows": 7, "table_columns": 7}
    passes(patch_embed, "patch_embed", dtype, **pins)


def test_transformers_patch_embedding_assumes_a_square_table():
    with pytest.raises(KernelMismatch, match="is off by") as caught:
        check_kernel(patch_embed, "patch_embed", interpolation="bicubic", bias=True, table_rows=2)
    assert caught.value.case.choices["table_columns"] == 3


@every_dtype
def test_transformers_mxfp4(dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def kernel(packed, scale, dtype):
        blocks = packed.reshape(1, *scale.shape, 16)
        return convert_moe_packed_tensors(blocks, scale[None], dtype=dtype)[0].T

    passes(kernel, "mxfp4", dtype, False)


@every_dtype
def test_compressed_tensors_int4(dtype):
    from compressed_tensors.compressors import unpack_from_int32

    def kernel(packed, scale, dtype):
        levels = unpack_from_int32(packed, 4, torch.Size([len(packed), 8 * packed.shape[1]]))
        return (levels.unflatten(1, (-1, 32)) * scale[..., None].to(dtype)).flatten(1)

    passes(kernel, "int4", dtype, False)
