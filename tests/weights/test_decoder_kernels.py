"""`check_kernel` on the decoders: slips that converters and kernels really make."""

import numpy as np
import pytest
import torch

from kimi_ref.testing import KernelMismatch, check_kernel, golden
from tests.export.small import needs


def swap_nibbles(packed):
    octets = packed.contiguous().view(torch.uint8)
    return (octets >> 4 | octets << 4).view(packed.dtype)


@pytest.mark.parametrize(
    ("mechanism", "argument", "slip"),
    [
        ("nvfp4", 0, swap_nibbles),
        ("nvfp4", 1, lambda scale: scale.T.reshape(scale.shape)),
        ("nvfp4", 2, torch.reciprocal),
        ("nvfp4", 2, lambda global_scale: 1.05 * global_scale),
        ("mxfp8", 1, lambda scale: scale + 1),
        ("int4_asymmetric", 2, swap_nibbles),
        ("int8", 2, lambda zero_point: None),
        ("awq", 0, swap_nibbles),
        ("gptq", 1, lambda qzeros: qzeros - 0x11111111),
        ("gptq", 3, lambda g_idx: g_idx.sort().values),
        ("mlx_affine", 2, torch.neg),
    ],
)
def test_a_slip_is_caught(mechanism, argument, slip):
    def kernel(*args):
        return golden(mechanism)(*args[:argument], slip(args[argument]), *args[argument + 1 :])

    with pytest.raises(KernelMismatch):
        check_kernel(kernel, mechanism, dtype=torch.bfloat16, examples=12)


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mlxs_own_decoder_passes(dtype):
    needs("mlx")
    import mlx.core as mx

    def kernel(weight, scales, biases, dtype, bits):
        narrow = getattr(mx, str(dtype).removeprefix("torch."))
        grids = (mx.array(x.float().numpy()).astype(narrow) for x in (scales, biases))
        group = weight.shape[1] * 32 // bits // scales.shape[1]
        out = mx.dequantize(mx.array(weight.numpy()), *grids, group_size=group, bits=bits)
        return torch.from_numpy(np.array(out.astype(mx.float32))).to(dtype)

    assert check_kernel(kernel, "mlx_affine", dtype=dtype, examples=20)
