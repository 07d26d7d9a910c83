"""Forward hooks for MLX, which has none."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.model import Kimi
from kimi_ref.parity.dumps.entry import is_media
from kimi_ref.parity.dumps.steps import join_steps

# By the golden model's names. Nothing inside KDA: on Metal its decoding step is compiled.
_TAPPED = re.compile(
    r"vision_tower(\.patch_embed|\.encoder\.final_layernorm)?"
    r"|.*blocks\.\d+(\.(norm0|wqkv|wo|norm1|mlp|mlp\.fc0))?"
    r"|\w+_projector(\.pre_norm)?"
    r"|.*model\.(embed_tokens|norm)"
    r"|.*layers\.\d+(\.(input_layernorm|self_attn|post_attention_layernorm|mlp|block_sparse_moe))?"
    r"|.*\.(q_a_proj|q_a_layernorm|kv_a_proj_with_mqa|kv_a_layernorm|shared_experts)"
)
_ROUTERS = ("group_expert_select", "_group_expert_select")


def to_torch(array: Any) -> Tensor:
    """A copy: MLX writes image features into the embeddings in place."""
    import mlx.core as mx

    if not mx.issubdtype(array.dtype, mx.floating):
        return torch.from_numpy(np.array(array, np.int64))
    dtype = getattr(torch, str(array.dtype).rpartition(".")[2])
    return torch.from_numpy(np.array(array.astype(mx.float32))).to(dtype)


def swap(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until the stack closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def home_of(module: Any) -> Any:
    """The file that defines a layer, and the plain functions that it calls."""
    return sys.modules[type(module).__module__]


def golden_path(path: str, model: Kimi) -> str:
    path = re.sub(r"^(language_model\.)?(?=model\.|lm_head)", model.text_prefix, path)
    path = re.sub(r"^vision_tower\.(?=blocks|final)", "vision_tower.encoder.", path)
    if layer := re.match(r"(.*layers\.(\d+)\.)mlp\b(.*)", path):
        return f"{layer[1]}{model.decoder.layers[int(layer[2])].feed_forward_name}{layer[3]}"
    return path.replace(".attn.", ".")


class MlxHooks:
    """Swaps each tapped module's class for one that keeps its outputs."""

    def __init__(self, model: Kimi) -> None:
        self.model = model
        self.parts: dict[str, list[Tensor]] = defaultdict(list)
        self.running: list[str] = []  # the tapped modules that have been entered and not left

    def keep(self, name: str, output: Any) -> None:
        if isinstance(output, tuple):  # a K3 layer also returns the finished blocks
            output = output[0]
        self.parts[name] += map(to_torch, output if isinstance(output, list) else [output])

    def _tapped_class(self, original: Any, name: str) -> type:
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            self.running.append(name)
            output = original.__call__(module, *args, **kwargs)
            self.keep(self.running.pop(), output)
            return output

        members = {"__call__": call, "__module__": original.__module__}
        return type(original.__name__, (original,), members)

    def _tapped_router(self, select: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            chosen, weights = select(*args, **kwargs)
            self.keep(f"{self.running[-1]}.gate.topk_idx", chosen)
            self.keep(f"{self.running[-1]}.gate.topk_weight", weights)
            return chosen, weights

        return call

    @contextmanager
    def attached(self, network: Any) -> Iterator[None]:
        with ExitStack() as stack:
            home = home_of(network.layers[0])
            for router in _ROUTERS:
                if select := getattr(home, router, None):
                    swap(stack, home, router, self._tapped_router(select))
            for path, module in network.named_modules():
                if _TAPPED.fullmatch(name := golden_path(path, self.model)):
                    swap(stack, module, "__class__", self._tapped_class(type(module), name))
            yield

    def taps(self, batch: int, lengths: list[int]) -> dict[str, Tensor]:
        joined = {}
        for name, parts in self.parts.items():
            # With media, the ids are embedded one prompt at a time.
            by_prompt = name.endswith("embed_tokens") and any(len(x) != batch for x in parts)
            if is_media(name) or by_prompt:
                joined[name] = torch.cat(parts)
            else:
                value = join_steps(name, parts, batch, lengths)
                joined[name] = value.flatten(0, 1) if ".gate." in name else value
        return joined
