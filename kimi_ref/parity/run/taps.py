"""Every tap that a model has, in the order of execution, and how to hook one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kimi_ref.common.op import Op
from kimi_ref.config import Config
from kimi_ref.text.indexer import Indexer
from kimi_ref.text.kda import KDA, GatedRMSNorm
from kimi_ref.text.mla import MLA
from kimi_ref.text.moe import Experts, Router
from kimi_ref.weights.names import skeleton

Kind = Literal["output", "input", "choice", "weights", "cache", "scores"]
RowKind = Literal["patches", "merged", "ids", "tokens", "logits", "sequences"]
RowShape = tuple[int, ...]

TOP = 20  # of the likeliest tokens in a trace; a dump may hold any number
BRANCHES = ("self_attn", "mlp", "block_sparse_moe", "wo")
_STANDARD = (*BRANCHES, "input_layernorm", "post_attention_layernorm", "norm0", "norm1")


@dataclass(frozen=True)
class Unit:
    """A piece of the model that runs on its own, given the state that the last one left."""

    kind: Literal["patch_embed", "block", "projector", "embedding", "layer", "head"]
    paths: tuple[str, ...]  # of its modules
    reads: tuple[str, ...]  # the taps that it starts from: the stream, then the finished blocks
    output: str | None  # the tap that holds what it passes on
    number: int = 0  # of a block or layer

    @property
    def half(self) -> str:
        return "vision" if self.kind in ("patch_embed", "block", "projector") else "text"

    @property
    def has_branches(self) -> bool:
        return self.kind in ("block", "layer")


@dataclass(frozen=True)
class Tap:
    name: str
    module: str  # the one that computes it
    kind: Kind
    rows: RowKind
    shape: RowShape  # of one row
    unit: int
    standard: bool = False  # enough of them to judge bfloat16; what `trace` gives by default
    owner: str | None = None  # the module that hands it on, if that is one above `module`

    @property
    def carries_stream(self) -> bool:
        """Whether what follows the tap is computed from it."""
        return self.kind in ("output", "input") and self.rows != "ids"

    @property
    def holds_ids(self) -> bool:
        return self.kind == "choice" or self.name == "top_ids"

    @property
    def of_indexer(self) -> bool:
        return self.kind == "choice" and ".indexer." in self.name

    @property
    def is_branch(self) -> bool:
        """The output of an attention or feed-forward branch."""
        return self.kind == "output" and self.name.rpartition(".")[2] in BRANCHES

    @property
    def dimensions(self) -> list[str | int]:
        routed = self.kind in ("choice", "weights") and ".indexer" not in self.name
        leading = {
            "patches": ["patches"],
            "merged": ["media tokens"],
            "ids": ["B", "ids"],
            "tokens": ["B*T"] if routed else ["B", "T"],
            "logits": ["B", "T"],
            "sequences": ["sequences"],
        }
        if self.kind == "scores":
            return ["B", "T", *["k"] * self.name.startswith("top")]
        return [*leading[self.rows], *self.shape]


@lru_cache(maxsize=32)
def units_of(config: Config) -> tuple[Unit, ...]:
    units, prefix = list[Unit](), "language_model." if config.vision else ""

    def add(kind: Any, paths: tuple[str, ...], output: str | None, number: int = 0) -> None:
        units.append(
            Unit(kind, paths, tuple(filter(None, (x.output for x in units[-1:]))), output, number)
        )

    if vision := config.vision:
        tower, projector = "vision_tower", vision.projector_name
        add("patch_embed", (f"{tower}.patch_embed",), f"{tower}.patch_embed")
        for n in range(vision.layers):
            add("block", (f"{tower}.encoder.blocks.{n}",), f"{tower}.encoder.blocks.{n}", n)
        tail = (f"{tower}.encoder.final_layernorm", f"{tower}.merge", projector)
        add("projector", tail, projector)
    add("embedding", (f"{prefix}model.embed_tokens", *(["merge"] if vision else [])), None)
    size, layers = config.text.block_size, config.text.layers
    paths = [f"{prefix}model.layers.{n}" for n in range(layers)]
    stream = [f"{paths[0]}.input", *paths]  # before each layer, and then before the head
    reads = [(stream[n], *(stream[:n:size] if size else ())) for n in range(layers + 1)]
    units += [Unit("layer", (path,), reads[n], path, n) for n, path in enumerate(paths)]
    mix = [f"model.output_attn_{x}" for x in ("res_norm", "res_proj", "mix")] if size else []
    head = tuple(prefix + path for path in (*mix, "model.norm", "lm_head"))
    return (*units, Unit("head", head, reads[-1], "logits"))


def _shapes(module: Any, width: int, parent: Any) -> tuple[RowShape, RowShape]:
    """A row of a module's input and of its output, where the stream around it has `width`."""
    if isinstance(module, nn.Linear):
        return (module.in_features,), (module.out_features,)
    if isinstance(module, nn.Sequential):
        return _shapes(module[0], width, module)[0], _shapes(module[-1], width, module)[1]
    if isinstance(module, GatedRMSNorm):
        return ((parent.config.heads, parent.config.head_dim),) * 2
    if isinstance(module, Experts):
        return ((module.gate_proj.shape[2],),) * 2
    weight = None if isinstance(module, Router) else getattr(module, "weight", None)
    return ((width if weight is None else len(weight),),) * 2


def _cache_fields(module: KDA | MLA) -> Iterator[tuple[str, RowKind, RowShape]]:
    if isinstance(module, KDA):
        heads, d = module.config.heads, module.config.head_dim
        yield "state", "sequences", (heads, d, d)
        if (past := module.config.conv_width - 1) > 0:
            yield from ((f"{x}_history", "sequences", (past, heads * d)) for x in "qkv")
        return
    yield "latent", "tokens", (module.config.kv_rank,)
    if module.config.rope_dim:
        yield "shared_key", "tokens", (module.config.rope_dim,)
    if module.indexer:
        yield "index_keys", "tokens", (module.indexer.wk.out_features,)


def _walk(
    module: Any, path: str, rows: RowKind, unit: int, width: int, parent: Any = None
) -> Iterator[Tap]:
    leaf = path.rpartition(".")[2]
    never_called = leaf == "kv_b_proj" and parent.config.absorbed
    if isinstance(module, Op | nn.Identity) or "_res_" in leaf or never_called:
        return
    given, made = _shapes(module, width, parent)
    yield Tap(f"{path}.input", path, "input", rows, given, unit)
    for name, child in module.named_children():
        inner = given[0] if isinstance(child, nn.GELU) else width
        yield from _walk(child, f"{path}.{name}", rows, unit, inner, module)
    if isinstance(module, Router | Indexer):
        chosen = (module.choose.constants["top_k"],)
        yield Tap(f"{path}.topk_idx", f"{path}.choose", "choice", rows, chosen, unit, True)
        if isinstance(module, Router):
            yield Tap(f"{path}.topk_weight", path, "weights", rows, chosen, unit, True)
        return
    yield Tap(path, path, "output", rows, made, unit, parent is None or leaf in _STANDARD)
    if isinstance(module, KDA | MLA):
        for field, cache_rows, shape in _cache_fields(module):
            yield Tap(f"{path}.cache.{field}", path, "cache", cache_rows, shape, unit)


def _unit_taps(model: Any, unit: Unit, index: int) -> Iterator[Tap]:
    def output(name: str, module: str, rows: RowKind, *shape: int, standard: bool = False) -> Tap:
        owner = "" if name in ("logits", "language_model") else name
        return Tap(name, module, "output", rows, shape, index, standard, owner)

    text, vision, first = model.config.text, model.config.vision, unit.paths[0]
    if unit.kind == "patch_embed":
        yield output(f"{first}.proj", f"{first}.proj", "patches", vision.width)
        yield output(f"{first}.pos_emb", f"{first}.pos_emb", "patches", vision.width)
        yield output(first, first, "patches", vision.width, standard=True)
    elif unit.kind == "block":
        yield from _walk(model.get_submodule(first), first, "patches", index, vision.width)
    elif unit.kind == "projector":
        _, merge, projector = unit.paths
        grouped = (vision.merge_size[0] * vision.merge_size[1], vision.width)
        yield from _walk(model.get_submodule(first), first, "patches", index, vision.width)
        yield output("vision_tower.encoder", first, "patches", vision.width)
        yield output("vision_tower", merge, "merged", *grouped, standard=True)
        for tap in _walk(model.projector, projector, "merged", index, grouped[0] * grouped[1]):
            ungrouped = "pre_norm" in tap.name or tap.name == f"{projector}.input"
            shape = (text.width,) if tap.name == projector else tap.shape
            yield replace(tap, shape=grouped if ungrouped else shape)
    elif unit.kind == "embedding":
        yield output(first, first, "ids", text.width)
    elif unit.kind == "layer":
        if unit.number == 0:  # beside `input_ids`, the embeddings are a result like any other
            yield Tap("inputs_embeds", first, "input", "tokens", (text.width,), index)
        yield from _walk(model.get_submodule(first), first, "tokens", index, text.width)
    else:
        norm, head = unit.paths[-2:]
        yield from _walk(model.get_submodule(norm), norm, "tokens", index, text.width)
        yield output(norm.rpartition(".")[0], norm, "tokens", text.width)
        yield Tap(f"{head}.input", head, "input", "logits", (text.width,), index)
        for name in (head, *(["language_model"] if vision else []), "logits"):
            yield output(name, head, "logits", text.vocab_size, standard=name == "logits")
        for name, width in (("top_ids", TOP), ("top_logprobs", TOP), ("logprobs", 1)):
            yield Tap(name, head, "scores", "logits", (min(width, text.vocab_size),), index)


@lru_cache(maxsize=32)
def tap_table(config: Config) -> dict[str, Tap]:
    """Tap name -> tap, in the order of execution."""
    model = skeleton(config)
    units = enumerate(units_of(config))
    return {tap.name: tap for index, unit in units for tap in _unit_taps(model, unit, index)}


def hook(model: nn.Module, tap: Tap, visit: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Pass a tap's value through `visit`. The model carries on with what that returns."""
    module = model.get_submodule(tap.module if tap.owner is None else tap.owner)
    if tap.kind == "input":  # ahead of any other hook
        return module.register_forward_pre_hook(
            lambda _, args: (visit(args[0]), *args[1:]), prepend=True
        )

    def change(_: nn.Module, args: Any, out: Any) -> Any:
        if isinstance(out, Tensor):
            return visit(out)
        first, second, *rest = out
        if tap.kind == "weights":  # a router gives the chosen experts, then their weights
            return first, visit(second)
        if tap.kind == "cache":  # attention gives its output, then its cache
            field = tap.name.rpartition(".")[2]
            return first, second._replace(**{field: visit(getattr(second, field))})
        return visit(first), second, *rest

    return module.register_forward_hook(change)
