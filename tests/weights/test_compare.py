"""`compare`: planted converter bugs in every format, the cost of new weights, and the command."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import kimi_ref
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.port_weights.folds import links
from kimi_ref.presets import PRESETS
from kimi_ref.weights.formats import FORMATS
from kimi_ref.weights.writing.shrink import shrink
from tests.weights.edits import edit_json, editing_tensors
from tests.weights.quantisers import asymmetric, gptq, in_groups, rounded

GATE, UP = (f"model.layers.0.mlp.{matrix}_proj." for matrix in ("gate", "up"))
MAKERS = Path(__file__).parent / "makers"
IDS = torch.arange(3, 43)[None]


@pytest.fixture(scope="module")
def wide():
    """One layer whose MLP spans several blocks of any format, each of a size of its own."""
    preset = shrink(PRESETS["kimi-k2-tiny"], layers=1)
    text = replace(preset.config.text, width=256, dense_width=256)
    model = kimi_ref.load(replace(preset, config=replace(preset.config, text=text)))
    torch.manual_seed(0)
    sizes = torch.tensor([[1.0, 1.4], [0.7, 1.1]]).kron(torch.ones(128, 128))
    for name, size in (GATE, 0.02), (UP, 0.03):
        model.get_parameter(f"{name}weight").copy_(torch.randn(256, 256) * sizes * size)
    return model


def swizzled(scales):
    """Tiles of 128 rows are interleaved in fours, as Blackwell's kernels want their scales."""
    return scales.flatten().view(-1, 4, scales.numel() // 8).transpose(1, 2).reshape(scales.shape)


def planted_bugs(kind, gate, up):
    """Each bug that this format can have, as its kind and the tensors of the gate that change."""
    codes = next(part for part in ("qweight", "weight_packed", "weight") if part in gate)
    scales = gate[kind.scale_part]
    yield "gate-and-up-swapped", up
    if kind.bits == 4:
        packed = gate[codes].contiguous().view(torch.uint8)
        yield "nibble-order", {codes: (packed << 4 | packed >> 4).view(gate[codes].dtype)}
    if scales.ndim == 2 and min(scales.shape) > 1:
        yield "scale-grid", {kind.scale_part: scales.T.reshape(scales.shape)}
        yield "scale-grid", {kind.scale_part: scales.T}
    if scales.numel() > 256:
        yield "scale-grid", {kind.scale_part: swizzled(scales)}
    overall = getattr(kind, "global_part", kind.scale_part)
    if gate[overall].numel() == 1:
        yield "shared-scale", {overall: up[overall]}
    if gate[overall].is_floating_point():
        yield "inverted-scale", {overall: 1 / gate[overall]}
        yield "gain", {overall: 1.05 * gate[overall]}
    for part in gate.keys() & {"qzeros", "weight_zero_point"}:
        yield "zero-point", {part: gate[part] + (0x11111111 if kind.bits == 4 else 1)}
    if "biases" in gate:
        yield "zero-point", {"biases": gate["biases"] + scales}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_sound_and_each_bug_in_it_is_named(wide, name):
    kind = FORMATS[name]
    gate, up = (kind.encode(wide.get_parameter(f"{module}weight")) for module in (GATE, UP))

    def compared(changes):
        return kimi_ref.compare(wide, {GATE + part: x for part, x in (gate | changes).items()})

    honest = compared({})
    (summary,) = honest.formats
    assert (honest.verdict, summary.format) == ("sound", kind.name)
    assert summary.median == pytest.approx(summary.expected, rel=0.35)
    bugs = list(planted_bugs(kind, gate, up))
    found = [[finding.kind for finding in compared(changes).findings] for _, changes in bugs]
    assert found == [[bug] for bug, _ in bugs]


@pytest.mark.parametrize("name", sorted(p.parent.name for p in MAKERS.glob("*/decoded.json")))
def test_what_each_formats_own_package_wrote_is_sound(name):
    found = kimi_ref.compare(kimi_ref.load(MAKERS / "source"), MAKERS / name)
    assert (found.verdict, found.absent, found.foreign) == ("sound", (), ()), found
    assert found.formats[0].median > 0.004


def test_a_tensor_is_held_to_what_its_own_format_should_cost(wide):
    coarse = asymmetric(wide.get_parameter(f"{GATE}weight")).decoded()
    assert kimi_ref.compare(wide, {f"{GATE}weight": coarse}).verdict == "sound"
    stored = {GATE + part: x for part, x in FORMATS["int8"].encode(coarse).items()}
    (finding,) = kimi_ref.compare(wide, stored).findings
    assert finding.kind == "too-far" and "INT8 should cost" in finding.note


@pytest.fixture(scope="module")
def model():
    return kimi_ref.load(shrink(PRESETS["kimi-k3-tiny"], layers=3, experts=3, vision_layers=1))


def costs(comparison):
    return {stage.stage: stage for stage in comparison.cost.stages}


def test_only_the_stages_whose_weights_changed_cost_anything(model):
    layer, block = "language_model.model.layers.", "vision_tower.encoder.blocks.0."
    changed = {
        f"{block}mlp.fc0.weight": f"{block}mlp",
        f"{layer}0.self_attn.v_proj.weight": f"{layer}0.self_attn",
        f"{layer}1.block_sparse_moe.routed_expert_up_proj.weight": f"{layer}1.block_sparse_moe",
    }
    port = {name: rounded(model.get_parameter(name), 4, 1) for name in changed}
    inputs = kimi_ref.probing_inputs(model.config)
    stages = costs(kimi_ref.compare(model, port, inputs))
    assert [name for name, stage in stages.items() if stage.added] == list(changed.values())
    assert all(
        1e-4 < stage.bfloat16 < 0.5 for name, stage in stages.items() if "embed_" not in name
    )


def test_the_figures_are_those_of_running_both_models(model):
    name, tap = (f"language_model.model.layers.0.{x}" for x in ("mlp.up_proj.weight", "mlp"))
    port = {name: rounded(model.get_parameter(name), 3, 1)}
    theirs, cost = (
        kimi_ref.compare_weights(model, port)[0],
        kimi_ref.compare(model, port, {"input_ids": IDS}),
    )
    ours, other = (kimi_ref.trace(m, input_ids=IDS) for m in (model, theirs))
    shares = (other[tap] - ours[tap]).norm(dim=-1) / ours[tap].norm(dim=-1)
    assert costs(cost)[tap].error == pytest.approx(float(shares.square().mean().sqrt()))
    plain = kimi_ref.load(shrink(PRESETS["kimi-k3-tiny"], 3, 3, 1), torch.bfloat16)(IDS).logits
    for drift, logits in (cost.cost.other, other["logits"]), (cost.cost.bfloat16, plain.double()):
        p, q = (torch.distributions.Categorical(logits=x) for x in (ours["logits"], logits))
        assert drift.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()))
        assert drift.top1 == pytest.approx(float((p.mode == q.mode).double().mean()))


def test_padding_costs_nothing_and_some_layers_cost_what_they_do_in_the_whole(model):
    port = {
        n: rounded(x, 4, 1) for n, x in model.state_dict().items() if n.endswith("o_proj.weight")
    }
    whole = kimi_ref.compare(model, port, {"input_ids": IDS})
    ids, mask = (torch.nn.functional.pad(x, (5, 0)) for x in (IDS, torch.ones_like(IDS)))
    padded = kimi_ref.compare(model, port, {"input_ids": ids, "attention_mask": mask})
    assert padded.cost.tokens == 40 and padded.cost.other == pytest.approx(whole.cost.other)
    part = kimi_ref.compare(model, port, {"input_ids": IDS}, layers="2")
    assert len(part.weights) == 1 and part.cost.other is None
    assert list(part.cost.stages) == [s for s in whole.cost.stages if ".layers.2." in s.stage]
    with pytest.raises(InputError, match="needs input_ids"):
        kimi_ref.compare(model, port, {})


@pytest.fixture(scope="module")
def trained():
    """SmolLM2's first layers, the last of which makes its massive activations, and a passage."""
    pytest.importorskip("huggingface_hub")
    from benchmarks.detection.trained import TOKENS, assembled, smollm2

    return assembled(*smollm2(range(3))), torch.arange(TOKENS)[None]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 3])
def test_gptq_and_awq_on_trained_weights_and_real_activations_are_sound(trained, bits):
    (model, ids), weights = trained, {n: x.clone() for n, x in trained[0].state_dict().items()}
    taps = kimi_ref.trace(model, "*_proj*.input", input_ids=ids)
    read = {n.replace(".input", ".weight"): x[0] for n, x in taps.items() if n.endswith(".input")}
    found = kimi_ref.compare(model, {n: gptq(weights[n], x, bits, 64) for n, x in read.items()})
    assert found.verdict == "sound", found
    # AWQ also clips, but not where that would shrink a whole matrix: here kv_b is an identity.
    for link in links(model.config):
        if link.maker in weights and (readers := [name for name in link.readers if name in read]):
            scales, maker = read[readers[0]].abs().mean(0).sqrt(), weights[link.maker]
            maker[link.rows] /= scales.view(-1, *[1] * (maker.ndim - 1))
            weights |= {name: weights[name] * scales for name in readers}
    found = kimi_ref.compare(
        model,
        weights | {n: in_groups(weights[n], bits, 64, 1 if "kv_b" in n else 0.9) for n in read},
    )
    assert found.verdict == "sound" and len(found.folded) == 30, found


@pytest.mark.slow
def test_trained_weights_rank_8_4_and_3_bits_in_order_and_none_is_suspect(trained):
    from benchmarks.conversions import in_integers

    (model, ids), drifts, errors = trained, [], []
    for bits in 8, 4, 3:
        found = kimi_ref.compare(model, in_integers(model, bits), {"input_ids": ids})
        assert found.verdict == "sound", found
        drifts.append(found.cost.other.kl)
        errors.append(torch.tensor([s.added for s in found.cost.stages if ".layers." in s.stage]))
    assert drifts == sorted(drifts) and (torch.stack(errors).diff(dim=0) > 0).all()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare") / "source"
    kimi_ref.write_checkpoint(kimi_ref.load(shrink(PRESETS["kimi-k2-tiny"], 3, 4)), folder)
    return folder


@pytest.fixture
def copy(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def run(capsys, *words):
    status = main(["compare", *map(str, words)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_the_command_groups_its_findings_and_keeps_to_a_part(written, copy, capsys):
    status, text = run(capsys, written, copy)
    assert status == 0 and text.startswith("SOUND")
    with editing_tensors(copy) as tensors:
        for name in tensors:
            if ".experts." in name and name.endswith("down_proj.weight_scale_inv"):
                tensors[name] = 1 / tensors[name]
    status, text = run(capsys, written, copy)
    assert status == 1 and text.startswith("SUSPECT: 8 of") and len(text.splitlines()) < 16
    (finding,) = json.loads(run(capsys, written, copy, "--json")[1])["findings"]
    assert (finding["kind"], finding["tensors"]) == ("inverted-scale", 8)
    assert finding["patterns"] == ["model.layers.{1-2}.mlp.experts.{0-3}.down_proj.weight"]
    assert run(capsys, written, copy, "--layers", "0")[0] == 0
    status, text = run(capsys, written, copy, "--layers", "2", "--ids", "1,2,3", "--json")
    assert status == 1 and len(json.loads(text)["cost"]["stages"]) == 2


def test_a_changed_config_or_an_unquantised_drift_is_not_sound(written, copy, capsys):
    edit_json(copy / "config.json", {"rope_theta": 10000.0})
    status, text = run(capsys, written, copy)
    assert status == 1 and "theta is 10000.0, but the source's is 50000.0" in text
    shutil.copy(written / "config.json", copy)
    with editing_tensors(copy) as tensors:  # as after fine-tuning
        head = tensors["lm_head.weight"]
        head += 0.1 * head.std() * torch.randn(head.shape, generator=torch.manual_seed(0))
    status, text = run(capsys, written, copy)
    assert status == 3 and text.startswith("INCONCLUSIVE") and "lm_head.weight" in text


def test_the_page_draws_the_stages_and_escapes_what_a_file_names(written, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    name, page = "model.norm.weight", tmp_path / "page.html"
    tensors = {name: kimi_ref.load(written).get_parameter(name), "<script>": torch.zeros(1)}
    save_file(tensors, some := tmp_path / "some.safetensors")
    status, text = run(capsys, written, some, "--ids", "1,2,3", "--html", page)
    assert status == 0 and "KL divergence 0.00e+00" in text and "were not compared" in text
    html = page.read_text()
    assert "<img" in html and "&lt;script&gt;" in html and "<script>" not in html


@pytest.mark.parity
def test_gguf_is_compared_without_its_engine(tmp_path, capsys):
    pytest.importorskip("gguf")
    release, folder = "kimi-linear-tiny", tmp_path / "gguf"
    assert main(["synth", release, str(folder), "--for", "llamacpp"]) == 0
    assert run(capsys, release, folder, "--layers", "1")[0] == 0
    assert run(capsys, release, next(folder.glob("*.gguf")), "--layers", "1", "--seed", "1")[0] == 1


def test_bad_input_is_neither_sound_nor_suspect(written, copy, capsys):
    assert run(capsys, written, copy / "absent")[0] == 2
    assert run(capsys, written, copy, "--ids", "99999")[0] == 2
    assert run(capsys, written, copy, "--html", copy / "config.json")[0] == 2
    with editing_tensors(copy) as tensors:
        tensors[f"{UP}pre_quant_scale"] = torch.ones(160)
    status, text = run(capsys, written, copy)
    assert status == 2 and "pre_quant_scale" in text
    assert run(capsys, written, copy, "--layers", "1")[0] == 0


def test_a_large_weight_is_passed_quickly_only_if_every_value_is_the_source_s(wide, monkeypatch):
    monkeypatch.setattr("kimi_ref.weights.loading.held._BLOCK_WEIGHTS", 1)
    monkeypatch.setattr("kimi_ref.parity.port_weights.overlay._CACHED", 1)
    name = f"{GATE}weight"
    same = wide.get_parameter(name).clone()
    assert kimi_ref.compare(wide, {name: same}).weights[0].result() == (name, 0, False, None)
    for value, kind in (0.5, "strays"), (torch.nan, "not-finite"):
        same[-1, -1] = value
        assert kimi_ref.compare(wide, {name: same}).weights[0].fault.kind == kind
    both = kimi_ref.load(replace(PRESETS["kimi-k2-tiny"], config=wide.config))
    both.get_parameter(name)[-1, -1] = torch.inf
    port = {name: both.get_parameter(name).clone()}
    assert kimi_ref.compare(both, port).weights[0].fault.kind == "not-finite"
