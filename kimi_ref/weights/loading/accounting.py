"""Accounts for every tensor of a checkpoint, from headers alone."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Literal, NamedTuple

from kimi_ref.errors import InputError
from kimi_ref.weights.formats.decoders import Blocking, Header, Shape, stored_kind, stored_parts
from kimi_ref.weights.loading.dialects import Released
from kimi_ref.weights.loading.store import Weights
from kimi_ref.weights.names import UNUSED, weight_shapes
from kimi_ref.weights.part import Part

FLOATS = ("BF16", "F16", "F32", "F64")

# Fields whose absence means "off". Tensors then go unclaimed, and the error should say why.
_SWITCHES = {
    "_res_": "attn_res_block_size",
    "routed_expert_norm": "latent_moe_use_norm",
    "routed_expert_": "routed_expert_hidden_size",
    "self_attn.g_": "mla_use_output_gate or use_full_rank_gate",
    "indexer": "dsa_config",
    "vision_tower": "qkv_hidden_size, norm_type, attn_bias, linear_bias or patch_embed_proj_bias",
}


class Problem(NamedTuple):
    kind: Literal["missing", "extra", "misshapen"]
    name: str
    detail: str = ""


@lru_cache(maxsize=256)
def _misfit(leaf: str, found: Header, wanted: Header) -> str | None:
    if leaf == "A_log":  # one per head: [1, 1, H, 1], or flat and perhaps padded
        (heads,) = wanted.shape
        fits = found.shape == (1, 1, heads, 1) or (
            len(found.shape) == 1 and found.shape >= (heads,)
        )
    else:
        fits = found.shape == wanted.shape
    kinds = (FLOATS, ("I32", "I64") if leaf == "weight_shape" else (), (wanted.dtype,))
    if fits and any(found.dtype in kind and wanted.dtype in kind for kind in kinds):
        return None
    dtype = "a float type" if wanted.dtype in FLOATS else wanted.dtype
    return f"is {list(found.shape)} {found.dtype}, not {list(wanted.shape)} in {dtype}"


@lru_cache(maxsize=256)
def _wanted(kind: str | None, shape: Shape, blocking: Blocking) -> dict[str, Header]:
    return stored_parts(kind, shape, blocking) if kind else {"": Header(shape, "BF16")}


def _unused(name: str, header: Header) -> bool:
    # With no shared experts, Moonshot's code still saves their matrices, empty.
    return name.endswith(UNUSED) or (".shared_experts." in name and 0 in header.shape)


def find_problems(weights: Weights, part: Part) -> Iterator[Problem]:
    """Tensors that are there are named as their files spell them."""
    source = weights.source
    headers, spelt = source.headers, source.spelling if isinstance(source, Released) else {}
    unclaimed = set(headers)
    for weight, shape in weight_shapes(weights.config):
        kind = stored_kind(weight, headers) if len(shape) == 2 else None
        for suffix, wanted in _wanted(kind, shape, weights.blocking).items():
            name = weight + suffix
            unclaimed.discard(name)
            if (found := headers.get(name)) is None:
                if part.holds(weight):
                    yield Problem("missing", name)
            elif found != wanted and (detail := _misfit(name.rpartition(".")[2], found, wanted)):
                yield Problem("misshapen", spelt.get(name, name), detail)
    for name in sorted(unclaimed):
        if not _unused(name, headers[name]):
            yield Problem("extra", spelt.get(name, name))


def refuse_problems(weights: Weights, part: Part) -> None:
    problems = list(find_problems(weights, part))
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
