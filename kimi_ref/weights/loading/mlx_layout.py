"""What mlx-lm, mlx-vlm and kimi-k3-mlx save, seen with one module for each of a release's.

MLX stacks the experts, splits `kv_b_proj` by head into keys and values, joins K3's q, k and v, and
puts a convolution's channels last.
"""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.weights.formats import FLOATS, Header
from kimi_ref.weights.formats.base import Stored
from kimi_ref.weights.formats.identify import Quantisation, identify
from kimi_ref.weights.loading.store import Source
from kimi_ref.weights.names import EXPERT_NAMES
from kimi_ref.weights.part import is_vision

View = Callable[[slice], Tensor]
_MARKS = (".switch_mlp.", ".embed_q.", "_conv.conv.", "vision_tower.blocks.")
_RENAMES = [
    (r"^vision_tower\.blocks\.(\d+)\.(attn\.)?", r"vision_tower.encoder.blocks.\1."),
    (r"\.(mlp|block_sparse_moe)\.(e_score_correction_bias)$", r".\1.gate.\2"),
    (r"_res\.(norm|proj)_weight$", r"_res_\1.weight"),
]
_STACK = re.compile(r"(.*)\.switch_mlp\.((?:gate|up|down)_proj)\.(\w+)")
_JOINED = re.compile(r"(.*\.self_attn\.)(qkv|[qkv])(_proj|_conv\.conv)\.(\w+)")
_PARTS = ("weight", "scales", "biases")


def from_mlx(source: Source, config: Config) -> Source:
    """Any other source comes back as it is."""
    names = "\n".join(source.headers)  # searched as one text: there may be half a million
    return MlxLayout(source, config) if any(mark in names for mark in _MARKS) else source


class MlxLayout:
    """A tensor of an unexpected shape keeps its name, so that accounting reports it."""

    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.config = source, config
        self.headers: dict[str, Header] = {}
        self._views: dict[str, View] = {}
        for stored, header in source.headers.items():
            self._add(stored, header)
        for name in [name for name in self.headers if name.endswith(".embed_q.weight")]:
            self._join_kv_b(name.removesuffix("embed_q.weight"))

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self._views[name](rows)

    def _show(self, name: str, header: Header, view: View) -> None:
        if name in self.headers:
            raise InputError(f"{name}: stored twice, under MLX's name and the released one")
        self.headers[name], self._views[name] = header, view

    def _add(self, stored: str, header: Header) -> None:
        (shape, dtype), read, moe = header, partial(self.source.read, stored), self.config.text.moe
        name = stored.removeprefix("language_model.")
        if self.config.vision and not is_vision(name):
            name = f"language_model.{name}"
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        joined = _JOINED.fullmatch(name)
        if (stack := _STACK.fullmatch(name)) and moe and len(shape) == 3:
            matrix = stack[2] if moe.name == "mlp" else EXPERT_NAMES[stack[2]]
            one = Header(shape[1:], dtype)
            for e in range(shape[0]):
                self._show(
                    f"{stack[1]}.experts.{e}.{matrix}.{stack[3]}", one, partial(_of, read, e)
                )
        elif joined and len(shape) in (2, 3) and shape[0] % len(joined[2]) == 0:
            height, is_conv = shape[0] // len(joined[2]), joined[3] != "_proj"
            for n, letter in enumerate(joined[2]):
                self._show(
                    f"{joined[1]}{letter}_{'conv1d' if is_conv else 'proj'}.{joined[4]}",
                    Header((height, *reversed(shape[1:])), dtype),
                    partial(_piece, read, n * height, height),
                )
        elif name.endswith("_res_proj.weight") and len(shape) == 1:
            self._show(name, Header((1, *shape), dtype), lambda rows: read(slice(None))[None][rows])
        elif name.endswith("patch_embed.proj.weight") and len(shape) == 4 and shape[1] != 3:
            channels_first = Header((shape[0], shape[3], *shape[1:3]), dtype)
            self._show(name, channels_first, lambda rows: read(rows).movedim(3, 1).contiguous())
        else:
            self._show(name, header, read)

    def _by_head(self, module: str, rows: int, columns: int) -> Callable[[], Tensor] | None:
        """What decodes a stack of one matrix for each head, if its tensors are of that size."""
        heads, names = self.config.text.mla.heads, {p: f"{module}.{p}" for p in _PARTS}
        found = {p: self.headers[name] for p, name in names.items() if name in self.headers}
        if "weight" not in found or any(h.shape[:-1] != (heads, rows) for h in found.values()):
            return None
        shape, views = (heads * rows, columns), {part: self._views[names[part]] for part in found}
        stored = Stored(
            {part: Header((shape[0], h.shape[-1]), h.dtype) for part, h in found.items()},
            lambda part, run: views[part](slice(None)).flatten(0, 1)[run],
        )
        kind, weight = identify(stored.headers, shape, Quantisation()), stored.headers["weight"]
        is_plain = weight.shape == shape and weight.dtype in FLOATS
        if not (kind.fits(stored.headers, shape) if kind else is_plain):
            return None

        def decoded() -> Tensor:
            if not kind:
                return stored.whole("weight").view(heads, rows, columns)
            coded = kind.read(stored, shape, slice(None))
            return kind.decode(coded, torch.float64).view(heads, rows, columns)

        return decoded

    def _join_kv_b(self, attention: str) -> None:
        """Each half is quantised along another axis, so together they can only be shown decoded."""
        mla, halves = self.config.text.mla, (f"{attention}embed_q", f"{attention}unembed_out")
        keys = self._by_head(halves[0], mla.kv_rank, mla.nope_dim)
        values = self._by_head(halves[1], mla.v_dim, mla.kv_rank)
        if not (keys and values):
            return
        dtypes = {self.headers[f"{half}.weight"].dtype for half in halves}
        dtype = dtypes.pop() if len(dtypes) == 1 and dtypes <= set(FLOATS) else "F64"

        def view(rows: slice) -> Tensor:
            return torch.cat([keys().mT, values()], dim=1).flatten(0, 1)[rows]

        shape = (mla.heads * (mla.nope_dim + mla.v_dim), mla.kv_rank)
        self._show(f"{attention}kv_b_proj.weight", Header(shape, dtype), view)
        for half in halves:
            for part in _PARTS:
                self.headers.pop(f"{half}.{part}", None)


def _of(read: View, expert: int, rows: slice) -> Tensor:
    return read(slice(expert, expert + 1))[0, rows]


def _piece(read: View, start: int, height: int, rows: slice) -> Tensor:
    first, last, _ = rows.indices(height)
    piece = read(slice(start + first, start + last))
    return piece.mT.contiguous() if piece.ndim == 3 else piece
