"""Decoding one K3 expert matrix from MXFP4, beside compressed-tensors."""

from functools import partial

import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from torch import Tensor

from benchmarks.measure import heading, race, require_agreement, show
from kimi_ref.weights.formats import decode_mxfp4
from kimi_ref.weights.loading.loader import open_source

NAME = "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight"
SCHEME = preset_name_to_scheme("MXFP4A16", ["Linear"])


def peer(packed: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    stored = {"weight_packed": packed, "weight_scale": scale}
    return MXFP4PackedCompressor.decompress(stored, SCHEME)["weight"].to(dtype)


def main() -> None:
    source = open_source("kimi-k3").weights.source
    packed, scale = source.read(f"{NAME}_packed"), source.read(f"{NAME}_scale")
    heading(f"MXFP4, {len(packed)} x {2 * packed.shape[1]}")
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        ours, theirs = (partial(decode, packed, scale, dtype) for decode in (decode_mxfp4, peer))
        require_agreement("compressed-tensors", theirs(), ours(), 0)
        times = race({"kimi_ref": ours, "compressed-tensors": theirs}, rounds=7)
        print(f"to {dtype}")
        for name, seconds in times.items():
            show(name, f"{seconds * 1e3:.1f} ms")
        ratio = times["compressed-tensors"] / times["kimi_ref"]
        show("speed-up", f"{ratio:.1f}x")


if __name__ == "__main__":
    main()
