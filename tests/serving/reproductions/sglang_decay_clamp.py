"""SGLang 1.0.1: `chunk_kda` is wrong where the decay within 16 tokens passes 2^126.

The state is all but forgotten at each token, so every output should be beta * v = 0.5. Where
chunks x heads is at most 256, `fuse_diagonal` clamps the summed log-decays, and it is not.
"""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    from kimi_ref.backends.sglang.without_gpu import prepare_sglang

    prepare_sglang()

from sglang.kernels.ops.attention.fla.kda import chunk_kda  # noqa: E402

torch.set_default_device(device)
q = torch.zeros(1, 16, 1, 128, dtype=torch.bfloat16)
q[..., 0] = 1
for log_decay in (-5.0, -20.0):
    out = chunk_kda(
        q=q,
        k=q,
        v=torch.ones_like(q),
        g=torch.full_like(q, -log_decay),  # the gate is -exp(A_log) * softplus(g + dt_bias)
        A_log=torch.zeros(1),
        dt_bias=torch.zeros(128),
        beta=torch.full(q.shape[:3], 0.5),
        scale=1.0,
        initial_state=torch.zeros(1, 1, 128, 128),
        initial_state_indices=torch.zeros(1, dtype=torch.int32),
        cu_seqlens=torch.tensor([0, 16], dtype=torch.int32),
    )
    print(f"log-decay {log_decay}: largest error {(out.float() - 0.5).abs().max():.2f}")
