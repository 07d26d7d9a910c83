import inspect

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kimi_ref
from kimi_ref import InputError, record
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inputs import ALIASES, INPUTS
from kimi_ref.parity.run.taps import tap_table
from tests.dumps.same import assert_same
from tests.media.pictures import noise

IDS = torch.tensor([[5, 253, 9, 1, 7, 3], [0, 0, 4, 253, 8, 2]])
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])


@pytest.fixture(scope="module")
def k31():
    return kimi_ref.load("kimi-k3.1-tiny")


@pytest.fixture(scope="module")
def media(k31):
    return kimi_ref.preprocess([noise(90, 50), noise(20, 40)], k31)


@pytest.mark.parametrize("taps", ["standard", "all", ["*.self_attn.input", "*.topk_idx"]])
def test_hooks_give_what_trace_gives(k31, media, taps):
    inputs = {"input_ids": IDS, "attention_mask": MASK, **media}
    with record(k31, taps=taps) as recorded:
        k31(**inputs)
    traced = kimi_ref.trace(k31, "all", **inputs)
    assert_same(recorded, {name: traced[name].view(recorded.shape(name)) for name in recorded})
    expected = {
        name
        for name, tap in tap_table(k31.config).items()
        if (taps == "standard" and tap.standard)
        or (taps == "all" and tap.kind not in ("input", "scores") and name != "language_model")
        or (isinstance(taps, list) and name.endswith((".self_attn.input", ".topk_idx")))
    }
    assert recorded.keys() >= expected | inputs.keys()
    assert isinstance(taps, str) or recorded.keys() == expected | inputs.keys() | {"logits"}


def test_generation_with_media_and_padding_is_one_trace_that_passes(k31, media, tmp_path):
    with record(k31, path := tmp_path / "dump.safetensors", taps="all") as recorded:
        new = k31.generate(IDS, 3, attention_mask=MASK, **media)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(recorded, load_file(path))
    assert recorded["step_lengths"].tolist() == [6, 1, 1]
    assert torch.equal(recorded["input_ids"], torch.cat([IDS, new[:, :2]], 1))
    assert torch.equal(recorded["logits"].argmax(-1), new)
    report = kimi_ref.diff(k31, path)
    assert report.verdict == "pass"
    assert open_dump(path).set_aside == {} and recorded["position_ids"].shape == (2, 2)


def test_a_decode_step_that_loses_its_state_fails():
    model = kimi_ref.load("kimi-linear-tiny")
    with record(model) as recorded:
        cache = model(IDS).cache
        first = cache.layers[0]._replace(state=cache.layers[0].state * 0)
        model(IDS[:, :2], cache=cache._replace(layers=(first, *cache.layers[1:])))
    assert "logit_positions" not in recorded
    report = kimi_ref.diff(model, recorded, diagnose=False)
    assert report.first_failure == "model.layers.0.self_attn"


def test_one_layer_with_its_input():
    model = kimi_ref.load("kimi-k2-tiny")
    with record(model.decoder.layers[1], prefix="model.layers.1") as recorded:
        model(IDS)
    assert {"model.layers.1.input", "model.layers.1", "model.layers.1.mlp"} <= recorded.keys()
    assert kimi_ref.diff(model, recorded).verdict == "pass"


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(x)


class Foreign(nn.Module):
    """Returns what other people's modules return, and overwrites its buffer."""

    def __init__(self):
        super().__init__()
        self.pair = Returns(lambda x: (x, None, -x))
        self.gate = Returns(lambda x: (x.long(), x))
        self.router = Returns(lambda x: (x.repeat(1, 2), x, x.int()))
        self.mm_projector = Returns(lambda x: [x[:1], x])
        self.experts = nn.ModuleList([Returns(lambda x: x)])

    def forward(self, tokens):
        x = tokens.T.float()
        for child in (self.pair, self.gate, self.router, self.mm_projector, self.experts[0]):
            child(x)
        self.mm_projector(x)
        return {"loss": x.sum(), "logits": x.zero_()[None]}


def test_other_peoples_outputs(tmp_path):
    model, ids = Foreign(), torch.tensor([[1, 2]])
    recorded = record(model)
    assert list(inspect.signature(model.forward).parameters) == ["tokens"]
    model.forward(ids)
    recorded.add("state", [1.0])
    recorded.save(tmp_path / "dump.safetensors")
    x = ids.T.float()
    assert_same(
        load_file(tmp_path / "dump.safetensors"),
        {
            "input_ids": ids,
            "pair": x,
            "gate.topk_idx": x.long(),
            "gate.topk_weight": x,
            "router.topk_idx": x.int(),
            "router.topk_weight": x,
            "mm_projector": x[[0, 0, 1] * 2],
            "logits": 0 * x[None],
            "state": torch.ones(1, dtype=torch.float64),
        },
    )


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_names_that_the_map_drops_are_listed_in_the_file(tmp_path, suffix):
    model, path = Foreign(), tmp_path / f"dump{suffix}"
    with record(model, path, names={"pair": None, "router.*": None}) as recorded:
        model(IDS[:1])
    recorded.save(saved := tmp_path / "saved.pt")
    kimi_ref.save_trace(recorded, copied := tmp_path / "copied.npz")
    for dump in (recorded, open_dump(path), open_dump(saved), open_dump(copied)):
        assert dump.set_aside.keys() == {"pair", "router.topk_idx", "router.topk_weight"}
        assert "gate.topk_idx" in dump and dump.keys().isdisjoint(dump.set_aside)


def test_a_decoder_without_a_head_gives_no_logits():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(1)

        def forward(self, input_ids):
            return self.norm(input_ids[..., None].float())

    with record(decoder := Decoder()) as recorded:
        decoder(IDS)
    assert list(recorded) == ["input_ids", "norm"]


def test_a_mask_of_queries_by_keys_is_set_aside():
    class Masked(nn.Module):
        def forward(self, input_ids, attention_mask):
            return input_ids[..., None].float()

    with record(model := Masked()) as recorded:
        model(IDS, torch.ones(2, 1, 6, 6).tril().triu(-2))  # a sliding window
    assert list(recorded) == ["input_ids", "logits"] and "attention_mask" in recorded.set_aside


def test_a_failed_run_leaves_no_hook_and_no_file(tmp_path):
    model = Foreign()
    with pytest.raises(KeyboardInterrupt), record(model, tmp_path / "dump.safetensors"):
        model(IDS[:1])
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="nothing was recorded"), record(model, tmp_path / "x"):
        pass
    with pytest.raises(InputError, match="'mlp' matches no"), record(model, taps="mlp"):
        model(IDS[:1])
    assert not list(tmp_path.iterdir()) and "forward" not in vars(model)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_calls_that_are_not_one_request_are_refused(k31):
    with pytest.raises(InputError, match="second run"), record(k31):
        cache = k31(IDS).cache
        k31(IDS)
    with pytest.raises(InputError, match="record its prefill"), record(k31):
        k31(IDS, cache=cache)


@pytest.mark.parity
@pytest.mark.parametrize("release", ["kimi-k2", "kimi-linear", "kimi-k2.5"])
def test_transformers_generating(release):
    from kimi_ref.backends.transformers import to_transformers

    model, media = kimi_ref.load(f"{release}-tiny"), {}
    if model.config.vision:
        media = kimi_ref.preprocess([noise(20, 20), noise(28, 9)], model)
        media["image_grid_thw"] = media.pop("grid_thws")
    theirs = to_transformers(model)
    with record(theirs, taps="all") as recorded:
        theirs.generate(IDS, attention_mask=MASK, max_new_tokens=3, do_sample=False, **media)
    report = kimi_ref.diff(model, recorded)
    assert report.verdict == "pass" and recorded["step_lengths"].tolist() == [6, 1, 1]
    standard = {name for name, tap in tap_table(model.config).items() if tap.standard}
    assert {tap.tap for tap in report.taps} >= standard
    unknown = recorded.keys() - tap_table(model.config).keys() - INPUTS.keys() - ALIASES.keys()
    assert all(name.endswith((".act", "act_fn", "rotary_emb", "forget_gate")) for name in unknown)


@pytest.mark.parity
def test_transformers_decoder_alone_gets_its_names_inferred():
    from kimi_ref.backends.transformers import to_transformers

    model = kimi_ref.load("kimi-k2.5-tiny")
    decoder = to_transformers(model).model.language_model
    decoder.layers[1].self_attn.o_proj.weight.mul_(1.01)
    with record(decoder) as recorded:
        decoder(input_ids=torch.arange(12)[None])
    report = kimi_ref.diff(model, recorded)
    assert report.first_failure == "layers.1.self_attn"
