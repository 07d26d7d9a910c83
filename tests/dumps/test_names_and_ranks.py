import json

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inference import with_inferred_names
from kimi_ref.parity.run.taps import tap_table
from kimi_ref.presets import get_preset
from tests.dumps.same import assert_same

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    "names, theirs, ours",
    [
        ({"out": "logits"}, "out", "logits"),
        ({"l_out-{n}": "model.layers.{n}"}, "l_out-007", "model.layers.7"),
        ({"l_out-{n}": "model.layers.{n}"}, "l_out-x", "l_out-x"),
        ({"h{layer}": "model.layers.{layer-1}"}, "h12", "model.layers.11"),
        ({"blk.*.attn": "model.layers.*.self_attn"}, "blk.3.attn", "model.layers.3.self_attn"),
        ({"*": "x.*", "net.*": "model.*", "net.ln": "model.norm"}, "net.ln", "model.norm"),
        ({"*": "x.*", "net.*": "model.*"}, "net.layers.0", "model.layers.0"),
        ({"a[0].(b)": "logits"}, "a[0].(b)", "logits"),
        ([{"a": "b"}, {"a": "c"}], "a", "c"),
    ],
)
def test_renaming_keeps_the_dumps_spelling(names, theirs, ours):
    dump = open_dump({theirs: X}, names)
    assert list(dump) == [ours] and dump.spelling(ours) == theirs


def test_a_json_file_as_windows_saves_it(tmp_path):
    text = json.dumps({"format_version": 1.0, "out": "logits"}, indent=1).replace("\n", "\r\n")
    (path := tmp_path / "names.json").write_text(text, encoding="utf-8-sig", newline="")
    assert list(open_dump({"out": X}, path)) == list(open_dump({"out": X}, str(path))) == ["logits"]
    path.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"names\.json: is in format version 2"):
        open_dump({"out": X}, path)


def test_sums_layouts_and_names_set_aside():
    names = {
        "h{n} + r{n}": "layer.{n}",
        "s": {"tap": "state", "rearrange": "v k -> k v"},
        "z": None,
    }
    dump = open_dump({"h1": X, "r1": 2 * X, "s": X, "z": X}, names)
    assert_same(dump, {"layer.1": 3 * X, "state": X.T})
    assert dump.set_aside == open_dump(dump).set_aside == {"z": "set aside by the name map"}


@pytest.mark.parametrize(
    "names, cause",
    [
        ({"a": "logits", "b": "logits"}, "logits: both 'a' and 'b'"),
        ({"a": "b"}, "b: both 'a' and 'b'"),
        ({"a + c": "x"}, "adds c to it, which is missing"),
        ({"a": 3}, "expected a tap's name"),
        ({"a": "x.{n}"}, "other wildcards"),
        ({"a{n}": "x.*"}, "other wildcards"),
        ({"a{n+1}": "x"}, "only the tap may add"),
        ({"*a*a*a*a*": "x"}, "at most 4 wildcards"),
        ({"a": {"tap": "x", "rearrange": "a b c -> c b a"}}, "cannot be rearranged"),
        ("vlm", "neither a JSON file nor one of vllm"),
        (3, "expected a mapping"),
    ],
)
def test_bad_name_maps(names, cause):
    with pytest.raises(InputError, match=cause):
        open_dump({"a": X, "b": X}, names)


K3_LAYER = "language_model.model.layers.1"


@pytest.mark.parametrize(
    "release, theirs, ours",
    [
        ("k3", "model.layers.1.self_attn", f"{K3_LAYER}.self_attn"),
        ("k3", "layers.1.mlp.gate.topk_idx", f"{K3_LAYER}.block_sparse_moe.gate.topk_idx"),
        ("k3", f"{K3_LAYER}.mlp.input", f"{K3_LAYER}.block_sparse_moe.input"),
        ("k3", "model.layers.0.mlp", "language_model.model.layers.0.mlp"),
        ("k3", "model.language_model.norm", "language_model.model.norm"),
        ("k3", "lm_head", "language_model.lm_head"),
        ("k3", "model", "language_model.model"),
        ("k3", "module.vision_tower.patch_embed", "vision_tower.patch_embed"),
        ("k3", "patch_embed", "vision_tower.patch_embed"),
        ("k2", f"{K3_LAYER}.block_sparse_moe", "model.layers.1.mlp"),
        ("k2", "_orig_mod.model.layers.1", "model.layers.1"),
        ("k2", "draft.model.layers.1", None),
        ("k2", "model.layers.99", None),
        ("k3", "vision_tower.layers.1", None),
        ("k3", "input_ids", None),
    ],
)
def test_a_prefix_and_the_moes_name_are_inferred(release, theirs, ours):
    known = tap_table(get_preset(f"kimi-{release}-tiny").config)
    value = torch.zeros(2, *known[ours].shape) if ours else X
    dump = with_inferred_names(open_dump({theirs: value, "z": X}, {"z": None}), known)
    assert list(dump) == [ours or theirs] and dump.spelling(ours or theirs) == theirs
    assert dump.set_aside == {"z": "set aside by the name map"}


@pytest.mark.parametrize(
    "names",
    [
        [K3_LAYER, "model.layers.1"],
        ["layers.1", "model.layers.1"],
        ["model.layers.1.mlp", "model.layers.1.block_sparse_moe"],
        ["patch_embed", "layers.1"],  # a tower's own layers
    ],
)
def test_an_ambiguous_name_is_not_inferred(names):
    known = tap_table(get_preset("kimi-k3-tiny").config)
    assert names[1] in with_inferred_names(open_dump(dict.fromkeys(names, X)), known)


def test_ranks_are_joined_summed_or_found_equal():
    ids = torch.tensor([[1, 2]])
    ranks = [
        {"input_ids": ids, "q": X, "o": X.bfloat16(), "norm": X, "noisy": X, "logits": X},
        {"input_ids": ids, "q": X[:, :1], "o": X.bfloat16(), "norm": X.clone(), "noisy": -X},
    ]
    merged = {"q": torch.cat([X, X[:, :1]], 1), "o": 2 * X.bfloat16()}
    assert_same(
        open_dump(ranks, shards={"q": "-1", "o": "sum", "noi*": "first"}), ranks[0] | merged
    )
    both = [{"input_ids": ids, "o": X}] * 2
    assert_same(open_dump(both, shards={"*": "sum"}), {"input_ids": ids, "o": 2 * X})


@pytest.mark.parametrize(
    "other, shards, cause",
    [
        ({"x": -X}, None, "x: differs between ranks"),
        ({"x": X[:1]}, None, "x: differs between ranks"),
        ({"x": X[:1]}, {"x": "sum"}, "cannot be summed"),
        ({"x": X[:1]}, {"x": 1}, "cannot be joined along axis 1"),
        ({"x": X}, {"x": 2}, "cannot be joined along axis 2"),
        ({"x": X.long()}, {"x": "sum"}, "only floats"),
        ({}, {"x": "sum"}, "1 lacks it"),
        ({"x": X}, {"y": 0}, "'y' matches none"),
        ({"x": X}, {"x": "mean"}, "expected an axis"),
    ],
)
def test_ranks_that_do_not_fit(other, shards, cause):
    with pytest.raises(InputError, match=cause):
        open_dump([{"x": X}, other], shards=shards)["x"]


def test_a_fault_on_one_rank_is_reported_under_the_dumps_own_name(recordings):
    model = kimi_ref.load(recordings / "kimi-k2/checkpoint")
    whole = dict(open_dump(recordings / "kimi-k2/float32.safetensors"))
    whole = {name.replace("model.layers.", "blk."): value for name, value in whole.items()}
    part = whole["blk.1.self_attn"] / 2
    options = {"names": {"blk.*": "model.layers.*"}, "shards": {"blk.1.self_attn": "sum"}}
    for factor, failure in [(1.0, None), (1.01, "blk.1.self_attn")]:
        ranks = [whole | {"blk.1.self_attn": x} for x in (part, part * factor)]
        assert kimi_ref.diff(model, ranks, diagnose=False, **options).first_failure == failure
