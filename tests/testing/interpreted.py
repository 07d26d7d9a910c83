"""The interpreter's repairs, against torch. test_triton.py runs these where Triton is installed."""

import pytest
import torch

from kimi_ref.backends.interpreter import launched_kernels
from kimi_ref.testing import KernelMismatch, check_kernel, interpret_triton

interpret_triton()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

exp = tl.exp  # an alias, as fla makes


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(x, y):
    torch.testing.assert_close(x, y, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _apply(x_ptr, y_ptr, out_ptr, f: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out_ptr + at, f(tl.load(x_ptr + at), tl.load(y_ptr + at)))


def apply(f, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    _apply[(1,)](x, x if y is None else y, out, f, x.numel())
    return out


def every_bfloat16():
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_bfloat16_is_reached_by_rounding_to_nearest_even(low_bits):
    x = (every_bfloat16().float().view(torch.int32) | low_bits).view(torch.float32)
    same(apply(lambda x, _: x, x, dtype=torch.bfloat16), x.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_rounds_to_nearest_even_and_saturates(dtype):
    x, top = every_bfloat16().float().nan_to_num(0), torch.finfo(dtype).max
    narrow = apply(lambda x, _: x, x, dtype=dtype)
    same(narrow.float(), x.clamp(-top, top).to(dtype).float())
    same(apply(lambda x, _: x, narrow, dtype=torch.float32), narrow.float())


OPERATIONS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "square, then multiply": lambda x, y: (x * x) * y,
    "divide": lambda x, y: x / y,
    "negate": lambda x, y: -x,
    "constants": lambda x, y: (x + 1) * 0.5 - 2 + 1.0,
    "compare": lambda x, y: x * (x < y),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_arithmetic_equals_torchs_when_recorded_and_when_replayed(name, dtype):
    for seed in (1, 2):
        x, y = normal(2, 256, dtype=dtype, seed=seed)
        same(apply(OPERATIONS[name], x, y), OPERATIONS[name](x, y))


def test_constants_that_python_holds_equal_keep_their_types():
    x = torch.tensor([2**24 + 1, 3], dtype=torch.int32)
    same(apply(lambda x, _: x * 1, x), x)
    same(apply(lambda x, _: x * 1.0, x), x.float().int())


def test_integers_divide_towards_zero_and_convert_to_bfloat16():
    x, y = torch.tensor([[-7, 7, -300, 257], [2, -2, 7, 3]], dtype=torch.int32)
    same(apply(lambda x, y: x // y, x, y), x.div(y, rounding_mode="trunc"))
    same(apply(lambda x, y: x % y, x, y), x.fmod(y))
    same(apply(lambda x, _: x >> 1, x), x >> 1)
    same(apply(lambda x, _: x, x, dtype=torch.bfloat16), x.bfloat16())


def test_maximum_drops_nan_unless_it_is_asked_not_to():
    x, y = torch.tensor([[1.0, torch.nan], [2.0, 3.0]])
    same(apply(tl.maximum, x, y), torch.fmax(x, y))
    same(apply(lambda x, y: tl.maximum(x, y, tl.PropagateNan.ALL), x, y), torch.maximum(x, y))


def test_fma_rounds_once():
    x = normal(64)
    error = apply(lambda x, y: tl.fma(x, x, y), x, -(x * x))
    same(error, (x.double() ** 2 - x * x).float())


@pytest.mark.parametrize("name", ["tanh", "expm1", "log1p", "rsqrt", "erf", "exp2", "isnan"])
def test_libdevice(name):
    x = normal(64).abs().index_fill(0, torch.tensor(3), torch.nan)
    got = apply(lambda x, _: getattr(libdevice, name)(x), x)
    torch.testing.assert_close(got, getattr(torch, name)(x).float(), equal_nan=True)


def test_a_function_that_is_not_emulated_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"libdevice\.j0"):
        apply(lambda x, _: libdevice.j0(x), normal(2))


@triton.jit
def _dot(a_ptr, b_ptr, out_ptr, precision: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    product = tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision=precision)
    tl.store(out_ptr + at, product)


def dot(a, b, precision=None):
    _dot[(1,)](a, b, out := torch.empty(16, 16), precision)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dot_sums_in_float32(dtype):
    a, b = normal(2, 16, 16, dtype=dtype)
    torch.testing.assert_close(dot(a, b), a.float() @ b.float())


def test_tf32_is_emulated_on_request_and_only_where_the_kernel_allows_it():
    a, eye = normal(16, 16), torch.eye(16)
    same(dot(a, eye), a)
    interpret_triton(tf32=True)
    try:
        same(dot(a, eye), (a.view(torch.int32) >> 13 << 13).view(torch.float32))
        same(dot(a, eye, "ieee"), a)
    finally:
        interpret_triton()


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def _affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


def over_rows(f):
    def on_matrix(x, y):
        x, y = x.reshape(4, 8), y.reshape(4, 8)
        return (f(x, y) + tl.zeros_like(x)).reshape(32)

    return on_matrix


REDUCTIONS = {
    "sum": (lambda x, _: tl.sum(x, 0, keep_dims=True), lambda x, _: x.sum(0)),
    "max": (lambda x, _: tl.max(x), lambda x, _: x.max()),
    "argmax": (lambda x, _: tl.argmax(x, 1)[:, None], lambda x, _: x.argmax(1, True)),
    "cumsum": (
        lambda x, _: tl.cumsum(x, 1, reverse=True),
        lambda x, _: x.flip(1).cumsum(1).flip(1),
    ),
    "sort": (lambda x, _: tl.sort(x), lambda x, _: x.sort().values),
    "a function that branches": (lambda x, _: tl.reduce(x, 0, _larger), lambda x, _: x.amax(0)),
    "a scan of pairs": (
        lambda x, y: tl.associative_scan((x * 0 - 1, y), 1, _affine)[1],
        lambda _, y: (y * (sign := (-1) ** torch.arange(8))).cumsum(1) * sign,
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_and_scans(name, dtype):
    ours, torchs = REDUCTIONS[name]
    x, y = (4 * normal(2, 4, 8)).round().to(dtype)  # whole numbers, which add up exactly
    same(apply(over_rows(ours), x, y), torchs(x, y).expand(4, 8).to(dtype))


@triton.jit
def _python(out_ptr, x_ptr, count, scale, flag, wide: tl.int64):
    at = tl.arange(0, 8)
    total, step = 0, 1
    for i in tl.range(count, num_stages=2):
        total += i.to(tl.int32) * step.to(tl.int32)
    tl.store(out_ptr + at, total)
    tl.store(out_ptr + 8 + at, (at > 2 and at < 6) or not (at > 0))
    tl.store(out_ptr + 16 + at, min(max(at, 2), 5))
    tl.store(out_ptr + 24 + at, tl.load(x_ptr + at) * scale if flag else 0.0)
    tl.store(out_ptr + 32 + at, wide * wide + exp(at * 0.0) * 0)


def test_python_means_what_it_does_to_the_compiler():
    out, x, at = torch.empty(5, 8), normal(8, dtype=torch.bfloat16), torch.arange(8.0)
    _python[(1,)](out, x, 5, 0.1, True, 2**20, num_warps=2)
    same(out[0], torch.full((8,), 10.0))
    same(out[1], ((at > 2) & (at < 6) | (at == 0)).float())
    same(out[2], at.clamp(2, 5))
    same(out[3], x.float() * 0.1)  # a float argument is float32, so the product is too
    same(out[4], torch.full((8,), 2.0**40))


def test_a_block_as_a_condition_is_refused_at_its_line():
    with pytest.raises(TypeError, match="not a block") as caught:
        apply(_larger, normal(4))
    [entry] = [entry for entry in caught.traceback if entry.name == "_larger"]
    assert "if a > b" in str(entry.statement)


@triton.jit
def _masked(x_ptr, out_ptr, count):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    far = tl.where(columns < count, 3 - columns, 2**30)  # a masked lane must not be read
    x = tl.load(x_ptr + far, mask=(rows < 2) & (columns < count), other=-1)
    tl.store(out_ptr + rows * 4 + columns, x, mask=rows != 1)
    for fill in range(2):
        tl.store(out_ptr + 4 + fill, tl.load(x_ptr, mask=count < 0, other=fill))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float64], ids=str)
def test_masks_and_fills_broadcast(dtype):
    out = torch.full((4, 4), 9, dtype=dtype)
    _masked[(1,)](torch.tensor([5, 6, 7, 8], dtype=dtype), out, 3)
    assert out.tolist() == [[8, 7, 6, -1], [0, 1, 9, 9], [-1] * 4, [-1] * 4]


@triton.jit
def _tile(x_ptr, tile_ptr, row, column):
    block = tl.make_block_ptr(x_ptr, (3, 5), (1, 3), (row, 0), (4, 4), (0, 1))
    moved = tl.advance(block, (0, column))
    tile = tl.load(moved, boundary_check=(0, 1), padding_option="nan")
    tl.store(tile_ptr + tl.arange(0, 16).reshape(4, 4), tile)
    tl.store(moved, -tile, boundary_check=(0, 1))


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.parametrize(("row", "column"), [(0, 0), (-2, 3), (1, -1), (3, 0), (-8, 8)])
def test_block_pointers_stop_at_the_bounds(row, column):
    x, tile = normal(5, 3, dtype=torch.bfloat16).T, torch.empty(4, 4, dtype=torch.bfloat16)
    around = torch.nn.functional.pad(x, (8, 8, 8, 8), value=torch.nan)
    under = around[8 + row : 12 + row, 8 + column : 12 + column]
    _tile[(1,)](x, tile, row, column)
    same(tile, under)
    under.neg_()
    same(x, around[8:-8, 8:-8])


@triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 16, 8)], key=["count"])
@triton.heuristics({"LAST": lambda args: args["count"] - 1})
@triton.jit
def _count(out_ptr, count, BLOCK: tl.constexpr, LAST: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + at, BLOCK, mask=at <= LAST)


def test_autotuning_runs_only_the_configuration_with_the_fewest_programs():
    out = torch.zeros(32, dtype=torch.int32)
    _count[lambda meta: (meta["LAST"] // meta["BLOCK"] + 1,)](out, 30)
    assert out.tolist() == [16] * 30 + [0] * 2
    assert launched_kernels()[f"{__name__}._count"] == 1


def test_a_tensor_on_another_device_is_refused():
    with pytest.raises(ValueError, match="one is on meta"):
        apply(lambda x, _: x, torch.empty(4, device="meta"))


@pytest.mark.parametrize("masked", [True, False])
def test_check_kernel_tells_a_masked_load_from_one_that_overruns(masked):
    @triton.jit
    def norm(x_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
        at = tl.program_id(0) * width + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < width
        x = tl.load(x_ptr + at, mask=inside if masked else None).to(tl.float32)
        tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) + eps), mask=inside)

    def kernel(x, eps):
        padded, width = torch.cat([x.flatten(), x.new_ones(64)]), x.shape[-1]
        out = x.new_empty(x.shape)
        norm[(x.numel() // width,)](padded, out, width, eps, triton.next_power_of_2(width))
        return out

    if masked:
        assert len(check_kernel(kernel, "l2_norm", dtype=torch.bfloat16, examples=10)) == 10
    else:
        with pytest.raises(KernelMismatch, match="key_dim=3,"):
            check_kernel(kernel, "l2_norm", dtype=torch.bfloat16)
