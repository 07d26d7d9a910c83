"""The files that make up a model, and the keys and tensors of each."""

import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import refuse_lfs_pointer

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# Types that llama.cpp has and the `gguf` package lacks -> a name, and a block's values and bytes.
_NEWER = {41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}
# ik_llama.cpp's commonest, which are only named. It numbers its own from 97 on.
_OF_IK_LLAMA = {
    **dict(enumerate(["Q6_0", "IQ1_BN", "IQ2_BN", "Q8_K64", "IQ2_K", "IQ3_K", "IQ4_K"], 133)),
    140: "IQ5_K",
    141: "IQ6_K",
    144: "IQ4_KS",
    145: "IQ2_KS",
    146: "IQ4_KSS",
    152: "IQ5_KS",
    **dict(enumerate(["IQ2_KT", "IQ3_KT", "IQ4_KT", "IQ3_KS", "IQ2_KL", "IQ1_KT"], 153)),
}


def is_gguf(path: Path) -> bool:
    """A file, or a folder of such files or of folders of them."""
    if path.suffix == ".gguf" or not path.is_dir():
        return path.suffix == ".gguf"
    return not any(path.glob("*.safetensors")) and any(
        [*path.glob("*.gguf"), *path.glob("*/*.gguf")]
    )


def _shards(path: Path) -> list[Path]:
    if not (split := _SHARD.search(path.name)):
        return [path]
    stem, count = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def find_files(artifact: Path, vision: bool) -> tuple[list[Path], Path | None]:
    """The text model's shards, and the tower: the one `mmproj` file beside them, if any.

    A repository may keep each quantisation in a folder, and the towers above: the largest is taken.
    """
    if not artifact.exists():
        raise InputError(f"{artifact}: no such file or folder")
    folder = artifact if artifact.is_dir() else artifact.parent
    beside = sorted(folder.glob("*.gguf"))
    towers = [path for path in beside if "mmproj" in path.name]
    below = (path for path in folder.glob("*/*.gguf") if "mmproj" not in path.name)
    models = {_shards(path)[0] for path in [x for x in beside if x not in towers] or below}
    if not towers or towers == beside:
        above = towers or [x for x in folder.absolute().parent.glob("*mmproj*.gguf") if x.is_file()]
        towers = sorted(above, key=lambda path: (-path.stat().st_size, path))[:1]
    if artifact.is_file() and "mmproj" in artifact.name:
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


class GgufTensor(NamedTuple):
    type: str  # ggml's name for it
    shape: tuple[int, ...]
    bits: float  # for each value
    data: Any  # a mapped array whose last axis holds a row; None if the type is not known

    def decode(self, index: Any) -> Tensor:
        """What `index` selects on the axes before the last, in float32."""
        import gguf

        if self.data is None:
            raise InputError(f"is stored as {self.type}, which cannot be decoded")
        data = np.array(self.data[index])
        if self.type == "F8_E4M3":
            return torch.from_numpy(data).view(torch.float8_e4m3fn).float()
        if self.type in ("Q1_0", "Q2_0"):
            return _decode_few_bits(torch.from_numpy(data), int(self.type[1]))
        try:
            values = gguf.dequantize(data, gguf.GGMLQuantizationType[self.type])
        except NotImplementedError as error:
            raise InputError(f"is stored as {self.type}, which cannot be decoded") from error
        return torch.from_numpy(np.asarray(values, np.float32))


def _decode_few_bits(data: Tensor, bits: int) -> Tensor:
    """A block is a float16 scale, then 16 bytes of codes for -1 and 1, or for -1, 0, 1 and 2."""
    scale, packed = data.unflatten(-1, (-1, 18)).split([2, 16], -1)
    codes = (packed[..., None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2)
    levels = codes * (2 if bits == 1 else 1) - 1
    return (levels * scale.contiguous().view(torch.float16).float()).flatten(-2)


def _other_tensor(reader: Any, field: Any) -> GgufTensor:
    *_, sizes, (number,), (offset,) = field.parts
    shape, number = tuple(sizes[::-1].tolist()), int(number)
    if number not in _NEWER:
        name = _OF_IK_LLAMA.get(number)
        return GgufTensor(
            f"ik_llama.cpp's {name}" if name else f"ggml type {number}", shape, 0, None
        )
    name, values, size = _NEWER[number]
    start, count = int(reader.data_offset) + int(offset), math.prod(shape) // values * size
    data = reader.data[start : start + count].reshape(*shape[:-1], shape[-1] // values * size)
    return GgufTensor(name, shape, 8 * size / values, data)


def open_gguf(path: Path) -> Any:
    """The package's reader, with `keys` -> their values, and `stored` -> each `GgufTensor`."""
    if not find_spec("gguf"):
        raise InputError(f"{path}: reading GGUF needs `pip install gguf`")
    import gguf

    class Reader(gguf.GGUFReader):
        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            """The package would refuse a whole file for one type that it does not know."""
            known = {kind.value for kind in gguf.GGML_QUANT_SIZES} - _NEWER.keys()
            others = {x.name: x for x in fields if int(x.parts[-2][0]) not in known}
            super()._build_tensors(start, [x for x in fields if x.name not in others])
            self.stored = {name: _other_tensor(self, field) for name, field in others.items()}
            for x in self.tensors:
                bits = 8 * int(x.n_bytes) / max(int(x.n_elements), 1)
                shape = tuple(x.shape[::-1].tolist())
                self.stored[x.name] = GgufTensor(x.tensor_type.name, shape, bits, x.data)
            settings = (
                item for item in self.fields.items() if not item[0].startswith("tokenizer.")
            )
            self.keys = {key: field.contents() for key, field in settings}

    try:
        refuse_lfs_pointer(path)
        return Reader(path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path}: not a GGUF file, or a damaged one: {error}") from error
