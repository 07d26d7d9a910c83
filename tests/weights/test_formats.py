import pytest
import torch
from safetensors.torch import load_file

from kimi_ref.weights.formats import (
    decode_fp8,
    decode_int4,
    decode_mxfp4,
    encode_fp8,
    encode_int4,
    encode_mxfp4,
)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_mxfp4_is_exact_on_real_k3_bytes(released, dtype):
    real = load_file(released / "k3-expert-mxfp4.safetensors")
    decoded = decode_mxfp4(real["weight_packed"], real["weight_scale"], dtype)
    assert torch.equal(decoded.double(), real["expected"].double())


def test_mxfp4_puts_the_low_nibble_in_the_even_column():
    packed = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 4], dtype=torch.uint8)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes = 2 * [*sizes, *(-size for size in sizes)]
    decoded = decode_mxfp4(packed, torch.tensor([[0, 254]], dtype=torch.uint8))
    assert decoded[0].tolist() == [code * 2.0**power for power in (-127, 127) for code in codes]


def test_int4_nibbles_run_from_the_low_bits_up():
    words = torch.tensor([[0x76543210, 0xFEDCBA98, 0x888888F0, 0x19888888]]).int()
    levels = [*range(-8, 8), -8, 7, *[0] * 12, 1, -7]
    decoded = decode_int4(words, torch.tensor([[0.25]], dtype=torch.bfloat16))
    assert decoded[0].tolist() == [level / 4 for level in levels]


def test_fp8_edge_blocks_are_partial():
    codes, scale = torch.full((129, 130), 1.5), torch.tensor([[2.0, 3.0], [5.0, 7.0]])
    expected = torch.full((129, 130), 3.0, dtype=torch.float64)
    expected[:128, 128:], expected[128:, :128], expected[128:, 128:] = 4.5, 7.5, 10.5
    assert torch.equal(decode_fp8(codes.to(torch.float8_e4m3fn), scale), expected)


@pytest.mark.parametrize(
    ("encode", "decode", "bound"),
    [
        (encode_mxfp4, decode_mxfp4, 0.13),
        (encode_int4, decode_int4, 0.1),
        (encode_fp8, decode_fp8, 0.03),
    ],
)
def test_encoders_round_to_the_nearest_value(encode, decode, bound):
    weight = torch.randn(130, 160, generator=torch.Generator().manual_seed(0)).double()
    weight[128:] = 0
    decoded = decode(*encode(weight))
    assert (decoded - weight).norm() / weight.norm() < bound
    assert not decoded[128:].any()
