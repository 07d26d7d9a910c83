"""GGUF files read back: which files make up a model, and their weights by released names."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_ref.backends.engine_weights import EngineWeights, join_kv_b, split_kv_b
from kimi_ref.backends.llamacpp import layout
from kimi_ref.errors import InputError
from kimi_ref.files import refuse_lfs_pointer
from kimi_ref.model import Kimi
from kimi_ref.weights.formats import TensorShape
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import parameter_of, parameter_shapes

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_OF_QKV = re.compile(r"attn_[qkv]\.")
_OF_GATE_UP = re.compile(r"ffn_(gate|up)_exps")


def _shards(path: Path) -> list[Path]:
    if not (split := _SHARD.search(path.name)):
        return [path]
    stem, count = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def find_files(artifact: Path, vision: bool) -> tuple[list[Path], Path | None]:
    """The text model's shards, and the tower: the one `mmproj` file beside them, if any."""
    if not artifact.exists():
        raise InputError(f"{artifact}: no such file or folder")
    beside = sorted((artifact if artifact.is_dir() else artifact.parent).glob("*.gguf"))
    towers = [path for path in beside if "mmproj" in path.name]
    models = {_shards(path)[0] for path in beside if path not in towers}
    if artifact in towers:
        towers = [artifact]
    elif artifact.is_file():
        models = {_shards(artifact)[0]}
    if len(models) != 1:
        raise InputError(f"{artifact}: expected one text model in GGUF there, found {len(models)}")
    if not vision:
        if artifact in towers:
            raise InputError(f"{artifact}: holds a tower, but the source has none")
        towers = []
    if len(towers) > 1:
        raise InputError(
            f"{artifact}: {' and '.join(path.name for path in towers)} could each be its tower; "
            "name one of them as the artifact, or move the others"
        )
    return _shards(models.pop()), next(iter(towers), None)


def open_gguf(path: Path) -> Any:
    import gguf

    try:
        refuse_lfs_pointer(path)
        return gguf.GGUFReader(path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path}: not a GGUF file, or a damaged one: {error}") from error


def _value(reader: Any, key: str) -> Any:
    field = reader.get_field(key)
    return field and field.contents()


def _expect(path: Path, key: str, found: object, expected: object) -> None:
    if found != expected:
        raise InputError(f"{path}: {key} is {found!r}, but the source's is {expected!r}")


def _projector(reader: Any) -> str | None:
    return _value(reader, "clip.projector_type") or _value(reader, "clip.vision.projector_type")


class GgufWeights(EngineWeights):
    """Where conversion loses the released form, the source helps to restore it, in such a way
    that the result differs from the source exactly when the stored tensor is wrong.
    """

    def __init__(self, model: Kimi, shards: list[Path], tower: Path | None) -> None:
        super().__init__(model.config, tower=bool(tower))
        self.config, self.source, self.where = model.config, Held(model), shards[0]
        readers = [open_gguf(path) for path in [*shards, *filter(None, [tower])]]
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        kind = layout.architecture(model.config)
        stated = {"general.architecture": kind, f"{kind}.block_count": model.config.text.layers}
        for key, value in stated.items():
            _expect(self.where, key, _value(readers[0], key), value)
        self.projector = _projector(readers[-1]) if tower else None
        if tower:
            wanted = layout.projector_type(model.config)
            if (wanted, self.projector) != ("kimivl", "kimik25"):  # which has the same maths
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
        if stored not in self.tensors and name.endswith("kv_b_proj.weight"):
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
                raise InputError(f"{self.where}: lacks {stored}, which holds the source's {name}")
            found = self.tensors[stored].shape[::-1].tolist()
            if [size for size in found if size != 1] != [size for size in shape if size != 1]:
                raise InputError(
                    f"{self.where}: {stored} has shape {found} where the source's {name} calls "
                    f"for {list(shape)}; was it converted from another model?"
                )

    def matrix_types(self) -> dict[str, str]:
        """The ggml type of each tensor but the token table, whose rows are only looked up."""
        types = {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}
        return {name: kind for name, kind in types.items() if name != "token_embd.weight"}

    def bits_per_weight(self, name: str) -> tuple[str, float]:
        """The ggml type that holds a weight, and its size. Of several, the narrowest."""
        tensors = [self.tensors[stored] for stored in self._stored_shapes(name)]
        sizes = {t.tensor_type.name: 8 * int(t.n_bytes) / int(t.n_elements) for t in tensors}
        return min(sizes.items(), key=lambda item: item[1])

    def _decode(self, stored: str, expert: int | None) -> Tensor:
        import gguf

        tensor = self.tensors[stored]
        data = tensor.data if expert is None else tensor.data[expert]
        try:
            return torch.from_numpy(np.array(gguf.dequantize(data, tensor.tensor_type), np.float32))
        except NotImplementedError as error:
            raise InputError(f"{self.where}: {stored}: {error}") from error

    def read(self, name: str) -> Tensor:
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
        if "gate_up" in names[0]:
            return value.chunk(2)["ffn_up" in layout.gguf_name(name, self.config)]
        if "attn_qkv" in names[0]:
            return value.chunk(3)["qkv".index(name.removesuffix("_proj.weight")[-1])]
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
