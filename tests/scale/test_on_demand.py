import copy
import math
import pickle
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kimi_ref
from kimi_ref.presets import RELEASES, get_preset
from kimi_ref.weights.loading import store
from kimi_ref.weights.loading.checkpoint import Checkpoint
from kimi_ref.weights.loading.loader import origin_of
from kimi_ref.weights.loading.on_demand import StoredMatrix
from kimi_ref.weights.loading.seeded import Seeded
from kimi_ref.weights.names import weight_shape

IDS = torch.arange(3, 40)[None]
EXPERTS = "language_model.model.layers.1.block_sparse_moe.experts"


def both_ways(source, dtype=torch.float64):
    return [kimi_ref.load(source, dtype, on_demand=streamed) for streamed in (True, False)]


def spy_on_reads(monkeypatch, source_class):
    reads, read = [], source_class.read

    def spy(self, name, *rows):
        reads.append((name, (tensor := read(self, name, *rows)).shape))
        return tensor

    monkeypatch.setattr(source_class, "read", spy)
    return reads


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("release", RELEASES)
def test_streamed_and_in_memory_runs_are_identical(release, dtype):
    streamed, held = both_ways(f"{release}-tiny", dtype)
    inputs = {"input_ids": IDS.clone()}
    if held.config.vision:
        inputs["input_ids"][0, 5] = held.config.media_token_id
        pixels = torch.randn(24, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        inputs |= {"pixel_values": pixels, "grid_thws": torch.tensor([[1, 4, 6]])}
    assert not list(streamed.parameters())
    assert torch.equal(streamed(**inputs).logits, held(**inputs).logits)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-k3"])  # FP8, INT4, MXFP4
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_they_are_still_identical_in_many_blocks(monkeypatch, release, dtype):
    monkeypatch.setattr(store, "BLOCK_WEIGHTS", 1)
    monkeypatch.setattr(store, "READ_WEIGHTS", 40_000)
    preset = get_preset(f"{release}-tiny")
    text = preset.config.text
    moe = replace(text.moe, experts=4, expert_width=608)
    text = replace(text, layers=2, vocab_size=1155, dense_width=800, moe=moe, moe_layers=(1,))
    streamed, held = both_ways(replace(preset, config=replace(preset.config, text=text)), dtype)
    for ids in (IDS, IDS[:, :1]):
        assert torch.equal(streamed(ids).logits, held(ids).logits)


def test_a_streamed_checkpoint_is_identical_and_reads_only_the_chosen_experts(
    recordings, monkeypatch
):
    streamed, held = both_ways(recordings / "kimi-k3/checkpoint")
    chosen = set()
    for number, layer in enumerate(streamed.decoder.layers[1:], 1):
        layer.feed_forward.gate.register_forward_hook(
            lambda _, args, out, n=number: chosen.update((n, e) for e in out[0].flatten().tolist())
        )
    reads = spy_on_reads(monkeypatch, Checkpoint)
    assert torch.equal(streamed(IDS[:, :1]).logits, held(IDS[:, :1]).logits)
    found = (re.search(r"layers\.(\d+)\..*\.experts\.(\d+)", name) for name, _ in reads)
    assert {(int(match[1]), int(match[2])) for match in found if match} == chosen
    text = held.config.text
    assert len(chosen) == len(text.moe_layers) * text.moe.top_k
    assert text.moe.top_k < text.moe.experts


def test_loading_k3_reads_nothing_and_a_lookup_only_its_rows(monkeypatch):
    reads = spy_on_reads(monkeypatch, Seeded)
    embed = kimi_ref.load("kimi-k3").decoder.embed_tokens
    assert not reads
    assert embed(torch.tensor([[163839, 7, 163839]])).shape == (1, 3, 7168)
    assert [shape for _, shape in reads] == [(1, 7168)] * 2


def test_full_width_matrices_are_read_and_multiplied_in_blocks(monkeypatch):
    layer = kimi_ref.load("kimi-k3").decoder.layers[3]
    reads, linear, multiplied = spy_on_reads(monkeypatch, Seeded), F.linear, []
    x = torch.ones(1, 3584, dtype=torch.float64)
    expert = layer.feed_forward.experts.gate_proj[895]
    monkeypatch.setattr(
        F, "linear", lambda x, w, b: multiplied.append(w.numel()) or linear(x, w, b)
    )
    expert.linear(x)
    layer.self_attn.q_b_proj(x[:, :1536])
    assert sum(multiplied) == 3072 * 3584 + 18432 * 1536
    assert max(multiplied) <= 2**21
    assert max(math.prod(shape) for _, shape in reads) <= 2**23


def test_experts_are_multiplied_without_being_decoded_whole(monkeypatch):
    monkeypatch.delattr(StoredMatrix, "whole")
    assert kimi_ref.load("kimi-k3-tiny", on_demand=True)(IDS).logits.isfinite().all()


@pytest.mark.parametrize("count", [1, 191, 192, 385, 1000, 163840])
def test_tile_blocks_cover_each_row_once(count):
    blocks = store.tile_blocks(count, 400)
    assert [row for block in blocks for row in range(count)[block]] == list(range(count))
    assert all(min(count, 192) <= block.stop - block.start < 576 for block in blocks)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-k3"])
def test_any_rows_of_a_seeded_weight_are_those_of_the_whole(release):
    weights = origin_of(kimi_ref.load(f"{release}-tiny", on_demand=True)).weights
    names = [name for name in weights.source.headers if ".layers.1." in name]
    for name in {re.sub(r"weight_\w+", "weight", n) for n in names if "inv_freq" not in n}:
        count, whole = weight_shape(name, weights.config)[0], weights.read(name)
        for rows in (slice(count // 3, count - count // 5), slice(count - 1, count)):
            assert torch.equal(weights.read(name, rows=rows), whole[rows]), name


def test_a_streamed_expert_serves_as_any_tensor():
    streamed, held = (m.get_submodule(EXPERTS).up_proj[2] for m in both_ways("kimi-k3-tiny"))
    assert (streamed.shape, streamed.dtype, len(streamed)) == (held.shape, held.dtype, len(held))
    assert torch.equal(torch.cat([streamed, 2 * streamed]).T, torch.cat([held, 2 * held]).T)
    assert torch.equal(F.linear(streamed, streamed), F.linear(held, held))


def test_a_weight_that_is_assigned_takes_the_place_of_the_stored_one():
    models = both_ways("kimi-k2-tiny")
    before = models[0](IDS).logits
    for model in models:
        for module in (model.head, model.decoder.embed_tokens, model.decoder.norm):
            module.weight = nn.Parameter(module.weight.flip(0))
    assert torch.equal(models[0](IDS).logits, models[1](IDS).logits)
    assert not torch.equal(models[0](IDS).logits, before)


def test_gradients_flow_through_streamed_weights():
    x = torch.randn(1, 3, 80, dtype=torch.float64, requires_grad=True)
    models = both_ways("kimi-k3-tiny")
    gradients = [torch.autograd.grad(m(inputs_embeds=x).logits.sum(), x)[0] for m in models]
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)


def _assign_data(weight):
    weight.data = torch.zeros(1)


def _assign_items(weight):
    weight[0] = 0


def _multiply(weight):
    weight *= 2


def _in_inference_mode(weight):
    with torch.inference_mode():
        weight.zero_()


IN_PLACE = {
    "mul_": lambda w: w.mul_(2),
    "data": lambda w: w.data.zero_(),
    "data =": _assign_data,
    "[] =": _assign_items,
    "view": lambda w: w[1].detach()[:2].fill_(0),
    "init.zeros_": nn.init.zeros_,
    "init.normal_": nn.init.normal_,
    "inference mode": _in_inference_mode,
}
ON_MATRICES = {
    "*=": _multiply,
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "T": lambda w: w.T.add_(1),
    "out": lambda w: torch.neg(w, out=w),
    "inplace": lambda w: F.relu(w, inplace=True),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "xavier": nn.init.xavier_uniform_,
}


@pytest.mark.parametrize("edit", IN_PLACE | ON_MATRICES)
def test_an_edit_in_place_is_refused_and_not_lost(edit):
    streamed = kimi_ref.load("kimi-k3-tiny", on_demand=True)
    stack = streamed.get_submodule(EXPERTS).up_proj
    for weight in (streamed.head.weight, stack[2], *[stack] * (edit in IN_PLACE)):
        with pytest.raises(kimi_ref.InputError, match="on demand"):
            (IN_PLACE | ON_MATRICES)[edit](weight)


def test_what_is_computed_from_a_streamed_weight_is_an_ordinary_tensor():
    weight = kimi_ref.load("kimi-k2-tiny", on_demand=True).head.weight
    saved = pickle.loads(pickle.dumps(weight))
    for result in (weight.clone(), weight + 0, weight.float(), copy.deepcopy(weight), saved):
        assert type(result) is torch.Tensor and not result.zero_().any()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    assert weight.any()


def test_a_weight_that_is_held_or_loaded_keeps_its_edits():
    streamed, held = both_ways("kimi-k3-tiny")
    before = held(IDS).logits
    streamed.get_submodule(EXPERTS).hold("down_proj")
    streamed.head.weight = nn.Parameter(streamed.head.weight, requires_grad=False)
    loaded = {name: -w for name, w in held.state_dict().items() if name.endswith("up_proj")}
    for model in (streamed, held):
        model.get_submodule(EXPERTS).down_proj[:4] = 0
        model.head.weight.mul_(2)
        assert not model.load_state_dict(loaded, strict=False).unexpected_keys
    assert torch.equal(streamed.float()(IDS).logits, held.float()(IDS).logits)
    assert not torch.allclose(held(IDS).logits.double(), 2 * before, atol=1e-2)
