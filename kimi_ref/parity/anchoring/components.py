"""Takes a tap's golden value apart: into heads, experts, branches, channels and groups of rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from kimi_ref.common.norm import rms_norm
from kimi_ref.fast.attention import blocked_attention
from kimi_ref.parity.anchoring.aligned import AlignedDump
from kimi_ref.parity.judge.stage import Components
from kimi_ref.parity.run.edits import (
    Call,
    change_input,
    change_use,
    intercept,
    intercept_projections,
)
from kimi_ref.parity.run.rows import Rows
from kimi_ref.parity.run.taps import Tap
from kimi_ref.text.decoder import Layer
from kimi_ref.text.kda import KDA
from kimi_ref.text.moe import MoE
from kimi_ref.weights.loading.on_demand import OnDemand

# What heads and experts contribute is kept for the last rows and the first channels only. That is
# plenty to fit one gain each, and costs little at any size.
SAMPLED_ROWS, SAMPLED_CHANNELS = 256, 512
NUDGE = 1e-3  # of a softmax scale or a decay, to find the direction in which it moves the result
# KDA's A_log and dt_bias may be held in 16 bits, and the decay is exponential in both.
DECAY_CONSTANTS = 5


def first_rows(linear: Any) -> Tensor:
    """The rows of a matrix that give the sampled channels, without reading the others."""
    if isinstance(linear, OnDemand) and linear.streams("weight"):
        return linear.fetch("weight", slice(0, min(SAMPLED_CHANNELS, linear.out_features))).float()
    return linear.weight[:SAMPLED_CHANNELS].float()


def _growth(nudged: Tensor, out: Tensor) -> Tensor:
    return ((nudged / out - 1) / NUDGE).nan_to_num(0, 0, 0).flatten(1).float()


class Contributions:
    """Watches the golden run of one layer or vision block."""

    def __init__(self, module: Any, path: str, leading: tuple[int, ...]) -> None:
        self.path, self.seen = path, dict[str, Tensor]()
        # For each factor of a head's work: by what its values grow with it, before and after
        # KDA's norm.
        self.growth: dict[str, tuple[Tensor, Tensor]] = {}
        rows = torch.arange(torch.Size(leading).numel()).view(-1, leading[-1])
        self.tokens = min(leading[-1], max(1, SAMPLED_ROWS // len(rows)))  # of each sequence
        self.rows, self.count = rows[:, -self.tokens :].flatten(), rows.numel()
        self.in_text = isinstance(module, Layer)
        # For each branch, the taps that hold its result and nothing else, the innermost first.
        if self.in_text:
            attention, feed_forward = module.self_attn, module.feed_forward
            self.heads, out = attention.config.heads, attention.o_proj
            self.attention_taps = [f"{path}.self_attn.o_proj", f"{path}.self_attn"]
            self.feed_forward_tap = f"{path}.{module.feed_forward_name}"
        else:
            attention, feed_forward, self.heads, out = module, module.mlp, module.heads, module.wo
            self.attention_taps, self.feed_forward_tap = [f"{path}.wo"], f"{path}.mlp"
        norm = f"{path}.self_attn.o_norm"  # these taps hold the heads before they are joined
        self.side_by_side_taps = [f"{norm}.input", norm, f"{self.attention_taps[0]}.input"]
        self.mixing = first_rows(out).unflatten(1, (self.heads, -1))  # [c, H, V]
        # This object outlives the run, so it holds no module, which would keep the weights.
        change_input(out, partial(self._keep, "heads"))
        change_use(attention if self.in_text else out, partial(self._keep, "attention"))
        change_use(feed_forward, partial(self._keep, "feed-forward"))
        if isinstance(attention, KDA):
            intercept(attention.core, partial(self._nudge_kda, attention.o_norm.eps))
        elif not self.in_text:
            nudge = partial(self._nudge_tower, attention.core.constants["scale"])
            intercept(attention.core, nudge, innermost=True)
        elif not attention.config.absorbed:
            intercept(attention.core, self._nudge_mla, innermost=True)
        if isinstance(feed_forward, MoE):
            self._watch_experts(feed_forward)

    def _keep(self, name: str, x: Tensor) -> Tensor:
        self.seen[name] = x.reshape(self.count, -1)[self.rows].float()
        return x

    def _nudge_mla(self, call: Call) -> Tensor:
        """By what factor each head's result grows with the softmax scale, or as well with q."""
        result, skipped = call(), call.q.shape[1] - self.tokens
        queries = range(skipped, skipped + self.tokens)

        def shifted(rows: slice) -> Tensor:
            return call.visible(slice(queries[rows].start, queries[rows].stop))

        nudged = call(q=call.q[:, skipped:] * (1 + NUDGE), visible=shifted).flatten(0, 1)
        self.growth["softmax scale"] = (_growth(nudged, result[:, skipped:].flatten(0, 1)),) * 2
        return result

    def _nudge_tower(self, scale: float, call: Call) -> Tensor:
        """The same. This core takes all the queries or none, so the sampled ones run apart."""
        q, items = call.q[None, -self.tokens :], call.item[-self.tokens :, None]

        def same_item(rows: slice) -> Tensor:
            return (items[rows] == call.item)[None]

        nudged, out = (
            blocked_attention(q, call.k[None], call.v[None], scale * factor, same_item)[0]
            for factor in (1 + NUDGE, 1)
        )
        self.growth["softmax scale"] = (_growth(nudged, out),) * 2
        return call()

    def _nudge_kda(self, eps: float, call: Call) -> Any:
        """Heads do not meet in the core, so one run nudges them all."""
        out = (result := call())[0].flatten(0, 1)[self.rows]
        for factor, argument in (("decay", "log_decay"), ("beta", "beta")):
            nudged = call(**{argument: getattr(call, argument) * (1 + NUDGE)})
            pair = nudged[0].flatten(0, 1)[self.rows], out
            normed = (rms_norm(x, torch.ones_like(out[0, 0]), eps) for x in pair)
            self.growth[factor] = _growth(*pair), _growth(*normed)
        return result

    def _watch_experts(self, moe: MoE) -> None:
        self.experts = len(moe.gate.e_score_correction_bias)
        latent = isinstance(moe.routed_expert_up_proj, nn.Linear)
        up = first_rows(moe.routed_expert_up_proj) if latent else None
        norm_weight = getattr(moe.routed_expert_norm, "weight", None)
        results: list[Tensor] = []  # of each expert in use, in order, on the tokens that chose it

        def keep(call: Call, is_down: bool) -> Tensor:
            out = call()
            if is_down:
                results.append(out[:, : None if latent else SAMPLED_CHANNELS].float())
            return out

        def gather(call: Call) -> Tensor:
            out, chosen, pieces = call(), call.chosen, results.copy()
            results.clear()
            if sum(map(len, pieces)) != chosen.numel():  # the user has replaced the dispatch
                return out
            places = chosen.flatten().argsort(stable=True).argsort().view_as(chosen)[self.rows]
            each = torch.cat(pieces)[places] * call.weights[self.rows, :, None].float()
            if norm_weight is not None:  # the norm undoes whatever only rescales the sum
                total = each.sum(1, keepdim=True)
                size = total.square().mean(-1, keepdim=True)
                each = each - total * (each * total).mean(-1, keepdim=True) / size
                each = each / size.sqrt() * norm_weight.float()
            self.seen["experts"] = each if up is None else each @ up.T
            self.seen["chosen"] = chosen[self.rows]
            return out

        intercept_projections(moe.experts, keep)
        intercept(moe.experts, gather, innermost=True)
        if moe.shared_experts:
            change_use(moe.shared_experts, partial(self._keep, "shared experts"))

    def as_components(self, kind: str, names: list[str], vectors: Tensor) -> Components:
        owner = torch.arange(len(names), device=vectors.device).expand(len(vectors), -1)
        return Components(kind, names.__getitem__, len(names), self.rows, owner, vectors)

    def _each_head(self, values: Tensor) -> Tensor:
        """[r, H * V] -> what each head adds to the branch [r, H, c]"""
        return torch.einsum("rhv,chv->rhc", values.unflatten(1, (self.heads, -1)), self.mixing)

    def _factors(self, tap: Tap) -> Iterator[Components]:
        """Each head's decay, beta or softmax scale, at the first tap after them."""
        owner = torch.arange(self.heads, device=self.mixing.device).expand(len(self.rows), -1)
        for factor, (bare, normed) in self.growth.items():
            name, constants = (
                f"head {{}}'s {factor}".format,
                DECAY_CONSTANTS if factor == "decay" else 1,
            )
            each = Components(
                f"head's {factor}", name, self.heads, self.rows, owner, constants=constants
            )
            if tap.name in self.side_by_side_taps:
                yield replace(each, growth=bare if tap.name.endswith("norm.input") else normed)
                continue
            vectors = self._each_head(self.seen["heads"] * normed)
            if factor == "softmax scale":
                yield self.as_components(factor, [f"the {factor}"], vectors.sum(1, keepdim=True))
            yield replace(each, vectors=vectors)

    def components(self, dump: AlignedDump, tap: Tap) -> Iterator[Components]:
        """Those that add to this tap without passing through another that the dump holds."""

        def first_held(*names: str) -> bool:
            return tap.name == next((name for name in names if name in dump.graph.taps), None)

        seen, width = self.seen, len(self.mixing)
        if first_held(*self.attention_taps, self.path):
            names = [f"head {n}" for n in range(self.heads)]
            yield self.as_components("head", names, self._each_head(seen["heads"]))
            if "softmax scale" in self.growth:
                yield from dump.pages(tap.unit, self)
        if first_held(*self.side_by_side_taps, *self.attention_taps, self.path):
            yield from self._factors(tap)
        branches = ["attention", "feed-forward"] if tap.name == self.path else []
        if "experts" in seen and first_held(self.feed_forward_tap, self.path):
            name = "expert {}".format
            yield Components(
                "expert", name, self.experts, self.rows, seen["chosen"], seen["experts"]
            )
            branches += ["shared experts"] if "shared experts" in seen else []
        if branches:
            vectors = torch.stack([seen[name][:, :width] for name in branches], dim=1)
            yield self.as_components("branch", [f"the {name} branch" for name in branches], vectors)
        if tap.name in self.side_by_side_taps:
            yield _side_by_side("head", self.heads, self.count, self.mixing.device)


def _side_by_side(kind: str, count: int, rows: int, device: torch.device) -> Components:
    owner = torch.arange(count, device=device).expand(rows, -1)
    return Components(kind, f"{kind} {{}}".format, count, slice(None), owner)


def token_groups(rows: Rows, tokens: Tensor) -> Iterator[tuple[str, Any, Tensor]]:
    """Ways to group some of the B * T tokens. Engines have one kernel for a new prompt, one for
    a prompt that has a cache, and one for a single token."""
    phases = ["the prefill", "steps of several tokens on a cache", "the decode steps"]
    phase, columns = tokens.new_zeros(len(rows.previous)), tokens % len(rows.previous)
    for segment in rows.continued:
        phase[segment] = 1 if segment.stop - segment.start > 1 else 2
    names, request = rows.owners.flatten().unique(return_inverse=True)
    band = (rows.positions.flatten()[tokens].clamp(min=1) + 0.5).log2().long()
    step = ("pass {}" if rows.served else "step {}").format
    yield "phase", phases.__getitem__, phase[columns]
    yield "request", lambda n: f"request {int(names[n])}", request[tokens]
    yield "step", step, tokens.new_tensor(rows.pass_of)[columns]
    yield "band", lambda n: f"positions {2**n if n else 0}-{2 ** (n + 1) - 1}", band


def _row_groups(dump: AlignedDump, tap: Tap) -> Iterator[tuple[str, Any, Tensor]]:
    """Ways to group a tap's rows: the kind of group, how to name one, and each row's group."""
    case, frame = dump.whole.case, dump.frame(tap)
    rows = torch.arange(len(frame.real), device=frame.real.device)
    yield "whole tap", lambda _: "the whole tap", 0 * rows
    if tap.rows in ("patches", "merged"):
        sizes = case.counts if tap.rows == "merged" else [t * h * w for t, h, w in case.grids]
        ends = rows.new_tensor(list(accumulate(sizes)))
        yield "item", "item {}".format, torch.bucketize(rows, ends, right=True)
    elif case.rows and frame.token is not None and tap.rows != "sequences":
        yield from token_groups(case.rows, frame.origin)
    yield "row", "row {}".format, rows


def components_of(
    dump: AlignedDump, tap: Tap, width: int, inside: Contributions | None
) -> list[Components]:
    """Every way to take the tap apart, the coarsest first."""
    found = [
        Components(kind, name, int(group.max()) + 1, slice(None), group[:, None])
        for kind, name, group in _row_groups(dump, tap)
        if kind == "whole tap" or group.min() < group.max()
    ]
    if inside:
        found[-1:-1] = inside.components(dump, tap)
    real = dump.frame(tap).real
    return (
        found
        if len(real) == 1
        else [*found, _side_by_side("channel", width, len(real), real.device)]
    )
