"""What `--correct` changes in SGLang, for each of the backend's deviations."""

from collections.abc import Callable
from typing import Any

from torch import nn


def _unclamp_decay(_: nn.Module) -> None:
    """Take the kernel that large batches get, which subtracts before it exponentiates."""
    from sglang.kernels.ops.attention.fla import kda

    fused: Callable[..., Any] = kda.chunk_kda_fwd_intra
    kda.chunk_kda_fwd_intra = lambda **given: fused(**given | {"fuse_diagonal": False})


def _scale_routed_experts(model: nn.Module) -> None:
    """On a GPU the experts' kernel applies the scale. Here the router is told to."""
    for module in model.modules():
        if type(module).__name__ == "KimiMoE" and module.gate.weight.is_cpu:  # type: ignore
            module.topk.topk_config.apply_routed_scaling_factor_on_output = True  # type: ignore


REPAIRS: dict[str, Callable[[nn.Module], None]] = {
    "decay-clamp": _unclamp_decay,
    "routed-scale": _scale_routed_experts,
}
