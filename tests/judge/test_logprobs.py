"""A verdict from outputs alone."""

import re

import pytest
import torch

import kimi_ref
from benchmarks import real_k3
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.run.copies import copy_of
from kimi_ref.parity.run.edits import change_arguments, change_output
from tests.judge.runs import ids, model

TOP = ["top_ids", "top_logprobs"]
PROMPTS = {"input_ids": ids(96, batch=4)}
STEPS = PROMPTS | {"step_lengths": torch.tensor([72] + [1] * 24)}


def scores(port, taps=TOP, inputs=PROMPTS):
    dump = kimi_ref.trace(port, taps, **inputs)
    return {name: x[..., :5] if name in TOP else x for name, x in dump.items()}


def port(mistake=None, precision="bfloat16", release="kimi-k2", **where):
    plain = model(release, precision)
    return kimi_ref.plant(plain, mistake, **where) if mistake else copy_of(plain)


def judged(dump, release="kimi-k2", **options):
    return kimi_ref.diff(model(release), dump, **options)


@pytest.mark.parametrize("taps", [TOP, ["logprobs"], ["logits"], [*TOP, "logprobs"]], ids=str)
def test_an_honest_port_passes_and_a_mistake_is_named(taps):
    report = judged(scores(port(), taps), precision="bfloat16")
    assert (report.verdict, report.part) == ("pass", None)
    assert re.search(r"median of 3\d\d tokens by .*; \d+ tokens by", report.summary())
    report = judged(scores(port("mla-rope-split-halves"), taps), precision="bfloat16")
    assert (report.verdict, report.diagnosis) == ("fail", ["mla-rope-split-halves"])


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
def test_the_precision_is_read_off_the_gaps_between_log_probabilities(precision):
    report = judged(scores(port(precision=precision)))
    assert (report.verdict, report.precision) == ("pass", {"text": precision})


def test_a_small_fault_is_not_passed_as_bfloat16s_round_off():
    dump = scores(port("logits-scale", "float32", value=1.002))
    assert "--precision" in judged(dump).doubt
    assert judged(dump, precision="float32").diagnosis == ["logits-scale"]


def test_a_mistake_in_one_layer_is_placed_there():
    report = judged(scores(port("shared-experts-dropped", at="model.layers.2")))
    assert report.diagnosis[0] == "shared-experts-dropped"
    assert "only in model.layers.2" in report.explanations[0].fix


def test_the_larger_of_two_mistakes_is_named_and_said_not_to_be_all():
    both = kimi_ref.plant(port("shared-experts-dropped"), "logits-scale", value=1.03)
    found = judged(scores(both), precision="bfloat16").explanations[0]
    assert found.name == "shared-experts-dropped" and "A smaller fault remains" in found.fix


def test_a_fault_in_decoding_is_placed_there_and_gets_taps_in_place_of_a_name():
    faulty = port()
    for layer in faulty.decoder.layers:
        change_output(layer.self_attn, lambda x: x * (1.3 if x.shape[1] == 1 else 1))
    report = judged(scores(faulty, inputs=STEPS))
    assert (report.verdict, report.diagnosis) == ("fail", [])
    assert report.pattern[0] == "wrong in the decode steps; not in the prefill"
    assert "model.layers.0.self_attn" in report.taps_to_add and "Add taps" in report.summary()


def test_a_few_destroyed_tokens_fail_though_no_median_moves():
    dump = scores(port())
    dump["top_ids"][:, 3::8] = dump["top_ids"][:, 2::8]
    report = judged(dump, diagnose=False)
    assert report.verdict == "fail" and "far" in report.taps[0].worst.test


def test_a_list_that_passes_over_the_likeliest_token_fails():
    dump = kimi_ref.trace(port(), TOP, **PROMPTS)
    later = {name: x[..., 1:6] if name in TOP else x for name, x in dump.items()}
    assert judged(later, diagnose=False).verdict == "fail"


def test_too_few_tokens_are_inconclusive_with_the_number_that_passes():
    def of(count):
        return judged(scores(port(), inputs={"input_ids": ids(count)}), precision="bfloat16")

    assert (report := of(24)).verdict == "inconclusive"
    assert of(2 * int(re.search(r"need (\d+) tokens", report.doubt)[1])).verdict == "pass"


def test_one_request_many_times_is_still_too_few_tokens():
    dump = scores(port(), inputs={"input_ids": ids(12).expand(40, -1)})
    assert judged(dump, precision="bfloat16").verdict == "inconclusive"


def test_a_tap_before_the_head_anchors_each_token():
    dump = scores(port(), [*TOP, "logprobs", "standard"], {"input_ids": ids(6)})
    del dump["logits"]
    assert judged(dump).verdict == "pass"
    dump["logprobs"][0, 2] += 0.3
    assert judged(dump, diagnose=False).first_failure == "top_logprobs"


def test_routes_that_are_given_are_followed_and_judged():
    dump = scores(port(), [*TOP, "*.topk_idx"])
    routes = [dump.pop(name) for name in list(dump) if name.endswith("topk_idx")]
    dense = torch.zeros_like(routes[0])
    free = judged(dump)
    for given in (routes, [dense, *routes]):
        followed = judged(dump | {"routed_experts": torch.stack(given, 1)})
        assert followed.verdict == "pass" and followed.flips
        assert max(followed.tokens[0].errors) < max(free.tokens[0].errors) / 3
    wrong = scores(port("router-bias-dropped"), [*TOP, "*.topk_idx"])
    assert judged(wrong).diagnosis == ["router-bias-dropped"]


def test_scores_may_cover_only_some_positions():
    whole = scores(port(), [*TOP, "logprobs"])
    holes = {name: x.clone() for name, x in whole.items()}
    holes["top_ids"][:, :30], holes["logprobs"][:, :30] = -1, torch.nan
    kept = {"logit_positions": torch.arange(30, 96)}
    reports = [judged(x) for x in (holes, scores(port(), [*TOP, "logprobs"], PROMPTS | kept))]
    assert [(x.verdict, x.taps[0].rows) for x in reports] == [("pass", 4 * 66)] * 2
    shifted = PROMPTS | {"logprobs": whole["logprobs"][:, :-1]}  # as trainers log them
    assert judged(shifted, precision="bfloat16").verdict == "pass"
    late = PROMPTS | {"logprobs": whole["logprobs"].roll(1, 1)}
    assert judged(late, precision="bfloat16", diagnose=False).verdict == "fail"


@pytest.mark.parametrize("name", ["top_logprobs", "logprobs"])
def test_one_nan_fails(name):
    dump = scores(port(), [*TOP, "logprobs"])
    dump[name][1, 40] = torch.nan
    report = judged(dump, precision="bfloat16")
    assert report.verdict == "fail" and report.pattern[0].startswith("NaN or infinity in 1 tokens")


def test_scores_that_cannot_be_read_are_refused():
    dump = scores(port())
    for bad, message in [
        ({"top_ids": None}, "needs top_ids"),
        ({"top_ids": dump["top_ids"] + 999}, "expected ids below"),
        ({"top_ids": dump["top_ids"] * 0 - 1}, "covers no token"),
        ({"top_ids": dump["top_ids"][..., :1].expand(-1, -1, 5)}, "twice"),
    ]:
        with pytest.raises(InputError, match=message):
            judged(dump | bad)


def test_a_fault_after_a_picture_is_placed_there():
    faulty, inputs = port(release="kimi-k2.5"), {"input_ids": ids(96, batch=4)}
    change_arguments(faulty.merge, features=lambda x: x.flip(1))
    inputs["input_ids"][0, 4:28] = faulty.config.media_token_id
    inputs |= {"grid_thws": torch.tensor([[1, 8, 12]]), "pixel_values": torch.ones(96, 3, 14, 14)}
    report = judged(scores(faulty, inputs=inputs), "kimi-k2.5", diagnose=False)
    assert any(line.startswith("wrong in tokens after media") for line in report.pattern)


def test_llamacpps_base_file_is_written_and_judged(tmp_path, capsys):
    words = ["run", "kimi-k2-tiny", "--ids", *map(str, ids(300)[0].tolist()), "--context", "100"]
    for name, options, status in [
        ("right", ["--precision", "float32"], 0),
        ("wrong", ["--plant", "yarn-dropped"], 1),
    ]:
        path = tmp_path / f"{name}.kld"
        assert main([*words, *options, "-o", str(path)]) == 0
        assert main(["diff", "kimi-k2-tiny", str(path), "--no-diagnose"]) == status
    assert path.stat().st_size == 8 + 12 + 4 * 300 + 3 * 49 * (8 + 2 * 256)
    path = path.rename(tmp_path / "base.bin")
    assert open_dump(path).shape("top_ids") == (3, 49, 20)
    path.write_bytes(path.read_bytes()[:-1])
    assert main(["diff", "kimi-k2-tiny", str(path)]) == 2
    assert "whole chunks" in capsys.readouterr().err


def test_the_known_answer_is_held_to_its_digits():
    top = model("kimi-k3")(torch.tensor([real_k3.IDS])).logits[0, -1].topk(20)
    known = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert real_k3.agrees("kimi-k3-tiny", known)
    assert not real_k3.agrees("kimi-k3-tiny", {n: x + 1e-3 for n, x in known.items()})


def test_the_known_answer_is_the_published_one(released):
    path = released / "k3-real-logits/logits.f32"
    top = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32).topk(20)
    assert list(real_k3.LARGEST) == top.indices.tolist()
    assert list(real_k3.LARGEST.values()) == pytest.approx(top.values.tolist(), abs=1e-6)
