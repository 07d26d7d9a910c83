"""SGLang's GPU wheel on a CPU.

SGLang's own CPU platform needs its compiled kernels. Here it gets a platform that is neither CPU
nor CUDA and has Triton, so it takes the Triton kernels of its GPU path. Where that path is CUDA
code, it falls back on its own torch code. Nothing here computes a value.
"""

import os
import pkgutil
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from kimi_ref.backends.interpreter import interpret_triton
from kimi_ref.backends.serving import loopback
from kimi_ref.backends.serving.stand_ins import stand_in
from kimi_ref.backends.sglang.absent import AbsentPackages

_UNUSED = ("torchvision", "soundfile", "IPython", "scipy", "interegular", "dill")
_CALLS_TORCHVISION = "sglang.srt.multimodal.exact_gpu_image_preprocess"  # as it is imported
_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_ROPE_CACHE_FP32": "1",  # as on CUDA
    "TORCHDYNAMO_DISABLE": "1",
}
_SPECULATION_OPS = {
    "reconstruct_tree": "reconstruct_indices_from_tree_mask",
    "spec_tree": "verify_tree_greedy",
}


def _other_models() -> str:
    """SGLang imports some hundreds of models to find one."""
    spec = find_spec("sglang")
    folders = [f"{root}/srt/models" for root in (spec and spec.submodule_search_locations) or ()]
    names = (module.name for module in pkgutil.iter_modules(folders))
    return ",".join(name for name in names if not name.startswith(("kimi", "deepseek_v2")))


def _stand_for_absent_packages() -> None:
    from transformers.utils import import_utils

    import_utils.is_torchvision_available()  # it remembers, and so never sees the placeholder
    absent = {"sgl_kernel", *(name for name in _UNUSED if not find_spec(name))}
    if "torchvision" in absent:
        absent.add(_CALLS_TORCHVISION)
    # Off CUDA, SGLang borrows compiled ops from vLLM if it finds it.
    sys.meta_path.insert(0, AbsentPackages(absent, hidden={"vllm"}))


def _choose_platform() -> None:
    from sglang.srt import platforms
    from sglang.srt.platforms.device_mixin import PlatformEnum
    from sglang.srt.platforms.interface import PlatformCapabilities

    class Interpreted(platforms.CpuSRTPlatform):
        _enum = PlatformEnum.UNSPECIFIED
        capabilities = PlatformCapabilities(supports_triton=True)

    platforms.current_platform.__class__ = Interpreted


def _set(module: str, name: str, value: object) -> None:
    """Replace a global of SGLang's. It fails if a later version has none of that name."""
    getattr(found := import_module(f"sglang.{module}"), name)
    setattr(found, name, value)


def _admit_cpu_tensors(module: str, name: str) -> None:
    """The launcher of a Triton kernel that raises unless its tensors say they are on a device."""
    launch = getattr(import_module(f"sglang.{module}"), name)
    _set(module, name, patch("torch.Tensor.is_xpu", True)(launch))


def _admit_plain_rope() -> None:
    """For a CPU it builds only YaRN. Kimi-VL's plain RoPE is built as for a GPU."""
    from sglang.srt.layers.rotary_embedding import factory

    yarn = factory.get_rope_cpu

    def build(*args: Any) -> Any:
        *common, _ = args  # the last is the device
        return yarn(*args) if common[5] else factory.get_rope(*common)  # 5 is `rope_scaling`

    factory.get_rope_cpu = build


def _list_torch_fallbacks() -> None:
    """SGLang picks each of these ops' forms by itself. Those that lose a kernel are reported."""
    from sglang.kernels.fused_op import BaseFusedOp

    resolve = BaseFusedOp._resolve_forward_method

    def listing(op: Any) -> Any:
        if (form := resolve(op)) == op.forward_native and op._platform_method("cuda"):
            return stand_in(f"{type(op).__name__} -> SGLang's torch form", form)
        return form

    BaseFusedOp._resolve_forward_method = listing


@cache
def prepare_sglang() -> None:
    """Call this before SGLang or Triton is imported."""
    os.environ.update(_ENVIRONMENT | loopback.ENVIRONMENT)
    os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", _other_models())
    interpret_triton()
    _stand_for_absent_packages()
    _choose_platform()


@cache
def prepare_scheduler() -> None:
    """As `prepare_sglang`, for whole models. It imports far more."""
    prepare_sglang()
    import torch

    torch.cuda.Stream = type("Stream", (), {"__new__": lambda *_, **__: None})  # type: ignore
    torch.Tensor.pin_memory = lambda self: self  # type: ignore
    _list_torch_fallbacks()
    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        _admit_cpu_tensors("kernels.ops.mamba.mamba_state_scatter_triton", name)
    _set("srt.layers.rotary_embedding.base", "_is_cpu", True)  # or it wants vLLM's kernel
    _admit_plain_rope()
    for module in ("cache_locs", "reconstruct_tree", "spec_tree"):
        _set(f"kernels.ops.speculative.{module}", "_is_xpu", True)  # their Triton forms
    for module, op in _SPECULATION_OPS.items():
        module = f"kernels.ops.speculative.{module}"
        form = getattr(import_module(f"sglang.{module}"), f"{op}_triton")
        _set(module, f"{op}_triton", stand_in(f"{op} -> SGLang's Triton form", form))
    _set("srt.arg_groups.mamba_hook", "_platform_supports_mamba_cache_extra_buffer", lambda: True)
    _set("srt.utils.numa_utils", "init_threads_binding", lambda **_: None)  # a NUMA node each
