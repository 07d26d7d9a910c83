"""A K3 with the module tree and the calls of TensorRT-LLM's, and our modules inside it.

This checks the map against our reading of that source. TensorRT-LLM itself has never been run.
"""

from functools import partial

import pytest
import torch
from torch import nn

import kimi_ref
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inputs import INPUTS
from kimi_ref.text.kda import KDA

MODELS = "tensorrt_llm._torch.models"
LAYERS = "language_model.model.layers"


def read(module, name, x, blocks):
    if not blocks:
        return x
    norm, query, mix = (getattr(module, f"{name}_{x}") for x in ("res_norm", "res_proj", "mix"))
    return mix(blocks, x, norm.weight, query.weight)


class Attention(nn.Module):
    """It takes flat rows, keeps its own cache, and returns one tensor."""

    def __init__(self, mixer):
        super().__init__()
        self.mixer, self.cache = mixer, None

    def forward(self, hidden_states, attn_metadata):
        out, self.cache = self.mixer(hidden_states[None], None, self.cache)
        return out[0]


class Layer(nn.Module):
    def __init__(self, ours, fused):
        super().__init__()
        self.attention = "linear_attn" if isinstance(ours.self_attn, KDA) else "self_attn"
        self.add_module(self.attention, Attention(ours.self_attn))
        self.feed_forward = ours.feed_forward_name
        for name in ("input_layernorm", "post_attention_layernorm", self.feed_forward):
            self.add_module(name, getattr(ours, name))
        self.read, self.opens_block, self.fused = partial(read, ours), ours.opens_block, fused

    def normed(self, mix, norm, x, bank):
        mixed = self.read(mix, x[None], tuple(block[None] for block in bank))[0]
        return norm.forward(mixed) if self.fused and len(bank) else norm(mixed)  # past any hook

    def forward(self, hidden_states, block_residual, num_snapshots, attn_metadata):
        x, bank = hidden_states, block_residual
        h = self.normed("self_attention", self.input_layernorm, x, bank[:num_snapshots])
        if self.opens_block:
            bank[num_snapshots], x, num_snapshots = x, 0, num_snapshots + 1
        x = x + getattr(self, self.attention)(h, attn_metadata)
        h = self.normed("mlp", self.post_attention_layernorm, x, bank[:num_snapshots])
        return x + getattr(self, self.feed_forward)(h), num_snapshots


class Decoder(nn.Module):
    def __init__(self, ours, fused):
        super().__init__()
        self.embed_tokens, self.norm, self.read = ours.embed_tokens, ours.norm, partial(read, ours)
        self.layers = nn.ModuleList(Layer(layer, fused) for layer in ours.layers)

    def forward(self, attn_metadata, input_ids):
        x, count = self.embed_tokens(input_ids), 0
        bank = x.new_empty(len(self.layers), *x.shape)
        for layer in self.layers:
            x, count = layer(x, bank, count, attn_metadata)
        return self.norm(self.read("output_attn", x[None], tuple(bank[:count, None]))[0])


class TextModel(nn.Module):
    __module__ = f"{MODELS}.modeling_kimi_linear"

    def __init__(self, ours, fused):
        super().__init__()
        self.model, self.lm_head = Decoder(ours.decoder, fused), ours.head

    def forward(self, attn_metadata, input_ids=None, position_ids=None, inputs_embeds=None):
        return self.lm_head(self.model(attn_metadata, input_ids)[-1:]).float()


class WithTower(nn.Module):
    __module__ = f"{MODELS}.modeling_kimi_k3_vl"

    def __init__(self, ours, fused):
        super().__init__()
        self.llm = TextModel(ours, fused)

    def forward(self, attn_metadata, input_ids=None, position_ids=None, inputs_embeds=None):
        return self.llm.forward(attn_metadata, input_ids, position_ids, inputs_embeds)


@pytest.fixture(scope="module")
def golden():
    return kimi_ref.load("kimi-k3-tiny")


@pytest.fixture(scope="module")
def port():
    return kimi_ref.load("kimi-k3-tiny", torch.float32)


def recorded(model, names=None):
    with torch.no_grad(), kimi_ref.record(model, names=names) as dump:
        for positions in torch.arange(8, dtype=torch.int32).split([6, 1, 1]):
            model.forward(attn_metadata=None, input_ids=positions + 3, position_ids=positions[None])
    return dump


@pytest.mark.parametrize(("shape", "fused"), [(TextModel, False), (WithTower, True)])
def test_the_map_follows_from_the_model_and_reaches_every_layer(golden, port, shape, fused):
    dump = recorded(shape(port, fused))
    report = kimi_ref.diff(golden, dump)
    judged = {tap.tap for tap in report.taps}
    assert report.verdict == "pass" and dump.keys() - judged <= INPUTS.keys()
    for n, layer in enumerate(golden.decoder.layers):
        parts = ("", ".self_attn", ".self_attn.input", f".{layer.feed_forward_name}")
        assert {f"{LAYERS}.{n}{part}" for part in parts} <= judged


def test_a_mistake_in_kda_is_located_even_if_the_map_for_k2_is_asked_for(golden, port):
    faulty = kimi_ref.plant(port, "kda-beta-dropped", at=f"{LAYERS}.1")
    report = kimi_ref.diff(
        golden, recorded(WithTower(faulty, True), "tensorrt-llm"), diagnose=False
    )
    assert report.first_failure == "llm.model.layers.1.linear_attn"


def test_on_a_class_that_is_not_known_the_map_for_k2_lists_what_it_drops(port):
    fork = nn.Module()
    fork.model, fork.lm_head = Decoder(port.decoder, False), port.head
    fork.forward = partial(TextModel.forward, fork)
    dump = recorded(fork, "tensorrt-llm")
    assert dump.set_aside.keys() >= {"model.layers.0", "model.layers.0.linear_attn"}


@pytest.mark.parametrize("names", ["tensorrt-llm", "tensorrt-llm-k3"])
def test_the_tower_is_mapped(names):
    theirs = ["patch_embed", "encoder.blocks.1.attn", "mm_projector"]
    dump = open_dump({f"mm_encoder.{name}": torch.ones(4, 4) for name in theirs}, names)
    ours = ["vision_tower.patch_embed", "vision_tower.encoder.blocks.1.wo", "mm_projector"]
    assert list(dump) == ours
