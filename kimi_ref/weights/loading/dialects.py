"""Tensors under transformers' names and layouts, seen as a release would store them.

That covers what `save_pretrained` writes and what `state_dict` returns, ours included.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from einops import rearrange
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.weights.formats import Header
from kimi_ref.weights.loading.store import Source
from kimi_ref.weights.names import expert_name
from kimi_ref.weights.transformers_names import released_name

# Names that only weights have, after `released_name`. `save_pretrained` writes the first two.
_WEIGHT_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
        (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
        (r"^model\.multi_modal_projector\.", "multi_modal_projector."),
        (r"\.pos_emb\.position_embeddings$", ".pos_emb.weight"),
    ]
]
_FEED_FORWARD = re.compile(r"(.*model\.layers\.(\d{1,9}))\.(?:mlp|block_sparse_moe)\b(.*)")
_STACK = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(_scale_inv)?")
_FUSED = (
    *("_proj", "_proj_scale_inv", ".conv1d.weight"),
    *(".attn.q_proj.weight", ".attn.q_proj.bias", ".self_wqkv.weight"),
)


def _paired(rows: Tensor, heads: int) -> Tensor:
    """Transformers' tower keeps each head's pairs of q and k channels in two halves."""
    return rearrange(rows, "(head half pair) ... -> (head pair half) ...", head=heads, half=2)


def respeller(config: Config) -> Callable[[str], str]:
    """A function from a weight's or a module's name to the name that a release would give it."""
    text = config.text

    @lru_cache(maxsize=2**12)
    def respell(name: str) -> str:
        name = released_name(name)
        for pattern, replacement in _WEIGHT_RENAMES:
            name = pattern.sub(replacement, name)
        if config.vision and name.startswith("lm_head."):
            return f"language_model.{name}"
        if match := _FEED_FORWARD.fullmatch(name):
            module = text.moe.name if text.moe and int(match[2]) in text.moe_layers else "mlp"
            return f"{match[1]}.{module}{match[3]}"
        return name

    def respell_quickly(name: str) -> str:  # a layer's thousands of experts share one answer
        module, mark, rest = name.partition(".experts.")
        return respell(module) + mark + rest

    return respell_quickly


class Released:
    """A source's tensors under their released names. What is not recognised stays as it is."""

    def __init__(self, source: Source, config: Config, tied: bool = False) -> None:
        """With `tied`, the embedding stands in for a head that was not stored."""
        self.source, self.config = source, config
        self.headers = dict(source.headers)
        self.spelling: dict[str, str] = {}  # released name -> the source's, where they differ
        self._views: dict[str, Callable[[slice], Tensor]] = {}
        respell = respeller(config)
        for stored in source.headers:
            if (name := respell(stored)) != stored and name not in self.headers:
                self.headers[name], self.spelling[name] = self.headers.pop(stored), stored
        for name in [name for name in self.headers if name.endswith(_FUSED)]:
            if name.endswith(".conv1d.weight"):
                self._split_convolution(name)
            elif ".attn.q_proj." in name:
                self._join_qkv(name)
            elif name.endswith(".self_wqkv.weight"):
                self._restore_query(name)
            else:
                self._unstack(name)
        prefix = "language_model." if config.vision else ""
        head, embedding = f"{prefix}lm_head.weight", f"{prefix}model.embed_tokens.weight"
        if tied and head not in self.headers and embedding in self.headers:
            self.headers[head], self.spelling[head] = self.headers[embedding], self._of(embedding)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        view = self._views.get(name)
        return view(rows) if view else self.source.read(self._of(name), rows)

    def _of(self, name: str) -> str:
        return self.spelling.get(name, name)

    def _replace(
        self, old: list[str], header: Header, views: dict[str, Callable[[slice], Tensor]]
    ) -> None:
        if self.headers.keys().isdisjoint(views):
            self.spelling |= dict.fromkeys(views, self._of(old[0]))
            self.headers |= dict.fromkeys(views, header)
            self._views |= views
            for name in old:
                del self.headers[name]

    def _unstack(self, name: str) -> None:
        match, (shape, dtype), moe = (
            _STACK.fullmatch(name),
            self.headers[name],
            self.config.text.moe,
        )
        if not (match and moe and len(shape) == 3 and shape[0] == moe.experts):
            return
        matrices, stored = match[2].split("_"), self._of(name)
        height, left_over = divmod(shape[1], len(matrices))

        def view(expert: int, piece: int, rows: slice) -> Tensor:
            return self.source.read(stored, slice(expert, expert + 1))[0].split(height)[piece][rows]

        views: dict[str, Callable[[slice], Tensor]] = {
            expert_name(f"{match[1]}.{matrix}_proj", e) + (match[3] or ""): partial(view, e, piece)
            for e in range(moe.experts)
            for piece, matrix in enumerate(matrices)
        }
        if not left_over:
            self._replace([name], Header((height, shape[2]), dtype), views)

    def _split_convolution(self, name: str) -> None:
        (shape, dtype), stored = self.headers[name], self._of(name)

        def view(piece: int, rows: slice) -> Tensor:
            return self.source.read(stored).chunk(3)[piece][rows]

        if shape and shape[0] % 3 == 0:
            names = [name.replace(".conv1d.", f".{letter}_conv1d.") for letter in "qkv"]
            header = Header((shape[0] // 3, *shape[1:]), dtype)
            self._replace([name], header, {new: partial(view, n) for n, new in enumerate(names)})

    def _join_qkv(self, name: str) -> None:
        names = [name.replace(".q_proj.", f".{letter}_proj.") for letter in "qkv"]
        (shape, dtype), vision = self.headers[name], self.config.vision
        if not vision or shape[:1] != (vision.attention_width,):
            return

        def view(rows: slice) -> Tensor:
            q, k, v = (self.source.read(self._of(part)) for part in names)
            return torch.cat([_paired(q, vision.heads), _paired(k, vision.heads), v])[rows]

        if all(self.headers.get(part) == (shape, dtype) for part in names):
            joined = name.replace(".attn.q_proj.", ".wqkv.")
            self._replace(names, Header((3 * shape[0], *shape[1:]), dtype), {joined: view})

    def _restore_query(self, name: str) -> None:
        """With no query latent, `save_pretrained` takes the decoder's `q_proj` for the tower's."""
        header, stored, vision = self.headers[name], self._of(name), self.config.vision
        if not (vision and header.shape and header.shape[0] % (2 * vision.heads) == 0):
            return

        def view(rows: slice) -> Tensor:
            layout = "(head pair half) ... -> (head half pair) ..."
            return rearrange(self.source.read(stored), layout, head=vision.heads, half=2)[rows]

        self._replace([name], header, {name.replace("self_wqkv", "self_attn.q_proj"): view})
