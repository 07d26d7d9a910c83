"""A difference is sound only if something explains it, and then it is."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import kimi_ref
from kimi_ref import InputError
from kimi_ref.presets import PRESETS
from kimi_ref.weights.formats import FORMATS, decode_int4, decode_mxfp4
from kimi_ref.weights.formats.mxfp4 import encode_mxfp4
from kimi_ref.weights.formats.packed_int import encode_int4
from kimi_ref.weights.loading.held import Held
from kimi_ref.weights.names import weight_shapes
from kimi_ref.weights.writing.shrink import shrink
from tests.weights.edits import edit_json, editing_tensors
from tests.weights.quantisers import asymmetric, in_groups, nvfp4

KDA, MOE = "model.layers.0.self_attn.", "model.layers.1.block_sparse_moe."
MATRIX = f"{KDA}o_proj.weight"


def weights_of(model):
    return {name: Held(model).read(name) for name, _ in weight_shapes(model.config)}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def with_adapter(x, size=0.03):
    update = noise(len(x), 4) @ noise(4, x.shape[1], seed=1)
    return x + update * size * x.norm() / update.norm()


def swapped(x, first=1, second=2):
    order = torch.arange(len(x))
    order[[first, second]] = order[[second, first]]
    return x[order]


def stored(kind, name, x):
    return {name.removesuffix("weight") + part: y for part, y in kind.encode(x).items()}


@pytest.fixture(scope="module")
def model(cases):
    return kimi_ref.load(cases / "trained-linear")


@pytest.fixture(scope="module")
def weights(model):
    return weights_of(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "change", "kinds"),
    [
        (MATRIX, lambda x: x * (1 + 0.035 * noise(*x.shape)), "unexplained"),
        (MATRIX, lambda x: x + 0.005 * x.std() * noise(*x.shape), "unexplained"),
        (MATRIX, lambda x: x * (x.abs() > x.abs().quantile(0.3)), "zeroed"),
        (MATRIX, with_adapter, "low-rank"),
        (
            "model.norm.weight",
            lambda x: x * (1 + 0.19 * noise(*x.shape).sign()),
            "unrelated strays",
        ),
        ("model.norm.weight", lambda x: x * (1 + 0.01 * noise(*x.shape)), "unexplained"),
        (f"{KDA}dt_bias", lambda x: x * (1 + 0.25 * noise(*x.shape).sign()), "unrelated strays"),
        (f"{KDA}A_log", swapped, "permuted"),
        ("model.embed_tokens.weight", lambda x: swapped(x, 200, 201), "permuted strays"),
        ("model.embed_tokens.weight", lambda x: swapped(x, 101, 97), "permuted strays"),
    ],
)
def test_a_change_to_plain_floats_is_not_sound(model, weights, name, change, kinds, dtype):
    found = kimi_ref.compare(model, {name: change(weights[name]).to(dtype)})
    (finding,) = found.findings
    assert finding.kind in kinds.split(), found
    assert found.verdict == ("inconclusive" if kinds == "unexplained" else "suspect")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_cast_is_sound(dtype):
    source = kimi_ref.load("kimi-k2-tiny")  # in FP8, so that no type holds its values
    port = {
        n: x.float() if "correction" in n else x.to(dtype) for n, x in weights_of(source).items()
    }
    assert kimi_ref.compare(source, port).verdict == "sound"


def test_hidden_levels_are_inconclusive_under_diff_too(model, weights):
    scales = noise(weights[MATRIX].shape[1]).mul(0.3).exp()
    port = {MATRIX: in_groups(weights[MATRIX] * scales, 4, 12) / scales}
    assert kimi_ref.compare(model, port).verdict == "inconclusive"
    dump = kimi_ref.trace(kimi_ref.compare_weights(model, port)[0], input_ids=torch.arange(9)[None])
    report = kimi_ref.diff(model, dump, weights=port)
    assert report.verdict == "inconclusive" and MATRIX in report.summary()


def test_a_merge_that_was_lost_in_requantising_is_named():
    source = kimi_ref.load(shrink(PRESETS["kimi-k2-tiny"], layers=1))
    weight = source.get_parameter(name := "model.layers.0.mlp.up_proj.weight")
    base = decode_int4(*encode_int4(noise(*weight.shape)))
    weight.copy_(with_adapter(base).bfloat16())
    (finding,) = kimi_ref.compare(source, stored(FORMATS["int4"], name, base)).findings
    assert finding.kind == "low-rank" and "rank about 4" in finding.note


def test_a_live_adapter_is_named_unless_it_is_zero(model, weights):
    port = {f"base_model.model.{name}": x for name, x in weights.items() if name != MATRIX}
    module = f"base_model.model.{KDA}o_proj."
    rows, columns = weights[MATRIX].shape
    port[f"{module}base_layer.weight"] = weights[MATRIX]
    port[f"{module}lora_A.default.weight"] = noise(8, columns)
    port[up := f"{module}lora_B.default.weight"] = torch.zeros(rows, 8)
    found = kimi_ref.compare(model, port)
    assert (found.verdict, found.absent) == ("sound", ())
    (finding,) = kimi_ref.compare(model, port | {up: noise(rows, 8)}).findings
    assert (finding.kind, finding.patterns) == ("adapter", (MATRIX,)) and "rank 8" in finding.note


@pytest.mark.parametrize("seed", range(12))
def test_a_gain_of_5_percent_from_mxfp4_to_nvfp4_is_found(seed):
    source = kimi_ref.load(shrink(PRESETS["kimi-k2-tiny"], layers=1))
    weight = source.get_parameter(name := "model.layers.0.mlp.up_proj.weight")
    weight.copy_(decode_mxfp4(*encode_mxfp4(noise(*weight.shape, seed=seed) * (1 + seed / 12))))
    parts, scale = stored(FORMATS["nvfp4"], name, weight), f"{name}_scale_2"
    assert kimi_ref.compare(source, parts).verdict == "sound"
    for gain in 0.95, 1.05:
        (finding,) = kimi_ref.compare(source, parts | {scale: gain * parts[scale]}).findings
        assert finding.kind == "gain"
    for larger in 4 / 3, 1.5, 2, 3:  # a global scale that is shared with another matrix
        shared = nvfp4(torch.cat([weight, larger * weight])).decoded()[: len(weight)]
        assert kimi_ref.compare(source, {name: shared}).verdict == "sound"


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["kimi-k2-small", "kimi-k3-small"])
@pytest.mark.parametrize("how", ["fp8 by tensor", "3 bits"])
def test_honest_requantising_shows_no_region_and_no_fold(release, how):
    source, port = kimi_ref.load(release), {}
    by_tensor = replace(FORMATS["fp8"], block=(None, None), layout="compressed-tensors")
    for name, x in weights_of(source).items():
        if x.ndim != 2 or x.shape[1] % 32 or len(x) < 32:
            port[name] = x
        else:
            port |= (
                {name: asymmetric(x, 3).decoded()}
                if how == "3 bits"
                else stored(by_tensor, name, x)
            )
    found = kimi_ref.compare(source, port)
    assert (found.verdict, found.folded) == ("sound", ()), found


def renumbered(weights, kept, moe=MOE, but=""):
    port = {name: x for name, x in weights.items() if not name.startswith(f"{moe}experts.")}
    port |= {n: x[kept] for n, x in weights.items() if n.startswith(f"{moe}gate.") and but != n}
    for new, old in enumerate(kept):
        for matrix in "w1", "w2", "w3":
            port[f"{moe}experts.{new}.{matrix}.weight"] = weights[
                f"{moe}experts.{old}.{matrix}.weight"
            ]
    return port


def in_4_bits(weights):
    fits = {name for name in weights if ".experts." in name or ".mlp." in name}
    return {n: asymmetric(x, group=8).decoded() if n in fits else x for n, x in weights.items()}


def test_permuted_experts_and_neurons_keep_the_function_and_are_sound(model, weights):
    port = renumbered(weights, torch.arange(model.config.text.moe.experts).roll(3).tolist())
    for mlp, names in {
        "model.layers.0.mlp.": "gate_proj up_proj down_proj",
        f"{MOE}experts.2.": "w1 w3 w2",
    }.items():
        *rows, down = (f"{mlp}{name}.weight" for name in names.split())
        order = noise(len(port[rows[0]])).argsort()
        port |= {name: port[name][order] for name in rows} | {down: port[down][:, order]}
    ids = torch.arange(40, 60)[None]
    theirs = kimi_ref.compare_weights(model, port)[0]
    torch.testing.assert_close(theirs(ids).logits, model(ids).logits)
    for given in port, in_4_bits(port):
        found = kimi_ref.compare(model, given)
        assert found.verdict == "sound" and down in found.reordered, found
    assert (
        kimi_ref.diff(model, kimi_ref.trace(theirs, input_ids=ids), weights=port).verdict == "pass"
    )

    bias = f"{MOE}gate.e_score_correction_bias"
    for name in (bias, f"{MOE}gate.weight", "model.layers.0.mlp.down_proj.weight"):
        assert kimi_ref.compare(model, port | {name: weights[name]}).verdict == "suspect", name


@pytest.fixture
def pruned(model, tmp_path):
    kimi_ref.write_checkpoint(model, tmp_path / "pruned")
    experts = model.config.text.moe.experts
    kept = {
        n: [e for e in range(experts) if e not in (n, n + 3)] for n in model.config.text.moe_layers
    }
    with editing_tensors(tmp_path / "pruned") as tensors:
        for n, numbers in kept.items():
            port = renumbered(tensors, numbers, f"model.layers.{n}.block_sparse_moe.")
            tensors.clear()
            tensors.update(port)
    edit_json(tmp_path / "pruned/config.json", {"num_experts": experts - 2})
    return tmp_path / "pruned"


def test_a_pruned_model_is_matched_and_says_what_it_lacks(model, pruned):
    found = kimi_ref.compare(model, pruned, {"input_ids": torch.arange(40, 60)[None]})
    assert found.verdict == "sound" and found.removed[MOE[:-1]] == (1, 4), found
    assert "experts were removed" in str(found).splitlines()[0] and found.cost.other.kl > 0
    with pytest.raises(InputError, match="has fewer experts"):
        kimi_ref.compare_weights(model, pruned)


@pytest.mark.parametrize(
    "name", ["gate.e_score_correction_bias", "gate.weight", "experts.1.w2.weight"]
)
def test_a_pruning_that_keeps_the_wrong_rows_or_expert_is_suspect(model, weights, pruned, name):
    with editing_tensors(pruned) as tensors:
        tensors[MOE + name] = weights[MOE + name][: len(tensors[MOE + name])].to(
            tensors[MOE + name]
        )
    found = kimi_ref.compare(model, pruned)
    assert found.verdict == "suspect"
    assert all(x.startswith(MOE) for finding in found.findings for x in finding.patterns)


def test_a_module_that_fsdp2_has_sharded_is_compared(model, tmp_path):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    module = nn.Module()
    module.lm_head = nn.Linear(*model.lm_head.weight.T.shape, bias=False)
    module.lm_head.weight.data = model.lm_head.weight.float()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(module)
        assert kimi_ref.compare(model, module).verdict == "sound"
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["int4", "nvfp4", "int8"])
def test_the_cheap_test_of_a_large_matrix_lets_no_fault_through(kind, monkeypatch):
    preset = shrink(PRESETS["kimi-k2-tiny"], layers=1)
    text = replace(preset.config.text, width=512, dense_width=512)
    source = kimi_ref.load(replace(preset, config=replace(preset.config, text=text)))
    weight = source.get_parameter(name := "model.layers.0.mlp.gate_proj.weight")
    weight.copy_(noise(512, 512))

    def found(place, gain, large):
        monkeypatch.setattr("kimi_ref.parity.port_weights.compare._LARGE", large)
        changed = weight.clone()
        changed[place] *= gain
        (judged,) = kimi_ref.compare(source, stored(FORMATS[kind], name, changed)).weights
        return judged.fault and judged.fault.kind, judged.distance

    tile, column = (slice(256, 384), slice(128, 256)), (slice(64, None), 7)
    for place, gain in [(0, 1), (400, 1.3), (400, 0), (tile, 1.1), (column, 1.5), ((500, 9), 40)]:
        quick, full = (found(place, gain, large) for large in (1, 2**30))
        assert quick[0] == full[0] and quick[1] == pytest.approx(full[1], rel=1e-4)
        assert (quick[0] is None) == (gain == 1), (place, gain)
