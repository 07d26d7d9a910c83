"""Scales that a quantiser moved from one weight to the next, which keeps the model's function.

    reader @ diag(1 / r)  applied to  diag(r) @ maker   =   reader applied to maker

AWQ and SmoothQuant do this so that the reader rounds better. The maker is a norm or a matrix. Where
the port shows such a fold, its weights are judged against the source's with the same fold made.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.parity.port_weights.faults import SIXTEEN_BITS, distance
from kimi_ref.parity.port_weights.gains import Moments
from kimi_ref.parity.port_weights.overlay import Overlay
from kimi_ref.parity.port_weights.residual import RUINED, regridding
from kimi_ref.weights.names import expert_name

_ASKED = 8  # readers that are asked whether they follow a fold
_ROWS, _FEW_ROWS = slice(256), slice(32)  # of each, that answer
_ATTENTION_READERS = (
    *("q_proj", "q_a_proj", "kv_a_proj_with_mqa", "k_proj", "v_proj", "f_a_proj", "b_proj"),
    *("g_proj", "g_a_proj", "indexer.wk", "indexer.weights_proj"),
)


@dataclass(frozen=True, eq=False)
class Link:
    """Channels that one weight makes and others read, with nothing nonlinear in between."""

    maker: str
    readers: list[str]
    rows: Tensor | slice  # of the maker, one for each channel


class Fold(NamedTuple):
    factors: Tensor  # r, for each channel
    errors: Tensor  # the standard error of each, as a share of it
    doubt: float  # the relative error that they may all share


def _link(prefix: str, maker: str, *readers: str, rows: Tensor | None = None) -> Link:
    maker, *names = (f"{prefix}{module}.weight" for module in (maker, *readers))
    return Link(maker, names, slice(None) if rows is None else rows)


def _layer_links(config: Config, layer: str, number: int) -> Iterator[Link]:
    text, mla, attention = config.text, config.text.mla, f"{layer}self_attn."
    readers = [*_ATTENTION_READERS, *([] if mla.q_rank else ["indexer.wq_b"])]
    yield _link(layer, "input_layernorm", *(f"self_attn.{name}" for name in readers))
    yield _link(attention, "q_a_layernorm", "q_b_proj", "indexer.wq_b")
    yield _link(attention, "kv_a_layernorm", "kv_b_proj")
    values = torch.arange(mla.heads * (mla.nope_dim + mla.v_dim)).view(mla.heads, -1)
    yield _link(attention, "kv_b_proj", "o_proj", rows=values[:, mla.nope_dim :].flatten())
    yield _link(attention, "o_norm", "o_proj")
    yield from (_link(attention, f"{x}_a_proj", f"{x}_b_proj") for x in "fg")
    yield from (_link(layer, f"{x}_res_norm", f"{x}_res_proj") for x in ("self_attention", "mlp"))

    matrices, experts = ("gate_proj", "up_proj", "down_proj"), []
    dense, readers = "mlp", []
    if (moe := text.moe) and number in text.moe_layers:
        dense, readers = f"{moe.name}.shared_experts", [f"{moe.name}.gate"]
        stacks = [f"{layer}{moe.name}.experts.{matrix}" for matrix in matrices]
        experts = [
            [expert_name(stack, e).removeprefix(layer).removesuffix(".weight") for stack in stacks]
            for e in range(moe.experts)
        ]
        entries = [name for gate, up, _ in experts for name in (gate, up)]
        if moe.latent_width:
            latent = f"{moe.name}.routed_expert"
            yield _link(layer, f"{latent}_down_proj", *entries)
            yield _link(layer, f"{latent}_norm", f"{latent}_up_proj")
            entries = [f"{latent}_down_proj"]
        readers += entries
    gate, up, down = (f"{dense}.{matrix}" for matrix in matrices)
    yield _link(layer, "post_attention_layernorm", gate, up, *readers)
    if text.gating.kind == "silu" or text.gating.up_cap is None:  # a cap is not linear
        yield from (_link(layer, up, down) for _, up, down in [(gate, up, down), *experts])


def links(config: Config) -> Iterator[Link]:
    """Every place where scales can be folded. Some of the names are of no weight of this model."""
    prefix = "language_model." if config.vision else ""
    for number in range(config.text.layers):
        yield from _layer_links(config, f"{prefix}model.layers.{number}.", number)
    yield _link(prefix, "model.output_attn_res_norm", "model.output_attn_res_proj")
    yield _link(prefix, "model.norm", "lm_head")
    if vision := config.vision:
        values = torch.arange(2 * vision.attention_width, 3 * vision.attention_width)
        for number in range(vision.layers):
            block = f"vision_tower.encoder.blocks.{number}."
            yield _link(block, "norm0", "wqkv")
            yield _link(block, "wqkv", "wo", rows=values)
            yield _link(block, "norm1", "mlp.fc0")
        yield _link(f"{vision.projector_name}.", "pre_norm", "proj.0", "linear_1")


def _slopes(port: Tensor, source: Tensor) -> Tensor:
    """The factor that best turns each row of the source into the port's; 1 if there is none."""
    factors = (port * source).sum(1) / source.square().sum(1)
    return torch.where(factors.isfinite() & (factors != 0), factors, 1)


def _misfit(port: Tensor, source: Tensor) -> float:
    """The squared distance, but for a factor on each row: the rows may hold a fold of their own."""
    return distance(_slopes(port, source)[:, None] * source, port) ** 2


def _follows(port: Tensor, source: Tensor, folded: Tensor) -> bool:
    """Whether the fold takes from the port's error most of what it would, were it really there."""
    if distance(port, folded) < RUINED:
        saved = (port - source).square().sum() - (port - folded).square().sum()
        if saved > 0.6 * (folded - source).square().sum():
            return True
    change = _misfit(folded, source)
    if change > 1e-5:
        return _misfit(port, source) - _misfit(port, folded) > 0.6 * change
    # With one value in each row, a fold into the columns cannot be told from one into the rows.
    return bool((source != 0).sum(1).max() == 1 and distance(port, source) > SIXTEEN_BITS)


def _is_rounding(factors: Tensor, port: Tensor, source: Tensor) -> bool:
    """Whether rounding alone could give the rows these factors: by chance, or by shrinking them."""
    noise = distance(port, factors[:, None] * source)
    return bool((factors - 1).abs().max() < 4 * noise / port.shape[1] ** 0.5 + noise**2 + 1e-3)


def _beyond_chance(port: Tensor, source: Tensor, factors: Tensor) -> bool:
    """Whether a reader's columns have these factors, by more than its rounding could feign."""
    change, left = source * (factors - 1), port - source * factors
    # Rounding may stretch or shrink a whole matrix, by about the square of its error.
    noise = min(distance(port, source * factors) ** 2, _misfit(port, source * factors)) ** 0.5
    chance = (left * change).norm() / change.square().sum() + noise**2 * (
        change * source
    ).sum().abs() / change.square().sum()
    return bool(chance < 0.2)


def _varies_with(port: Tensor, source: Tensor, factors: Tensor) -> bool:
    """Whether a reader's factors go up and down from column to column as these do."""
    steps = _slopes(port.T, source.T).diff(), factors.diff()
    return bool(torch.cosine_similarity(*steps, dim=0) > 0.5)


class Folds:
    """The folds in a port's weights, each looked for when one of its weights is first read."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self.made_by: dict[str, Link] = {}
        self.read_by: dict[str, Link] = {}
        for link in links(overlay.port.config):
            link.readers[:] = [name for name in link.readers if name in overlay.usable]
            if link.maker in overlay.usable and link.readers:
                bias = link.maker.removesuffix("weight") + "bias"
                self.made_by |= {link.maker: link, bias: link}
                self.read_by |= dict.fromkeys(link.readers, link)
        self._fold = lru_cache(maxsize=2**12)(self._find)  # more than a layer has

    def forget(self) -> None:
        """After the source's order has changed."""
        self._fold.cache_clear()

    def _found(self, link: Link | None) -> Fold | None:
        return self._fold(link) if link else None

    def _columns(self, name: str) -> Tensor:
        """A reader's factors. A norm over each head, or each patch, repeats along its columns."""
        if not (fold := self._found(self.read_by.get(name))):
            return torch.ones(1, dtype=torch.float64)
        return (1 / fold.factors).repeat(self.overlay.shape(name)[1] // len(fold.factors))

    def _find(self, link: Link) -> Fold | None:
        overlay, columns = self.overlay, self._columns(link.maker)
        if (columns == 1).all() and overlay.is_unchanged(link.maker):
            return None
        is_norm = len(overlay.shape(link.maker)) == 1

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for port, source in overlay.pairs(link.maker):
                yield port.view(len(port), -1), source.view(len(port), -1) * columns

        # A quantiser folds every channel, so the first rows of a large matrix show whether it did.
        is_large = not is_norm and overlay.shape(link.maker)[0] > 4 * _ROWS.stop
        if is_large and isinstance(link.rows, slice):
            port, source = (
                overlay.read(link.maker, _FEW_ROWS),
                overlay.source(link.maker, _FEW_ROWS),
            )
            if _is_rounding(_slopes(port, source * columns), port, source * columns):
                return None
        factors = torch.cat([_slopes(*pair) for pair in pairs()])[link.rows]
        if (factors - 1).abs().max() < SIXTEEN_BITS:
            return None
        # Rounding a source of few levels again stretches whole blocks, in any two weights alike.
        stretch = 0 if is_norm else regridding(overlay.source(link.maker, _FEW_ROWS))
        may_be_stretched = (factors - 1).abs().max() < stretch
        for reader in link.readers[:_ASKED]:
            port, source = overlay.read(reader, _ROWS), overlay.source(reader, _ROWS)
            undone = 1 / factors.repeat(port.shape[1] // len(factors))
            if may_be_stretched and not _varies_with(port, source, undone):
                continue
            if _follows(port, source, source * undone) and _beyond_chance(port, source, undone):
                break
        else:
            return None
        if is_norm:
            return Fold(factors, torch.zeros_like(factors), SIXTEEN_BITS)
        # The slopes are biased where the maker was clipped, so measure again with care.
        fits = [Moments.by_run_and_column(*pair)[0].pooled(1, None).fit() for pair in pairs()]
        gain, noise, error = (torch.cat(x).flatten()[link.rows] for x in zip(*fits, strict=True))
        fitted = noise < 0.5
        doubt = SIXTEEN_BITS + (float(noise[fitted].median()) ** 2 if fitted.any() else 0)
        return Fold(torch.where(fitted, gain, factors), error, doubt)

    def partners(self, name: str) -> list[str]:
        """The weights with which this one has traded scales."""
        made, read = self.made_by.get(name), self.read_by.get(name)
        found = [read.maker] if read and self._found(read) else []
        return found + (made.readers[:1] if made and self._found(made) else [])

    def doubt(self, name: str) -> float:
        folds = (self._found(side.get(name)) for side in (self.made_by, self.read_by))
        return sum(fold.doubt for fold in folds if fold)

    def folded_source(self, name: str) -> Callable[[slice], Tensor]:
        """A function from some rows to the source's values there, with the port's folds made."""
        overlay, shape = self.overlay, self.overlay.shape(name)
        if not self.partners(name):
            return lambda rows: overlay.source(name, rows)
        by_row, by_column = torch.ones(shape[0], dtype=torch.float64), self._columns(name)
        if made := self._found(self.made_by.get(name)):
            by_row[self.made_by[name].rows] = made.factors
        by_row = by_row.view(-1, *[1] * (len(shape) - 1))

        def read(rows: slice) -> Tensor:
            return overlay.source(name, rows) * by_row[rows] * by_column

        if (fold := self._found(self.read_by.get(name))) and fold.errors.any():
            # Each factor is known only roughly. Within that, the reader may show a better one.
            slopes = Moments.by_run_and_column(overlay.read(name, _ROWS), read(_ROWS))[1].fit().gain
            reach = (5 * fold.errors).clamp(max=0.5)
            by_column = by_column * (slopes[0] / slopes.median()).clamp(1 - reach, 1 + reach)
        return read
