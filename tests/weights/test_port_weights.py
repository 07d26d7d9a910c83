import pytest
import torch
from safetensors.torch import save_file

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.port_weights.compare import compare_weights
from kimi_ref.parity.port_weights.distance import compare
from kimi_ref.presets import PRESETS
from kimi_ref.weights.encoders import encode_fp8, encode_int4, encode_mxfp4
from kimi_ref.weights.formats import decode_fp8, decode_int4, decode_mxfp4
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.writing.shrink import shrink
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.weights.edits import K3_EXPERT, K3_LAYER, editing_tensors, stored

ATTENTION, MOE = f"{K3_LAYER}self_attn.", f"{K3_LAYER}block_sparse_moe."
SQUARE, BIAS = "mm_projector.proj.0.weight", f"{MOE}gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def model():
    return kimi_ref.load(shrink(PRESETS["kimi-k3-tiny"], layers=2, experts=3, vision_layers=1))


@pytest.fixture(scope="module")
def weights(model):
    held = Held(model)
    return {name: held.read(name) for name, _ in weight_shapes(model.config)}


def rounded(x, bits, dims, clip=1.0):
    top = 2 ** (bits - 1) - 1
    scale = clip * x.abs().amax(dims, keepdim=True) / top
    return (x / scale).nan_to_num(0).round().clamp(-top, top) * scale


def affine(x, bits=4):
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return ((x - low) / step).nan_to_num(0).round() * step + low


HONEST = {
    "bfloat16": lambda x: x.bfloat16().double(),
    "float16": lambda x: x.half().double(),
    "block fp8": lambda x: decode_fp8(*encode_fp8(x)),
    "int8 per tensor": lambda x: rounded(x, 8, (0, 1)),
    "int6 per row": lambda x: rounded(x, 6, 1),
    "int4 per row": lambda x: rounded(x, 4, 1),
    "int4 per column": lambda x: rounded(x, 4, 0),
    "int4 clipped": lambda x: rounded(x.unflatten(1, (-1, 32)), 4, 2, clip=0.8).flatten(1),
    "int4 on a finer grid": lambda x: rounded(x.unflatten(1, (-1, 32)), 4, 2, 7 / 7.5).flatten(1),
    "int4 affine": lambda x: affine(x.unflatten(1, (-1, 32))).flatten(1),
    "int4": lambda x: decode_int4(*encode_int4(x)),
    "mxfp4": lambda x: decode_mxfp4(*encode_mxfp4(x)),
}


def matrices():
    torch.manual_seed(0)
    normal, tailed = torch.randn(96, 256).double(), torch.distributions.StudentT(5.0)
    yield from (normal, normal[:1], normal[:3, :32], normal * torch.randn(96, 1).exp())
    yield from (tailed.sample((96, 256)).double(), normal * (1 + 9 * (torch.arange(256) == 7)))
    yield from (HONEST["mxfp4"](normal), HONEST["int4"](normal), normal * (normal[:, :1] > 0))


@pytest.mark.parametrize("kind", HONEST)
def test_honest_rounding_of_any_kind_of_matrix_is_no_fault(kind):
    assert {compare([(HONEST[kind](source), source)]).fault for source in matrices()} == {None}


def test_rounding_of_real_k3_weights_is_no_fault(released):
    source = stored(released)["expected"].double()
    assert {compare([(honest(source), source)]).fault for honest in HONEST.values()} == {None}


@pytest.mark.parametrize("bits", [8, 4])
def test_a_requantised_port_has_no_suspect_and_is_run_on_its_own_weights(model, weights, bits):
    port = {name: rounded(x, bits, -1) if x.ndim > 1 else x.float() for name, x in weights.items()}
    theirs, results = compare_weights(model, port)
    assert {result.name for result in results} == set(weights)
    assert [result for result in results if result.suspect] == []
    expected = (port[SQUARE] - weights[SQUARE]).norm() / weights[SQUARE].norm()
    assert next(r.distance for r in results if r.name == SQUARE) == pytest.approx(float(expected))
    assert torch.equal(theirs.get_parameter(SQUARE), port[SQUARE])
    assert torch.equal(model.get_parameter(SQUARE), weights[SQUARE])


def with_rows(rows, change):
    def changed(x):
        x = x.clone()
        x[rows] = change(x[rows])
        return x

    return changed


@pytest.mark.parametrize(
    ("name", "bug", "note"),
    [
        (SQUARE, torch.t, "transposed"),
        (K3_EXPERT, torch.t, "transposed"),
        (K3_EXPERT, lambda x: x.T.reshape(x.shape), "transposed"),
        (K3_EXPERT, lambda x: x.view(32, -1, 2).flip(-1).flatten(1), "nibbles of each byte"),
        (K3_EXPERT, lambda x: x.view(32, -1, 8).flip(-1).flatten(1), "nibbles of each int32"),
        (K3_EXPERT, lambda x: x.view(32, -1, 2, 16).transpose(2, 3).flatten(1), "j + 16"),
        (K3_EXPERT, lambda x: 2 * x, "times"),
        (K3_EXPERT, torch.neg, "times -"),
        (K3_EXPERT, torch.zeros_like, "every value is 0"),
        (K3_EXPERT, lambda x: torch.randn_like(x) * x.std(), "re-initialised"),
        (SQUARE, with_rows(slice(8), lambda x: x.flip(0)), "rows are permuted"),
        (SQUARE, lambda x: x.roll(1, dims=1), "columns are permuted"),
        (SQUARE, with_rows(-1, torch.zeros_like), "row 127"),
        (f"{ATTENTION}q_conv1d.weight", lambda x: x.flip(-1), ""),
        (f"{ATTENTION}A_log", torch.exp, ""),
        (f"{ATTENTION}dt_bias", torch.rand_like, "re-initialised"),
        (f"{ATTENTION}dt_bias", lambda x: x.flip(0), "permuted"),
        (f"{ATTENTION}dt_bias", with_rows(5, lambda x: x + 1), "element 5"),
        (f"{ATTENTION}o_norm.weight", lambda x: x - 1, "plus about -1"),
        (f"{MOE}routed_expert_norm.weight", torch.ones_like, "every value is 1"),
        (BIAS, lambda x: x.bfloat16(), "rounded from float32"),
        (BIAS, with_rows(0, lambda x: x * torch.nan), "NaN"),
    ],
)
def test_a_converters_bug_stands_out_from_4_bit_noise_and_is_described(
    model, weights, name, bug, note
):
    torch.manual_seed(0)
    port = {name: bug(weights[name])}
    if port[name].ndim == 2:
        port[name] = HONEST["int4"](port[name].contiguous())
    (result,) = compare_weights(model, port)[1]
    assert (result.name, result.suspect) == (name, True) and note in result.note, result


@pytest.mark.parametrize("factor", [0.8, 1.1])
@pytest.mark.parametrize("block", [(slice(128, None),), (slice(128), slice(128, None))])
def test_an_edge_block_with_the_wrong_scale_is_a_fault(block, factor):
    source = torch.randn(129, 136, generator=torch.Generator().manual_seed(0)).double()
    port = with_rows(block, lambda x: factor * x)(source).bfloat16().double()
    assert "wrongly scaled" in compare([(port, source)]).fault


@pytest.mark.parametrize(
    "pair",
    [
        (K3_EXPERT, K3_EXPERT.replace("w1", "w3")),
        (f"{K3_LAYER}input_layernorm.weight", f"{K3_LAYER}post_attention_layernorm.weight"),
    ],
)
def test_swapped_tensors_are_named(model, weights, pair):
    results = compare_weights(model, {pair[0]: weights[pair[1]], pair[1]: weights[pair[0]]})[1]
    notes = {result.name: result.note for result in results if result.suspect}
    assert notes == {a: f"holds the source's {b}" for a, b in (pair, pair[::-1])}


def test_a_dropped_tensor_is_suspect_but_a_subset_is_not(model, weights):
    def suspects(keep):
        port = {name: x for name, x in weights.items() if name.startswith(K3_LAYER) and keep(name)}
        return [result.name for result in compare_weights(model, port)[1] if result.suspect]

    norm = f"{MOE}routed_expert_norm.weight"
    assert suspects(lambda name: name != norm) == [norm]
    assert suspects(lambda name: ".experts." in name) == []
    assert suspects(lambda name: ".experts." not in name) == []
    assert suspects(lambda name: weights[name].ndim == 2) == []


def test_a_checkpoint_folder_must_be_whole_and_is_decoded(model, tmp_path):
    write_checkpoint(model, tmp_path)
    with editing_tensors(tmp_path) as tensors:
        packed = tensors[f"{K3_EXPERT}_packed"]
        tensors[f"{K3_EXPERT}_packed"] = packed << 4 | packed >> 4
        tensors["renamed"] = tensors.pop("language_model.lm_head.weight")
    results = [result for result in compare_weights(model, tmp_path)[1] if result.distance]
    assert [(result.name, result.suspect, result.note.split()[0]) for result in results] == [
        ("language_model.lm_head.weight", True, "dropped:"),
        ("renamed", False, "not"),
        (K3_EXPERT, True, "the"),
    ]


def test_harmless_layouts_arrays_and_files(model, weights, tmp_path):
    head, conv = "language_model.lm_head.weight", f"{ATTENTION}q_conv1d.weight"
    patch, stack = "vision_tower.patch_embed.proj.weight", f"{MOE}experts.up_proj"
    port = {
        head: torch.cat([weights[head], torch.zeros(8, 80)]),
        conv: weights[conv].squeeze(),
        patch: weights[patch].flatten(1),
        stack: model.get_parameter(stack),
    }
    save_file(port, tmp_path / "some.safetensors")
    for given in (tmp_path / "some.safetensors", {name: x.numpy() for name, x in port.items()}):
        theirs, results = compare_weights(model, given)
        assert [result.distance for result in results] == 6 * [0]
        assert all(map(torch.equal, theirs.parameters(), model.parameters()))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"blk.0.attn_q.weight": torch.zeros(2)}, "none of the model's weights"),
        ({SQUARE: torch.zeros(128, 128, dtype=torch.int8)}, "I8 cannot be decoded"),
        ({SQUARE: "text"}, "not a tensor"),
        ("absent.safetensors", "no such file"),
        (3, "expected a path or a mapping"),
    ],
)
def test_weights_that_cannot_be_read_are_refused(model, given, cause):
    with pytest.raises(InputError, match=cause):
        compare_weights(model, given)


def test_diff_judges_the_arithmetic_on_the_ports_weights_and_fails_a_converters_bug(recorded):
    source = recorded("kimi-linear")
    port = {n: rounded(x, 4, -1) if x.ndim > 1 else x for n, x in source.state_dict().items()}

    def verdict(**options):
        backend = compare_weights(source, port)[0].float()
        dump = kimi_ref.trace(backend, input_ids=torch.arange(9)[None])
        return kimi_ref.diff(source, dump, diagnose=False, **options).verdict

    assert (verdict(), verdict(weights=port)) == ("fail", "pass")
    port["model.layers.0.self_attn.q_proj.weight"] = port[
        "model.layers.0.self_attn.q_proj.weight"
    ].T
    assert verdict(weights=port) == "fail"
