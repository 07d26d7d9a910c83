"""`record`, with what it knows of other projects' models. It keeps to the recorder's imports."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from kimi_ref.backends.recording import vllm
from kimi_ref.errors import InputError
from kimi_ref.parity.dumps.backward_log import Respelling
from kimi_ref.parity.dumps.engines import chosen_names
from kimi_ref.parity.dumps.names import NameMap, Names
from kimi_ref.parity.dumps.recorder import Describer, Recording
from kimi_ref.parity.dumps.selection import Selection
from kimi_ref.parity.dumps.watching import innermost

# The name map that applies by default, by the module that defines the model's class.
DEFAULTS = {
    "transformers.models.kimi_k25.modeling_kimi_k25": "transformers-k2.5",
    "transformers.models.kimi_linear.modeling_kimi_linear": "transformers-linear",
    **{
        f"sglang.srt.models.{module}": "sglang"
        for module in ("deepseek_v2", "kimi_vl", "kimi_k25", "kimi_linear")
    },
    "sglang.srt.models.kimi_k3": "sglang-k3",
    **{
        f"tensorrt_llm._torch.models.modeling_{module}": names
        for module, names in {
            "deepseekv3": "tensorrt-llm",
            "kimi_k25": "tensorrt-llm",
            "kimi_linear": "tensorrt-llm-k3",  # it holds K3's text model
            "kimi_k3_vl": "tensorrt-llm-k3",
        }.items()
    },
}


def _respelling(module: nn.Module) -> Respelling | None:
    """NeMo Automodel's models bring their own way to a checkpoint's names and layouts."""
    adapter = getattr(module, "state_dict_adapter", None)
    return adapter and (lambda name, x: adapter.to_hf({name: x}))


def record(
    module: nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    taps: str | Iterable[str] = "standard",
    names: Names | list[Names] | None = None,
    prefix: str = "",
    traffic: Describer | None = None,
    layers: str | Iterable[int] | None = None,
    gradients: bool = False,
) -> Recording:
    """Record a model's inputs and its modules' outputs, until the `with` block ends or `stop()`.

    Calls after the first continue it. Where one drops tokens from the cache, or holds other
    requests, its cache or its positions must say so, or else `traffic`.

    Args:
        path: where to write the trace. With it, taps wait on disk rather than in memory.
        taps: "standard", "drafter", "all", or globs of the model's own module paths.
        names: the model's own names -> taps, as for `diff`. transformers' are known.
        prefix: the path of `module` in the release, if it is only a part of the model.
        traffic: given a call's arguments by name, returns a `Segment` for each of its requests in
            the order of their rows, or None to leave the call out.
        layers: keep only these decoder layers, as "0-2,5" or numbers, and the taps that feed them.
        gradients: record a training step, whose `backward()` runs inside the block. Each call is
            then a micro-batch, and the parameters' gradients are read when the block ends.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    if gradients and traffic:
        raise InputError("traffic: describes serving, which has no gradients")
    if vllm.is_vllm_model(module := innermost(module)):
        names, traffic = names or vllm.names_for(module), traffic or vllm.segments
    if not prefix:
        known = (DEFAULTS.get(kind.__module__) for kind in type(module).__mro__)  # FSDP2 subclasses
        names = chosen_names(names, next(filter(None, known), None))
    globs = [taps] if isinstance(taps, str) else list(taps)
    file = None if path is None else Path(path)
    selection = Selection(module, globs, NameMap(names), layers)
    return Recording(module, file, selection, prefix, traffic, gradients, _respelling(module))
