"""SGLang 1.0.1: on a CPU, Kimi-Linear's MoE ignores `routed_scaling_factor`.

`KimiMoE` leaves the scale to the experts' kernel, and `UnquantizedFusedMoEMethod.forward_cpu` never
applies it. Doubling the scale should double the output.
"""

import torch

from kimi_ref.backends.sglang.without_gpu import prepare_scheduler

prepare_scheduler()  # only lets the GPU wheel be imported on a CPU

from sglang.srt.configs.kimi_linear import KimiLinearConfig  # noqa: E402
from sglang.srt.models.kimi_linear import KimiMoE  # noqa: E402
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
get_parallel().override_permanently(tp_group=None)
sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_shared_experts": None}


@torch.no_grad()
def output(scale):
    config = KimiLinearConfig(
        num_experts=4, num_experts_per_token=2, routed_scaling_factor=scale, **sizes
    )
    moe = KimiMoE(config)
    for weight in moe.parameters():
        weight.fill_(0.01)
    return moe(torch.ones(1, 64)).norm()


print(f"a scale of 2 multiplies the output by {output(2.0) / output(1.0):.2f}")
