import re

import pytest
import torch
from safetensors.torch import save_file

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.port_weights.compare import compare_weights
from kimi_ref.parity.port_weights.folds import links
from kimi_ref.parity.port_weights.tensor import compare_tensor
from kimi_ref.presets import PRESETS
from kimi_ref.weights.formats import (
    FORMATS,
    decode_fp8,
    decode_int4,
    decode_mxfp4,
    encode_fp8,
    encode_int4,
    encode_mxfp4,
)
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.writing.shrink import shrink
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.weights.edits import K3_EXPERT, K3_LAYER, editing_tensors, stored
from tests.weights.quantisers import asymmetric, gptq, in_groups, nvfp4, rounded

ATTENTION, MOE = f"{K3_LAYER}self_attn.", f"{K3_LAYER}block_sparse_moe."
SQUARE, BIAS = "mm_projector.proj.0.weight", f"{MOE}gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def model():
    return kimi_ref.load(shrink(PRESETS["kimi-k3-tiny"], layers=2, experts=3, vision_layers=1))


@pytest.fixture(scope="module")
def weights(model):
    held = Held(model)
    return {name: held.read(name) for name, _ in weight_shapes(model.config)}


def fault_of(port, source):
    return compare_tensor([(port, source)]).fault


def activations(width):
    """Correlated, off centre, and uneven from channel to channel, so that GPTQ has work to do."""
    mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.7
    return ((torch.randn(300, width) @ mixing + 0.1) * torch.randn(width).mul(0.7).exp()).double()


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
    "int4 clipped": lambda x: in_groups(x, 4, clip=0.8),
    "int4 on a finer grid": lambda x: in_groups(x, 4, clip=7 / 7.5),
    "int4 affine": lambda x: affine(x.unflatten(1, (-1, 32))).flatten(1),
    "int4": lambda x: decode_int4(*encode_int4(x)),
    "mxfp4": lambda x: decode_mxfp4(*encode_mxfp4(x)),
    "nvfp4": lambda x: nvfp4(x).decoded(),
    "int3": lambda x: asymmetric(x, 3).decoded(),
    "int2": lambda x: asymmetric(x, 2).decoded(),
    "gptq": lambda x: gptq(x, activations(x.shape[1])),
    "gptq of 3 bits": lambda x: gptq(x, activations(x.shape[1]), bits=3),
}


def matrices():
    torch.manual_seed(0)
    normal, tailed = torch.randn(96, 256).double(), torch.distributions.StudentT(5.0)
    yield from (normal, normal[:1], normal[:3, :32], normal * torch.randn(96, 1).exp())
    yield from (tailed.sample((96, 256)).double(), normal * (1 + 9 * (torch.arange(256) == 7)))
    yield from (HONEST["mxfp4"](normal), HONEST["int4"](normal), normal * (normal[:, :1] > 0))


@pytest.mark.parametrize("kind", HONEST)
def test_honest_rounding_of_any_kind_of_matrix_is_no_fault(kind):
    assert {fault_of(HONEST[kind](source), source) for source in matrices()} == {None}


def test_rounding_of_real_k3_weights_is_no_fault(released):
    source = stored(released)["expected"].double()
    assert {fault_of(honest(source), source) for honest in HONEST.values()} == {None}


@pytest.mark.parametrize("gain", [0.95, 1.05, 1.15])
@pytest.mark.parametrize("kind", ["nvfp4", "int4 affine", "block fp8"])
def test_a_gain_smaller_than_the_rounding_is_found_and_measured(kind, gain):
    torch.manual_seed(0)
    normal, tailed = torch.randn(32, 96).double(), torch.distributions.StudentT(5.0)
    for source in normal, tailed.sample((32, 96)).double(), HONEST["block fp8"](normal):
        assert fault_of(gain * HONEST[kind](source), source).gain == pytest.approx(gain, abs=0.01)


def test_an_exact_repack_of_int4_with_its_zero_point_off_by_one_is_a_fault():
    torch.manual_seed(0)
    source = HONEST["int4"](torch.rand(32, 96).double() * 2 - 1)
    repacked = asymmetric(source)
    assert fault_of(repacked.decoded(), source) is None
    assert fault_of(repacked.decoded(zeros=repacked.zeros + 1), source).kind == "zero-point"


@pytest.mark.parametrize("kind", ["bfloat16", "int4", "gptq"])
@pytest.mark.parametrize("place", [(5,), (slice(None), 9), (slice(32, 64), slice(64, 96))])
def test_one_lost_row_column_or_tile_is_a_fault(kind, place):
    torch.manual_seed(0)
    source = torch.randn(96, 256).double()
    for damage in torch.zeros_like, torch.randn_like:
        assert fault_of(with_rows(place, damage)(HONEST[kind](source)), source)


def test_gptq_may_heap_its_corrections_on_a_few_columns():
    """A massive input channel, as trained models have, has its error passed to those like it."""
    torch.manual_seed(0)
    source, inputs = torch.randn(96, 256).double(), torch.randn(600, 256).double()
    inputs[0, [3, 250]] = torch.tensor([3000.0, 300.0]).double()
    port = gptq(source, inputs, damping=1e-4)
    assert (port - source).abs().max() > 0.35 * source.abs().max()
    assert fault_of(port, source) is None


def test_a_gain_is_found_under_gptq_which_does_not_round_to_nearest():
    torch.manual_seed(0)
    source = torch.randn(512, 256).double()
    port = gptq(source, torch.randn(4096, 256).double() + 0.3)
    assert fault_of(port, source) is None
    assert fault_of(1.05 * port, source).gain == pytest.approx(1.05, abs=0.01)


def test_a_tensor_is_judged_alike_whole_and_a_few_rows_at_a_time():
    torch.manual_seed(0)
    source = torch.randn(384, 256).double()
    honest = nvfp4(source).decoded()
    for port, note in (honest, None), (with_rows(slice(256, None), lambda x: x * 1.2)(honest), ""):
        whole = compare_tensor([(port, source)])
        pieces = compare_tensor(zip(port.split(128), source.split(128), strict=True))
        assert pieces.distance == pytest.approx(whole.distance)
        assert (pieces.fault is None) == (whole.fault is None) == (note is None)


def test_gate_and_up_sharing_one_nvfp4_global_scale_is_named():
    """Each was rounded under its own global scale, and an engine kept the larger for both."""
    source = kimi_ref.load(shrink(PRESETS["kimi-k2.5-tiny"], layers=2, experts=3, vision_layers=1))
    experts, port = source.decoder.layers[1].mlp.experts, {}
    for e, (gate, up) in enumerate(zip(experts.gate_proj, experts.up_proj, strict=True)):
        up *= 1.15 * gate.abs().max() / up.abs().max()
        for matrix, x in ("gate", gate), ("up", up):
            module = f"language_model.model.layers.1.mlp.experts.{e}.{matrix}_proj"
            port |= {f"{module}.{part}": y for part, y in FORMATS["nvfp4"].encode(x).items()}

    def report():
        backend = compare_weights(source, port)[0].float()
        dump = kimi_ref.trace(backend, input_ids=torch.arange(9)[None])
        return kimi_ref.diff(source, dump, weights=port, diagnose=False)

    assert report().verdict == "pass"
    gates = [name for name in port if name.endswith("gate_proj.weight_scale_2")]
    port |= {name: port[name.replace("gate_proj", "up_proj")] for name in gates}
    found = report()
    notes = {w["name"]: w["note"] for w in found.weights if w["suspect"]}
    assert found.verdict == "fail" and list(notes) == [n.removesuffix("_scale_2") for n in gates]
    assert all(re.match(r"the source times 1\.1[45].*share", note) for note in notes.values())


def folded(release, spread=0.4):
    """A model, and its weights with a scale folded into every link, as AWQ folds them."""
    torch.manual_seed(0)
    preset = PRESETS[release]
    text, vision = preset.config.text, preset.config.vision
    model = kimi_ref.load(shrink(preset, 4 if text.kda else 2, 3, vision and 1))
    held = Held(model)
    weights = {name: held.read(name) for name, _ in weight_shapes(model.config)}
    for link in links(model.config):
        readers = [weights[name] for name in link.readers if name in weights]
        if link.maker in weights and readers:
            scales = torch.randn(len(weights[link.maker][link.rows])).mul(spread).exp().double()
            for name in {link.maker, link.maker.removesuffix("weight") + "bias"} & weights.keys():
                weights[name][link.rows] /= scales.view(-1, *[1] * (weights[name].ndim - 1))
            for reader in readers:
                reader *= scales.repeat(reader.shape[1] // len(scales))
    return model, weights


def in_4_bits(weights, only=""):
    def stored_value(name, x):
        if x.ndim == 2 and only in name and x.shape[1] % 16 == 0 and len(x) > 16:
            return asymmetric(x, group=16).decoded()
        return x if name.endswith(("_bias", "A_log")) else x.bfloat16()

    return {name: stored_value(name, x) for name, x in weights.items()}


def suspects_of(model, port):
    return {r.name: r.note for r in compare_weights(model, port)[1] if r.suspect}


@pytest.mark.parametrize("release", ["kimi-vl-tiny", "kimi-linear-tiny", "kimi-k3.1-tiny"])
def test_folded_scales_keep_the_function_and_are_no_fault(release):
    model, port = folded(release)
    theirs, results = compare_weights(model, port)
    inputs = kimi_ref.probing_inputs(model.config)
    del inputs["step_lengths"]
    torch.testing.assert_close(theirs(**inputs).logits, model(**inputs).logits)
    assert not any(result.suspect for result in results)
    assert sum("folded" in (result.note or "") for result in results) > len(results) / 2
    assert suspects_of(model, in_4_bits(port)) == {}


@pytest.mark.parametrize(("spread", "only"), [(0.03, ""), (0.4, "up_proj"), (0.4, "down_proj")])
def test_faint_folds_and_folds_between_two_formats_are_no_fault(spread, only):
    model, port = folded("kimi-k2-tiny", spread)
    assert suspects_of(model, in_4_bits(port, only)) == {}


def test_half_of_a_fold_is_a_fault_and_a_fold_hides_no_other():
    (model, port), layer = folded("kimi-k2-tiny"), "model.layers.1."
    router, norm = f"{layer}mlp.gate.weight", f"{layer}self_attn.kv_a_layernorm.weight"
    gate, up = (f"{layer}mlp.experts.1.{matrix}_proj.weight" for matrix in ("gate", "up"))
    down, other = "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.gate_proj.weight"
    port = in_4_bits(port | {name: model.get_parameter(name) for name in (router, norm)})
    port |= {gate: port[up], up: port[gate], down: 1.1 * port[down], other: 1.05 * port[other]}
    notes = suspects_of(model, port)
    assert notes.pop(router).startswith("lacks the scales that were folded into")
    assert "columns have the wrong scales" in notes.pop(f"{layer}self_attn.kv_b_proj.weight")
    assert (notes.pop(gate), notes.pop(up)) == tuple(f"holds the source's {n}" for n in (up, gate))
    assert "times 1.1" in notes.pop(down) and "times 1.0" in notes.pop(other)
    assert list(notes) == [up.replace("up_proj", "down_proj")]  # whose maker no longer matches it


def test_a_scale_folded_through_k3s_capped_activation_changes_the_function(model, weights):
    up, down = (K3_EXPERT.replace("w1", matrix) for matrix in ("w3", "w2"))
    assert list(suspects_of(model, {up: weights[up] * 2, down: weights[down] / 2})) == [up, down]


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
    assert "wrongly scaled" in fault_of(port, source).note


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
        (K3_EXPERT, True, "nibble"),
        ("renamed", False, "not"),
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
