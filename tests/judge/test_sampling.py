import json
import re

import pytest
import torch
import torch.nn.functional as F

import kimi_ref
from benchmarks.detection.inputs import traffic_inputs
from kimi_ref import InputError, plant
from kimi_ref.cli import main
from kimi_ref.parity.arithmetic.wide_sums import widen_sums
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.parity.run.edits import change_arguments, change_output, replace_forward
from kimi_ref.parity.sampling import streaming
from tests.judge.runs import LAYER, ids, model, only


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that short runs cross several blocks."""
    monkeypatch.setattr(streaming, "BLOCK_VALUES", 1)
    monkeypatch.setattr(streaming, "LEAST_TOKENS", 50)


def packed(config):
    return {"input_ids": ids(120), "cu_seqlens": torch.tensor([0, 70, 70, 71, 120])}


def last_logits(config):
    steps, kept = torch.tensor([117, 1, 1, 1]), torch.tensor([3, -2, -1])
    return {"input_ids": ids(120), "step_lengths": steps, "logit_positions": kept}


@pytest.mark.parametrize(
    ("release", "precision", "taps", "inputs"),
    [
        ("kimi-k3.1", "float64", ["standard", "*.cache.*", "*embed_tokens"], probing_inputs),
        ("kimi-k3.1", "float64", "standard", traffic_inputs),
        ("kimi-linear", "float64", "all", packed),
        ("kimi-k2", "float32", ["*layers.?", "logits"], last_logits),
        ("kimi-k3", "bfloat16", "standard", last_logits),
    ],
)
def test_a_sampled_token_has_the_value_that_it_has_among_all(release, precision, taps, inputs):
    port = model(release, precision)
    dump = kimi_ref.trace(port, taps, **inputs(port.config))
    report = kimi_ref.diff(model(release), dump, sample=24)
    assert report.verdict == "pass" and report.part is None
    assert all(tap.status == "pass" for tap in report.taps)
    assert report.sampled[0] < 0.6 * report.sampled[1]


def test_a_short_run_is_not_sampled():
    dump = kimi_ref.trace(model("kimi-k2", "float32"), input_ids=ids(9))
    assert kimi_ref.diff(model("kimi-k2"), dump, sample=9).sampled is None


def test_a_sampled_failure_is_named_and_placed_among_all_the_tokens():
    port = plant(model("kimi-k2", "bfloat16"), "mla-softmax-scale", value=0.3)
    dump = kimi_ref.trace(port, ["*.0.input_layernorm", "*.0.self_attn"], input_ids=ids(100))
    report = kimi_ref.diff(model("kimi-k2"), dump, sample=16)
    assert report.diagnosis[0] == "mla-softmax-scale" and "of 100 tokens)" in str(report)
    assert "wrong tokens among those sampled: 31-32, " in report.pattern[0]


@pytest.mark.parametrize(
    ("module", "factor"),
    [("0.self_attn", 1.2), ("1.block_sparse_moe", 0), ("3.self_attn", torch.nan)],
)
def test_one_wrong_token_is_found_unless_only_mla_s_attention_shows_it(module, factor):
    port, gains = kimi_ref.load("kimi-linear-tiny", torch.bfloat16), torch.ones(150, 1)
    gains[77] = factor
    change_output(port.get_submodule(name := f"model.layers.{module}"), lambda x: (x * gains).to(x))
    dump = kimi_ref.trace(port, input_ids=ids(150))
    report = kimi_ref.diff(model("kimi-linear"), dump, sample=8, layers=module[0], diagnose=False)
    assert report.first_failure == name and report.pattern[name.count("3")].endswith("sampled: 77")


@pytest.mark.parametrize(("release", "layer"), [("kimi-k2", 0), ("kimi-k3", 3)])
def test_a_page_that_only_the_last_tokens_drop_is_named(monkeypatch, release, layer):
    monkeypatch.setattr(streaming, "LEAST_TOKENS", 512)
    port = kimi_ref.load(f"{release}-tiny", torch.bfloat16)
    late, page = torch.arange(700)[:, None] >= 600, torch.arange(700) // 64 == 3
    change_arguments(
        port.decoder.layers[layer].self_attn.core,
        visible=lambda visible: lambda rows: visible(rows) & ~(late & page)[rows],
    )
    taps = [f"*.{layer}.input_layernorm", f"*.{layer}.self_attn"]
    dump = kimi_ref.trace(port, taps, input_ids=ids(700))
    report = kimi_ref.diff(model(release), dump, sample=48, layers=[layer], diagnose=False)
    (gain,) = re.findall(r"the gain of keys 192-255 is (\S+)", "\n".join(report.pattern))
    assert abs(float(gain)) < 0.25


def test_sampling_is_refused_where_it_would_have_to_run_whole_layers():
    dump = kimi_ref.trace(model("kimi-k2", "float32"), input_ids=ids(40))
    with pytest.raises(InputError, match=r"Add the tap model\.layers\.2\.input_layernorm"):
        kimi_ref.diff(model("kimi-k2"), only(dump, "model.layers.2"), sample=8)
    with pytest.raises(InputError, match="sample: needs taps inside the layers"):
        kimi_ref.diff(model("kimi-k2"), only(dump, "logits"), sample=8)
    with pytest.raises(InputError, match="sample: expected a positive number"):
        kimi_ref.diff(model("kimi-k2"), dump, sample=0)


def test_a_recording_of_a_few_layers_is_judged_from_the_command_line(tmp_path, capsys):
    port, path = kimi_ref.load("kimi-k3-tiny", torch.bfloat16), tmp_path / "dump.safetensors"
    with kimi_ref.record(port, path, layers=[3]) as dump:
        port(ids(120))
    assert LAYER(3) + ".self_attn" in dump and "logits" not in dump
    assert not any(name.startswith((LAYER(1) + ".", LAYER(2) + ".")) for name in dump)
    assert (
        main(["diff", "kimi-k3-tiny", str(path), "--layers", "3", "--sample", "16", "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["sampled"][1] == 120 and {tap["status"] for tap in report["taps"]} == {"pass"}


LONG, LATE = 36_000, 32_768
FAULTS = {
    "honest": {},
    "a wrong scale": {"scale": 1.1},
    "a position that wraps": {"wrap": LATE},
    "a dropped page of keys": {"dropped": slice(LATE + 64, LATE + 128)},
}
EARLY = {}  # attention before the faults start, which is most of the work


def long_run(preset, dtype, scale=1.0, wrap=2**31, dropped=slice(0, 0)):
    """One MLA layer, whose faults start past token 32,768. Its attention is torch's own."""
    port = kimi_ref.load(preset, dtype, layers=[0])
    attention = port.decoder.layers[0].self_attn

    def core(q, k, v, scale_, visible):
        q, k, v, width = *(x.float().transpose(1, 2) for x in (q, k, v)), v.shape[-1]
        v, keys = F.pad(v, (0, k.shape[-1] - width)), torch.arange(LONG)
        mask = keys <= keys[LATE:, None]
        mask[:, dropped] = False
        attend = F.scaled_dot_product_attention
        if (preset, dtype) not in EARLY:
            early = (x[:, :, :LATE] for x in (q, k, v))
            EARLY[preset, dtype] = attend(*early, is_causal=True, scale=scale_)
        late = attend(q[:, :, LATE:], k, v, mask, scale=scale_ * scale)
        return torch.cat([EARLY[preset, dtype], late], dim=2)[..., :width].transpose(1, 2).to(dtype)

    replace_forward(attention.core, core)
    change_arguments(attention.table, positions=lambda positions: positions % wrap)
    widen_sums(port)
    return kimi_ref.trace(port, ["*.input_layernorm", "*.self_attn"], input_ids=ids(LONG))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("preset", "dtype"),
    # In the tiny model no token attends sharply, so bfloat16 hides a page even with no sampling.
    [("kimi-k2-tiny", torch.float32), ("kimi-k2-small", torch.bfloat16)],
    ids=["even attention in float32", "sharp attention in bfloat16"],
)
def test_faults_that_start_past_token_32_768(monkeypatch, preset, dtype, fault):
    monkeypatch.undo()
    dump = long_run(preset, dtype, **FAULTS[fault])
    report = kimi_ref.diff(kimi_ref.load(preset, layers=[0]), dump, sample=256, diagnose=False)
    print(report)
    assert report.first_failure == ("model.layers.0.self_attn" if FAULTS[fault] else None)
    assert report.verdict == ("fail" if FAULTS[fault] else "pass")
    if "dropped" in FAULTS[fault]:  # in the small model, it moves 5 tokens by over 5%
        assert any(f"the gain of keys {LATE + 64}-{LATE + 127}" in x for x in report.pattern)
    if FAULTS[fault]:
        assert int(re.search(r"first wrong at token (\d+)", report.pattern[0])[1]) >= LATE
