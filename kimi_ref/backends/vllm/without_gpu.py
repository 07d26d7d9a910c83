"""Running vLLM's CUDA wheel, or a checkout that was never compiled, on a CPU.

The scheduler, runner, paged cache, loaders and models stay vLLM's. Its CPU platform hosts them,
but with the choices of a GPU wherever Triton has the kernel.
"""

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

import torch

from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.backends.serving import loopback
from kimi_ref.backends.serving.stand_ins import stand_in
from kimi_ref.backends.vllm.torch_ops import OPS

CACHE_BYTES = 2**27
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # otherwise vLLM turns Triton off for want of a driver
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # so that other ranks inherit all of this
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank wants a NUMA node
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def _configure(_: type, config: Any) -> None:
    """In place of the CPU platform's, which turns off chunked prefill and prefix caching."""
    # A GPU's worker sets this scratch memory up, and KDA's kernels ask for it.
    import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("cpu"))
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    config.scheduler_config.async_scheduling = False
    config.compilation_config.cudagraph_capture_sizes = []
    config.kernel_config.moe_backend = "triton"
    config.kernel_config.enable_jit_warmup = False
    if config.cache_config.kv_cache_memory_bytes is None:  # which also skips the profiling pass
        config.cache_config.kv_cache_memory_bytes = CACHE_BYTES


def _choose_as_a_gpu_does() -> None:
    from vllm.platforms import Platform, current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def attention(_: type, *args: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        if attn_selector_config.use_sparse:
            raise NotImplementedError("sparse MLA on an FP8 cache runs only in compiled kernels")
        return AttentionBackendEnum.TRITON_MLA.get_path()

    platform = type(current_platform)
    platform.check_and_update_config = classmethod(_configure)
    platform.get_attn_backend_cls = classmethod(attention)
    platform.update_block_size_for_backend = vars(Platform)["update_block_size_for_backend"]
    # On a CPU this module ends by replacing its Triton kernels with C++ ones.
    with mock.patch.object(platform, "is_cpu", lambda _: False):
        import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    gated_norm = import_module("vllm.third_party.flash_linear_attention.ops.kda").FusedRMSNormGated
    gated_norm.forward_cpu = gated_norm.forward_cuda
    experts = import_module("vllm.model_executor.layers.fused_moe.experts.triton_moe")
    experts.TritonExperts._supports_current_device = staticmethod(lambda: True)


def _stand_in() -> None:
    from vllm.model_executor.layers.attention import MMEncoderAttention
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import (
        DeepseekScalingRotaryEmbedding,
        RotaryEmbedding,
    )
    from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend as Prefill
    from vllm.v1.attention.ops import merge_attn_states, triton_merge_attn_states

    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
    for name, op in OPS.items():
        namespace, _, short = name.partition(".")
        setattr(getattr(torch.ops, namespace), short, stand_in(f"{name}: torch", op))
    RotaryEmbedding.forward_cpu = lambda self, *args, **kwargs: self.forward_native(*args, **kwargs)
    # vLLM's own code, but not the code that a GPU runs.
    for name, owner, method in [
        ("RMSNorm", RMSNorm, "forward_native"),
        ("RoPE", RotaryEmbedding, "forward_native"),
        ("RoPE", DeepseekScalingRotaryEmbedding, "forward_native"),
        ("the router's top-k", CPURouter, "_compute_routing"),
        ("the tower's attention", MMEncoderAttention, "_forward_sdpa"),
        ("MLA's prefill attention", Prefill, "_ragged_sdpa"),
    ]:
        setattr(owner, method, stand_in(f"{name}: vLLM's torch form", getattr(owner, method)))
    Prefill.supports_out = lambda _: False  # it claims to, and then refuses for cached context
    merge_attn_states._merge_attn_states_torch = stand_in(
        "_C.merge_attn_states: vLLM's Triton form", triton_merge_attn_states.merge_attn_states
    )


def _admit_cpu_tensors() -> None:
    """Some launchers of KDA's Triton kernels insist on CUDA tensors."""
    gdn = import_module("vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn")
    kda = import_module("vllm.models.kimi_k3.nvidia.kda")
    states = import_module("vllm.v1.worker.mamba_utils")
    for owner, name in [
        (states.MambaSpecDecodeGPUContext, "compute_aligned_state_indices"),
        (gdn, "gather_initial_states"),
        (gdn.scatter_states, "_dispatch_fn"),
        (kda, "gather_initial_states"),
        (kda, "packed_causal_conv1d_supported"),
    ]:
        as_on_cuda = mock.patch.object(torch.Tensor, "is_cuda", True, create=True)
        setattr(owner, name, as_on_cuda(getattr(owner, name)))
    # It imports CUTLASS to find out that it is not wanted.
    import_module("vllm.models.kimi_k3.nvidia.model").maybe_init_gemm_rs_ar = lambda *_: False  # type: ignore[attr-defined]


@cache
def prepare_vllm() -> None:
    """Make vLLM run without a GPU, on loopback and with telemetry off. Call it first."""
    if "vllm" in sys.modules:
        raise RuntimeError("prepare_vllm() must be called before vllm is imported")
    os.environ.update(loopback.ENVIRONMENT | _ENVIRONMENT)
    interpret_triton()
    import_module("vllm.v1.worker.cpu.shm")  # vLLM's own streams and events for a CPU
    _choose_as_a_gpu_does()
    _stand_in()
    _admit_cpu_tensors()
    # It would inspect a model's class in a fresh process, which has had none of this.
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda call: call()  # type: ignore[attr-defined]
