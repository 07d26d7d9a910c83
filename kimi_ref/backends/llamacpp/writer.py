"""The golden model's weights as GGUF files."""

import math
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_ref.config import Config
from kimi_ref.errors import InputError
from kimi_ref.files import staged
from kimi_ref.model import Kimi
from kimi_ref.progress import progress
from kimi_ref.weights.engine_weights import split_kv_b
from kimi_ref.weights.gguf import layout
from kimi_ref.weights.gguf.metadata import text_metadata, tower_metadata
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import expert_name, is_expert_stack, parameter_shapes

MODEL_FILE, TOWER_FILE = "model.gguf", "mmproj.gguf"
# llama.cpp's own tools leave these in float32 whatever the file's type.
_NEVER_NARROWED = ("ssm_a", "conv1d", "ffn_gate_inp", "position_embd", "patch_embd")


def _vocabulary(size: int) -> dict[str, Any]:
    """Made-up tokens: the model takes ids, but the tower will not load without a vocabulary.
    Printable ASCII stands for itself, so that llama.cpp's programs can read a text."""
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "kimi-k2",
        "tokenizer.ggml.tokens": [chr(n) if 32 < n < 127 else f"t{n}" for n in range(size)],
        "tokenizer.ggml.merges": ["t 0"],
    }


def _tensors(model: Kimi, tower: bool) -> Iterator[tuple[str, Tensor]]:
    config, read = model.config, partial(Held(model).read, dtype=torch.float32)
    is_vl = tower and layout.projector_type(config) == "kimivl"
    for name, shape in progress(list(parameter_shapes(config).items()), "converting"):
        stored = layout.gguf_name(name, config)
        if layout.in_tower(stored) != tower or name.endswith("_res_norm.weight"):
            continue
        if is_expert_stack(name):
            yield stored, torch.stack([read(expert_name(name, e)) for e in range(shape[0])])
        elif name.endswith("_res_proj.weight"):
            yield stored, read(name)[0] * read(name.replace("_res_proj", "_res_norm"))
        elif name.endswith("kv_b_proj.weight"):
            halves = split_kv_b(read(name), config)
            yield from zip(layout.kv_b_names(stored), halves, strict=True)
        elif name.endswith("A_log"):
            rates = -read(name).exp()
            yield stored, rates if config.text.gating.kind == "situ" else rates.view(1, 1, -1, 1)
        elif name.endswith("conv1d.weight"):
            yield stored, read(name)[None]
        elif is_vl and stored == layout.POSITION_TABLE:
            yield stored, read(name).flatten(0, 1)
        elif is_vl and ".wqkv." in name:  # as llama.cpp's converter has it: see `deviations.py`
            yield from zip(layout.qkv_names(stored), read(name).chunk(3), strict=True)
        elif ".wqkv." in name:
            yield stored, layout.reorder_qk(read(name), config)
        else:
            yield stored, read(name)


def _write_file(
    path: Path,
    architecture: str,
    metadata: dict[str, Any],
    tensors: Iterator[tuple[str, Tensor]],
    matrices: str,
    experts: str,
) -> None:
    import gguf

    types, kinds = gguf.GGMLQuantizationType, gguf.GGUFValueType
    scalars = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    for key, value in metadata.items():
        writer.add_key_value(key, value, scalars.get(type(value), kinds.ARRAY))
    for name, tensor in tensors:
        wanted = experts if layout.is_experts(name) else matrices
        if tensor.ndim == 1 or any(mark in name for mark in _NEVER_NARROWED):
            wanted = "F32"
        elif tensor.shape[-1] % gguf.GGML_QUANT_SIZES[types[wanted]][0]:
            wanted = "F16"  # as the converter does with rows that do not fill their blocks
        try:
            data = gguf.quantize(tensor.contiguous().numpy(), types[wanted])
        except NotImplementedError as error:
            raise InputError(f"{wanted}: the gguf package cannot write this type") from error
        writer.add_tensor(name, data, raw_dtype=types[wanted])
    finish(writer)


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stored_bytes(config: Config, matrices: str, experts: str) -> float:
    import gguf

    sizes = {kind.name: size / block for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()}
    if unknown := {matrices, experts} - sizes.keys():
        raise InputError(f"{min(unknown)}: not one of ggml's types, such as F16 or Q8_0")
    return sum(
        math.prod(shape) * sizes[experts if is_expert_stack(name) else matrices]
        for name, shape in parameter_shapes(config).items()
    )


def write_gguf(
    model: Kimi, folder: Path, matrices: str = "F32", experts: str | None = None
) -> None:
    """Make a folder with `model.gguf` and, if there is a tower, `mmproj.gguf`.

    `matrices` and the routed `experts` take ggml's type names, such as "BF16", "Q8_0" or "MXFP4".
    """
    config, kinds = model.config, (matrices, experts or matrices)
    architecture = layout.architecture(config)
    metadata = {f"{architecture}.{key}": value for key, value in text_metadata(config).items()}
    metadata |= _vocabulary(config.text.vocab_size)
    of_tower = tower_metadata(config) if config.vision else None
    with staged(folder) as scratch:
        scratch.mkdir()
        # The writer spools the tensors to a temporary file, and then copies them.
        needed, free = 2 * _stored_bytes(config, *kinds), shutil.disk_usage(scratch).free
        if needed > free:
            raise InputError(
                f"{folder}: GGUF needs {needed / 1e9:,.1f} GB to write, with {free / 1e9:,.1f} free"
            )
        _write_file(scratch / MODEL_FILE, architecture, metadata, _tensors(model, False), *kinds)
        if of_tower:
            _write_file(scratch / TOWER_FILE, "clip", of_tower, _tensors(model, True), *kinds)
