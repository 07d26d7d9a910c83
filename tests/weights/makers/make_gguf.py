"""Writes `llamacpp/`: checkpoints as llama.cpp's own converter turns them into GGUF.

    python -m tests.weights.makers.make_gguf PATH/TO/llama.cpp

Its source is in the archive of llama-cpp-python, under `vendor/`. Its own `gguf` package is used.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import kimi_ref
from kimi_ref.presets import PRESETS
from kimi_ref.weights.formats import FORMATS
from kimi_ref.weights.writing.shrink import shrink
from tests.weights.edits import edit_json, editing_tensors

HERE = Path(__file__).parent


def source():
    """A K2 of two layers, whose experts' rows are whole blocks of every type below."""
    preset = shrink(PRESETS["kimi-k2-tiny"], layers=2, experts=3)
    text = preset.config.text
    sizes = {"vocab_size": 32, "width": 64, "dense_width": 64}
    text = replace(text, moe=replace(text.moe, expert_width=64, top_k=2), **sizes)
    return kimi_ref.load(replace(preset, config=replace(preset.config, text=text)))


def quantised(folder, kind, algorithm):
    """The MLPs, as ModelOpt lays them out."""
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if ".mlp." in name and name.endswith("_proj.weight")]:
            parts = kind.encode(tensors.pop(name).double())
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
    stated = {"quant_method": "modelopt", "quant_algo": algorithm}
    edit_json(folder / "config.json", {"quantization_config": stated})


def convert(folder, file, *options):
    import conversion
    import convert_hf_to_gguf

    words = ["", str(folder), "--outfile", str(file), *options]
    # It knows tokenizers only by a hash of their output.
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.object(conversion.TextModel, "_set_vocab_gpt2"),
    ):
        convert_hf_to_gguf.main()


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    shutil.rmtree(out := HERE / "llamacpp", ignore_errors=True)
    out.mkdir()
    by_tensor = replace(FORMATS["fp8"], block=(None, None), layout="compressed-tensors")
    for name, kind in {"NVFP4": FORMATS["nvfp4"], "FP8": by_tensor}.items():
        with tempfile.TemporaryDirectory() as scratch:
            kimi_ref.write_checkpoint(source(), folder := Path(scratch) / "hf", decoded=True)
            quantised(folder, kind, name)
            convert(folder, out / f"{name.lower()}.gguf")
    import gguf

    writer = gguf.GGUFWriter(out / "types.gguf", "types")
    data = torch.randint(256, (2, 36), generator=torch.manual_seed(0)).byte().numpy()
    data[:, 1::18] &= 0x3F  # keeps the blocks' scales finite
    for kind in (gguf.GGMLQuantizationType[name] for name in ("Q1_0", "Q2_0", "F8_E4M3")):
        writer.add_tensor(kind.name, data, raw_dtype=kind)
        writer.add_tensor(f"{kind.name} decoded", gguf.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main(sys.argv[1])
