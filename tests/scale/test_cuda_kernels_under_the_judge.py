"""Real GPU kernels in a port's place. Needs a GPU, and fla-core with Triton."""

import pytest
import torch

import kimi_ref
from kimi_ref.fast.attention import fused_attention
from kimi_ref.parity.run.edits import change_input, find, replace_forward
from kimi_ref.text.kda import KDA
from kimi_ref.text.mla import MLA

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


def port_of(preset, kernel, seed):
    """In bfloat16, with cuBLAS, torch's fused attention and one of fla's KDA kernels."""
    from fla.ops import kda

    def kda_core(q, k, v, log_decay, beta, state, cu_seqlens):
        options = {"initial_state": state, "output_final_state": True, "cu_seqlens": cu_seqlens}
        return getattr(kda, kernel)(q, k, v, log_decay, beta, **options)

    def mla_core(q, k, v, scale, visible):
        return fused_attention(q, k, v, scale, visible(slice(None)))

    port = kimi_ref.load(preset, torch.bfloat16, "cuda", seed=seed)
    for module in find(port, KDA):
        replace_forward(module.core, kda_core)
    for module in find(port, MLA):
        replace_forward(module.core, mla_core)
    return port


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel", ["chunk_kda", "fused_recurrent_kda"])
@pytest.mark.parametrize("preset", ["kimi-linear-small", "kimi-k3-small"])
def test_honest_kernels_pass_and_one_head_5_percent_off_fails(preset, kernel, seed):
    golden, port = kimi_ref.load(preset, device="cuda", seed=seed), port_of(preset, kernel, seed)
    text = torch.randint(250, (1, 300), generator=torch.Generator().manual_seed(seed))
    steps = torch.tensor([297, 1, 1, 1])
    for ids in (text, text[:, :1].expand(1, 300)):
        report = kimi_ref.diff(golden, kimi_ref.trace(port, input_ids=ids, step_lengths=steps))
        assert report.verdict == "pass", report

    attention = port.decoder.layers[1].self_attn
    gains = torch.ones(attention.config.heads, 1, device="cuda").index_fill(
        0, torch.tensor(3).cuda(), 0.95
    )
    change_input(
        attention.o_proj, lambda x: (x.unflatten(-1, (len(gains), -1)) * gains).flatten(-2).to(x)
    )
    report = kimi_ref.diff(golden, kimi_ref.trace(port, input_ids=text))
    assert report.first_failure.endswith("layers.1.self_attn"), report
    assert f"only in head 3 of {len(gains)}" in report.pattern, report
