"""The name tables: which tensors a config calls for, and how a release stores them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch.overrides import TorchFunctionMode

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.presets import Storage
from kimi_ref.weights.formats import FORMATS, Header, TensorShape, mxfp4
from kimi_ref.weights.formats.identify import PARTS

EXPERT_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
UNUSED = ("rotary_emb.inv_freq", "pos_emb.time_weight")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class _SkipInit(TorchFunctionMode):
    """On `meta`, random initialisers would import a second's worth of decompositions."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if getattr(func, "__module__", None) == "torch.nn.init":
            return (kwargs or {}).get("tensor")
        return func(*args, **(kwargs or {}))


def skeleton(config: Config) -> Kimi:
    """The model on the `meta` device."""
    with torch.device("meta"), _SkipInit():
        return Kimi(config)


def planner(config: Config) -> Kimi:
    """A model that can lay inputs out, and holds no weights."""
    model = skeleton(config)
    model.like = torch.zeros(0)
    return model


def with_experts(config: Config, counts: set[int]) -> Config:
    """The config of a pruned copy, if all its routers have one smaller count of experts."""
    moe = config.text.moe
    if not (moe and len(counts) == 1 and moe.top_k <= (count := min(counts)) < moe.experts):
        return config
    try:
        return replace(config, text=replace(config.text, moe=replace(moe, experts=count)))
    except InputError:  # so many do not fill its groups
        return config


def is_expert_stack(parameter: str) -> bool:
    return parameter.rpartition(".")[0].endswith(".experts")


def expert_name(stack: str, expert: int) -> str:
    """The model stacks its experts' matrices; a checkpoint names each."""
    experts, _, matrix = stack.rpartition(".")
    matrix = EXPERT_NAMES[matrix] if ".block_sparse_moe." in stack else matrix
    return f"{experts}.{expert}.{matrix}.weight"


def parameter_of(name: str) -> tuple[str, int | None]:
    """The parameter that holds a checkpoint's weight, and its place there if that is a stack."""
    if not (match := _EXPERT.fullmatch(name)):
        return name, None
    matrix = next((ours for ours, theirs in EXPERT_NAMES.items() if theirs == match[3]), match[3])
    return f"{match[1]}.{matrix}", int(match[2])


def weight_of(stored: str) -> str:
    """The weight that a tensor such as `w1.weight_scale` helps to store."""
    module, _, part = stored.rpartition(".")
    return f"{module}.weight" if part.startswith("weight_") or part in PARTS else stored


@lru_cache(maxsize=16)
def parameter_shapes(config: Config) -> dict[str, TensorShape]:
    return {name: tuple(p.shape) for name, p in skeleton(config).named_parameters()}


def weight_shape(name: str, config: Config) -> TensorShape:
    parameter, expert = parameter_of(name)
    return parameter_shapes(config)[parameter][0 if expert is None else 1 :]


def weight_shapes(config: Config) -> Iterator[tuple[str, TensorShape]]:
    """Every decoded weight under its released name, in the order of execution."""
    for name, shape in parameter_shapes(config).items():
        if is_expert_stack(name):
            yield from ((expert_name(name, e), shape[1:]) for e in range(shape[0]))
        else:
            yield name, shape


def quantisation_of(name: str, shape: TensorShape, storage: Storage) -> str | None:
    if storage.quantisation == "fp8":
        in_layer = ".layers." in name and len(shape) == 2 and not name.endswith(".gate.weight")
        return "fp8" if in_layer else None
    packable = ".experts." in name and shape[1] % mxfp4.GROUP == 0
    return storage.quantisation if packable else None


def stored_as(name: str, shape: TensorShape, config: Config, storage: Storage) -> dict[str, Header]:
    """The tensors in which a release stores one weight, by what follows its name."""
    if kind := quantisation_of(name, shape, storage):
        return {part.removeprefix("weight"): h for part, h in FORMATS[kind].parts(shape).items()}
    if name.endswith("A_log") and config.text.kda:
        padded = (max(shape[0], config.text.kda.head_dim),)
        shape = padded if storage.padded_a_log else (1, 1, shape[0], 1)
    return {"": Header(shape, "F32" if name.endswith(storage.float32) else "BF16")}


def stored_tensors(
    config: Config, storage: Storage, weights: Iterable[tuple[str, TensorShape]] | None = None
) -> dict[str, Header]:
    """The tensor table of a checkpoint in a release's format: whole, or for these weights."""
    table = {}
    for name, shape in weight_shapes(config) if weights is None else weights:
        for suffix, header in stored_as(name, shape, config, storage).items():
            table[name + suffix] = header
        if storage.stale_inv_freq and name.endswith("kv_b_proj.weight"):
            pairs = config.text.width // config.text.mla.heads // 2
            table[name.replace("kv_b_proj.weight", UNUSED[0])] = Header((pairs,), "BF16")
    return table
