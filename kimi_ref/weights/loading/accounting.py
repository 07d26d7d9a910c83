"""Accounts for every tensor of a checkpoint, from headers alone."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import Literal, NamedTuple

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.formats import FLOATS, Header, TensorShape, Undecodable
from kimi_ref.weights.formats.base import part_fits
from kimi_ref.weights.loading.dialects import Released
from kimi_ref.weights.loading.store import Weights, misfit
from kimi_ref.weights.names import UNUSED, weight_shapes
from kimi_ref.weights.part import Part, is_vision, layer_of

# Fields whose absence means "off". Tensors then go unclaimed, and the error should say why.
_SWITCHES = {
    "_res_": "attn_res_block_size",
    "routed_expert_norm": "latent_moe_use_norm",
    "routed_expert_": "routed_expert_hidden_size",
    "self_attn.g_": "mla_use_output_gate or use_full_rank_gate",
    "indexer": "dsa_config",
}


# What an engine needs to round activations and the cache. The golden model rounds neither.
_ENGINE_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "prob_output_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
)


class Problem(NamedTuple):
    kind: Literal["missing", "extra", "misshapen", "undecodable"]
    name: str
    detail: str = ""


Parts = tuple[tuple[str, Header], ...]


def _fits(part: str, found: Header, wanted: Header) -> bool:
    if part == "A_log" and found.dtype in FLOATS:  # [1, 1, heads, 1], or flat and perhaps padded
        flat = len(found.shape) == 1 and found.shape >= wanted.shape
        return flat or found.shape == (1, 1, *wanted.shape, 1)
    return part_fits(part, found, wanted)


def _account(
    weights: Weights, leaf: str, shape: TensorShape, in_tower: bool, parts: Parts
) -> tuple[list[str], list[Problem]]:
    """Which of a module's tensors hold its weight `leaf`, and what is wrong with them."""
    found, is_matrix = dict(parts), leaf == "weight" and len(shape) == 2
    kind = weights.identify(found, shape, in_tower) if is_matrix else None
    if isinstance(kind, Undecodable):
        return [], [Problem("undecodable", leaf, kind.name)]
    wanted = kind.parts(shape) if kind else {leaf: Header(shape, "BF16")}
    problems = [Problem("missing", part) for part in wanted if part not in found]
    problems += [
        Problem("misshapen", part, misfit(found[part], header))
        for part, header in wanted.items()
        if part in found and not _fits(part, found[part], header)
    ]
    return [part for part in found if part in wanted or part in _ENGINE_SCALES], problems


def is_draft(name: str, config: Config, draft_layers: int) -> bool:
    """Whether a tensor is a drafter's: one of the layers that predict further tokens."""
    if "mtp" in name and "mtp" in name.split("."):
        return True
    return bool(draft_layers) and 0 <= (layer_of(name) or 0) - config.text.layers < draft_layers


def _unused(name: str, header: Header) -> bool:
    # With no shared experts, Moonshot's code still saves their matrices, empty.
    empty = ".shared_experts." in name and 0 in header.shape
    leaf = name.rpartition(".")[2]  # a conversion from INT4 may leave its `weight_shape` behind
    return empty or name.endswith(UNUSED) or leaf in (*_ENGINE_SCALES, "weight_shape")


def _owners(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def find_problems(weights: Weights, part: Part) -> Iterator[Problem]:
    """Tensors that are there are named as their files spell them."""
    source, config = weights.source, weights.config
    spelt = source.spelling if isinstance(source, Released) else {}
    unclaimed: dict[str, dict[str, Header]] = defaultdict(dict)
    for name, header in source.headers.items():
        module, _, leaf = name.rpartition(".")
        unclaimed[module][leaf] = header
    account = cache(partial(_account, weights))  # thousands of experts share one answer
    undecodable = set()
    for weight, shape in weight_shapes(config):
        module, _, leaf = weight.rpartition(".")
        found = unclaimed[module]
        claimed, problems = account(leaf, shape, is_vision(module), tuple(found.items()))
        for tensor in claimed:
            del found[tensor]
        for kind, tensor, detail in problems:
            if kind == "undecodable":
                undecodable.add(module)
            if kind == "misshapen" or part.holds(weight):
                name = f"{module}.{tensor}"
                yield Problem(kind, spelt.get(name, name), detail)
    left = {
        f"{module}.{leaf}" if module else leaf: header
        for module, found in unclaimed.items()
        for leaf, header in found.items()
    }
    # A drafter's layer is known by its `eh_proj` too, since not every config counts them.
    drafts = sum(name.endswith(".eh_proj.weight") for name in left)
    for name in sorted(left):
        if not (
            _unused(name, left[name])
            or is_draft(name, config, max(drafts, weights.draft_layers))
            or not undecodable.isdisjoint(_owners(name))
        ):
            yield Problem("extra", spelt.get(name, name))


def refuse_problems(weights: Weights, part: Part) -> None:
    """An undecodable weight is no problem until it is read."""
    problems = [p for p in find_problems(weights, part) if p.kind != "undecodable"]
    if not problems:
        return
    lines = [
        f"{'unknown' if kind == 'extra' else kind} tensor {name} {detail}".rstrip()
        for shown in ("missing", "misshapen", "extra")
        for kind, name, detail in islice((p for p in problems if p.kind == shown), 3)
    ]
    if len(problems) > len(lines):
        fields = [
            field for mark, field in _SWITCHES.items() if any(mark in p.name for p in problems)
        ]
        hint = f" Does config.json lack {', or '.join(fields)}?" if fields else ""
        lines.append(f"{len(problems)} problems in all, which `kimi-ref inspect` lists.{hint}")
    raise InputError(f"{weights.where}: " + "\n  ".join(lines))
