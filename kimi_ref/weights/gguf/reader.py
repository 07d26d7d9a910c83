"""A GGUF model's weights by their released names, a few rows at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.weights.engine_weights import EngineWeights, join_kv_b, split_kv_b
from kimi_ref.weights.formats import Header, TensorShape
from kimi_ref.weights.gguf import layout
from kimi_ref.weights.gguf.files import GgufTensor, open_gguf
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import parameter_of, parameter_shapes, with_experts
from kimi_ref.weights.part import Part

_OF_QKV = re.compile(r"attn_[qkv]\.")
_OF_GATE_UP = re.compile(r"ffn_(gate|up)_exps")
_SAME_TOWER = {("kimivl", "kimik25"), ("kimik31", "kimik3")}  # ours, and another name for it


def _expect(path: Path, key: str, found: object, expected: object) -> None:
    if found != expected:
        raise InputError(f"{path}: {key} is {found!r}, but the source's is {expected!r}")


class GgufWeights(EngineWeights):
    """Where conversion loses the released form, the source helps to restore it, in such a way
    that the result differs from the source exactly when the stored tensor is wrong.
    """

    def __init__(
        self, model: Kimi, shards: list[Path], tower: Path | None, part: Part | None = None
    ) -> None:
        """Only the shards that hold `part` need be there."""
        part, self.source, self.where, self.tower = part or Part(), Held(model), shards[0], tower
        self._absent = [] if part.whole else [path for path in shards if not path.exists()]
        readers = {
            x: open_gguf(x) for x in [*shards, *filter(None, [tower])] if x not in self._absent
        }
        self.tensors: dict[str, GgufTensor] = {}
        for reader in readers.values():
            self.tensors |= reader.stored
        self.keys_of = {path: reader.keys for path, reader in readers.items()}
        routers = {x.shape[0] for name, x in self.tensors.items() if "ffn_gate_inp.w" in name}
        self.config = with_experts(model.config, routers)
        super().__init__(self.config, tower=bool(tower))
        self.shapes = {name: shape for name, shape in self.shapes.items() if part.holds(name)}
        self.headers = {name: Header(shape, "F64") for name, shape in self.shapes.items()}
        if keys := self.keys_of.get(self.where):
            kind = layout.architecture(self.config)
            _expect(self.where, "general.architecture", keys.get("general.architecture"), kind)
            layers = self.config.text.layers + keys.get(f"{kind}.nextn_predict_layers", 0)
            _expect(self.where, f"{kind}.block_count", keys.get(f"{kind}.block_count"), layers)
        self.projector = None
        if tower:
            keys, wanted = self.keys_of[tower], layout.projector_type(self.config)
            self.projector = keys.get("clip.projector_type") or keys.get(
                "clip.vision.projector_type"
            )
            if (wanted, self.projector) not in _SAME_TOWER:
                _expect(tower, "its projector type", self.projector, wanted)
        for name in self.shapes:
            self._check_shapes(name)

    def _stored_shapes(self, name: str) -> dict[str, TensorShape]:
        """The tensors of this file that hold a weight, and the shapes that they should have."""
        stored, shape = layout.gguf_name(name, self.config), self.shapes[name]
        if layout.is_experts(stored):
            experts = parameter_shapes(self.config)[parameter_of(name)[0]][0]
            fused = _OF_GATE_UP.sub("ffn_gate_up_exps", stored)
            if stored not in self.tensors and fused in self.tensors:  # by --fuse-gate-up-exps
                return {fused: (experts, 2 * shape[0], shape[1])}
            return {stored: (experts, *shape)}
        if stored == layout.POSITION_TABLE and self.projector == "kimivl":
            return {stored: (shape[0] * shape[1], shape[2])}
        if stored not in self.tensors and ".wqkv." in name:
            return dict.fromkeys(layout.qkv_names(stored), (shape[0] // 3, *shape[1:]))
        # Where a file has both forms, llama.cpp reads the halves.
        is_whole = stored in self.tensors and layout.kv_b_names(stored)[0] not in self.tensors
        if name.endswith("kv_b_proj.weight") and not is_whole:
            halves = split_kv_b(torch.empty(shape, device="meta"), self.config)
            return {
                n: half.shape for n, half in zip(layout.kv_b_names(stored), halves, strict=True)
            }
        fused = _OF_QKV.sub("attn_qkv.", stored)  # by the converter's --fuse-qkv
        if stored not in self.tensors and fused in self.tensors:
            return {fused: (3 * shape[0], *shape[1:])}
        return {stored: shape}

    def _check_shapes(self, name: str) -> None:
        for stored, shape in self._stored_shapes(name).items():
            if stored not in self.tensors:
                maybe = (
                    f"; it may be in {self._absent[0].name}, which is absent"
                    if self._absent
                    else ""
                )
                raise InputError(
                    f"{self.where}: lacks {stored}, which holds the source's {name}{maybe}"
                )
            found = list(self.tensors[stored].shape)
            if [size for size in found if size != 1] != [size for size in shape if size != 1]:
                raise InputError(
                    f"{self.where}: {stored} has shape {found} where the source's {name} calls "
                    f"for {list(shape)}; was it converted from another model?"
                )

    def foreign(self) -> Iterator[str]:
        """Tensors that hold no weight of the model. For a part, those of its own layers."""
        used = {stored for name in self.shapes for stored in self._stored_shapes(name)}
        modules, blocks = ({x.rsplit(".", n)[0] for x in used} for n in (1, 2))
        for name in self.tensors.keys() - used:
            module, _, leaf = name.rpartition(".")
            is_scale = module in modules and leaf in ("scale", "input_scale")
            if not is_scale and "attn_kv_b" not in name and name.rsplit(".", 2)[0] in blocks:
                yield name

    def matrix_types(self) -> dict[str, str]:
        """The ggml type of each tensor but the token table, whose rows are only looked up."""
        return {name: x.type for name, x in self.tensors.items() if name != "token_embd.weight"}

    def bits_per_weight(self, name: str) -> tuple[str, float]:
        """The ggml type that holds a weight, and its size. Of several, the narrowest."""
        tensors = [self.tensors[stored] for stored in self._stored_shapes(name)]
        return min(((x.type, x.bits) for x in tensors), key=lambda pair: pair[1])

    def _decode(self, stored: str, expert: int | None, rows: slice = slice(None)) -> Tensor:
        """NVFP4 and FP8 keep a factor beside the tensor: one in all, or one for each expert."""
        try:
            values = self.tensors[stored].decode(rows if expert is None else (expert, rows))
        except InputError as error:
            raise InputError(f"{self.where}: {stored}: {error}") from error
        if not (scale := self.tensors.get(name := stored.removesuffix("weight") + "scale")):
            return values
        factors = scale.decode(slice(None)).flatten()
        if len(factors) != (count := 1 if expert is None else self.tensors[stored].shape[0]):
            raise InputError(f"{self.where}: {name} has {len(factors)} values, not {count}")
        return values.double() * factors[expert or 0]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        shape, stored, expert = self.shapes[name], self._stored_shapes(name), parameter_of(name)[1]
        first, *others = stored
        is_plain = not (others or ".wqkv." in name or "_res_" in name) and len(shape) == 2
        if not (is_plain and self.tensors[first].shape == stored[first]):
            return self._whole(name)[rows]
        start, stop, _ = rows.indices(shape[0])
        piece = 0  # of a tensor that holds several weights
        if "gate_up" in first:
            piece = "ffn_up" in layout.gguf_name(name, self.config)
        elif "attn_qkv" in first:
            piece = "qkv".index(name.removesuffix("_proj.weight")[-1])
        return self._decode(first, expert, slice(piece * shape[0] + start, piece * shape[0] + stop))

    def _whole(self, name: str) -> Tensor:
        shape, names = self.shapes[name], list(self._stored_shapes(name))
        value, *others = (self._decode(stored, parameter_of(name)[1]) for stored in names)
        if ".wqkv." in name:
            value = torch.cat([value, *others])
            is_reordered = self.projector != "kimivl"
            return layout.reorder_qk(value, self.config, back=True) if is_reordered else value
        if others:
            return join_kv_b(value, *others)
        if name.endswith("A_log"):
            source, rates = self.source.read(name), -value.flatten().double()
            return torch.where(_same_float32(rates, source.exp()), source, rates.log())
        if name.endswith(("_res_norm.weight", "_res_proj.weight")):
            return self._factor(name, value.flatten().double()).view(shape)
        return value.reshape(shape)

    def _factor(self, name: str, product: Tensor) -> Tensor:
        """A mix stores norm * proj. Any error in it goes to proj, unless the norm is zero."""
        stem = name.rpartition("_res_")[0]
        norm, proj = (
            self.source.read(f"{stem}_res_{x}.weight").flatten() for x in ("norm", "proj")
        )
        right = _same_float32(product, norm * proj)
        norm = torch.where(right | (norm != 0), norm, 1)
        return norm if "_res_norm" in name else torch.where(right, proj, product / norm)


def _same_float32(stored: Tensor, exact: Tensor) -> Tensor:
    """Converters work these out in float32."""
    return torch.isclose(stored, exact, rtol=2 * torch.finfo(torch.float32).eps, atol=0)
