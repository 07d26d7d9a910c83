"""Dumps laid out as the engines' source says, filled with a recording's true values.

This checks our reading of such dumps. `tests/serving/` checks what vLLM and SGLang really write.
"""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.inputs import INPUTS

STEPS = [slice(0, -2), slice(-2, -1), slice(-1, None)]


@pytest.fixture(scope="module")
def model(recordings):
    return kimi_ref.load(recordings / "kimi-k2/checkpoint")


@pytest.fixture(scope="module")
def truth(recordings, model):
    """Flattened, with the stream before each layer and in its middle."""
    taps = load_file(recordings / "kimi-k2/float32.safetensors")
    taps = {name: value[0] for name, value in taps.items() if "topk" not in name}
    stream = model.decoder.embed_tokens(taps["input_ids"]).float()
    for layer in (f"model.layers.{n}" for n in range(model.config.text.layers)):
        taps[f"{layer}.before"], taps[f"{layer}.middle"] = (
            stream,
            stream + taps[f"{layer}.self_attn"],
        )
        stream = taps[layer]
    return taps | {"positions": torch.arange(len(stream))}


def sglang_hooks(taps, layers, share):
    yield from ((name, taps[name]) for name in ("input_ids", "positions"))
    yield "rids", ["request"]
    for layer in (f"model.layers.{n}" for n in range(layers)):
        yield "positions", taps["positions"]
        for name, value in {
            "input_layernorm.output.0": taps[f"{layer}.input_layernorm"],
            "input_layernorm.output.1": taps[f"{layer}.before"],
            "self_attn.output": taps[f"{layer}.self_attn"] * share,
            "post_attention_layernorm.output.0": taps[f"{layer}.post_attention_layernorm"],
            "post_attention_layernorm.output.1": taps[f"{layer}.middle"],
            "mlp.output": taps[f"{layer}.mlp"] * share,
            "output": taps[f"{layer}.mlp"] * share,
        }.items():
            yield f"non_intrusive__{layer}.{name}", value
    yield "non_intrusive__logits_processor.output.next_token_logits", taps["logits"][-1:]


def dump_file(folder, value, **tags):
    folder.mkdir(exist_ok=True)
    name = "___".join(f"{key}={tag}" for key, tag in tags.items())
    torch.save({"value": value, "meta": tags}, folder / f"{name}.pt")


def test_sglangs_dumper_with_two_ranks_and_decode_steps(model, truth, tmp_path):
    for rank, share in enumerate([0.25, 0.75]):
        for step, rows in enumerate(STEPS, 9):
            taps = {name: value[rows] for name, value in truth.items()}
            for n, (name, value) in enumerate(sglang_hooks(taps, model.config.text.layers, share)):
                dump_file(tmp_path / "run", value, step=step, rank=rank, dump_index=n, name=name)
    report = kimi_ref.diff(model, tmp_path, shards={"*.self_attn": "sum", "*.mlp": "sum"})
    assert report.verdict == "pass" and len(report.taps) == 6 * model.config.text.layers + 1
    assert "model.layers.0" in open_dump(tmp_path).set_aside


def test_names_dumped_by_hand_in_each_layer_and_requests_packed_together(tmp_path):
    dump_file(tmp_path, torch.arange(5), rank=0, dump_index=1, name="input_ids")
    dump_file(tmp_path, torch.tensor([0, 1, 2, 0, 1]), rank=0, dump_index=2, name="position_ids")
    dump_file(tmp_path, torch.ones(5, 4), rank=0, dump_index=3, name="mlp", layer_id=3)
    dump_file(tmp_path, torch.ones(2, 9), rank=0, dump_index=4, name="logits")
    dump = open_dump(tmp_path)
    assert dump.shape("layers.3.mlp") == (5, 4)
    assert dump["cu_seqlens"].tolist() == [0, 3, 5] and dump["logit_positions"].tolist() == [[2, 4]]


def write_passes(folder, truth, steps):
    folder.mkdir()
    for n, rows in enumerate(steps):
        taps, layer = {name: value[rows] for name, value in truth.items()}, "model.layers.1"
        saved = {f"model.forward_batch_info.{k}": taps[k] for k in ("input_ids", "positions")}
        norm = [taps[f"{layer}.input_layernorm"], taps[f"{layer}.before"]]
        saved |= {f"{layer}.input_layernorm": norm, "logits_processor": torch.zeros(1, 128)}
        torch.save(saved, folder / f"Pass{n:05}.pt")


def test_sglangs_file_for_each_pass(model, truth, tmp_path):
    write_passes(tmp_path / "TP0_PP0_Rank0_pid77", truth, STEPS)
    dump = open_dump(tmp_path)
    assert dump["step_lengths"].tolist()[1:] == [1, 1] and "logits" not in dump
    assert torch.equal(dump["model.layers.1.input_layernorm.input"], truth["model.layers.0"])
    assert kimi_ref.diff(model, dump).verdict == "pass"


@pytest.mark.parametrize("steps", [[slice(0, 4), slice(0, 9)], [slice(4, 9)]])
def test_a_warm_up_or_a_cached_prefix_is_refused(truth, tmp_path, steps):
    write_passes(tmp_path / "run", truth, steps)
    with pytest.raises(InputError, match="positions: do not count up from 0"):
        open_dump(tmp_path)


class Replay(nn.Module):
    """A tree of modules that return prepared values."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs
        for path in outputs:
            parent = self
            for name in path.split("."):
                if not hasattr(parent, name):
                    parent.add_module(name, Replay({}))
                parent = getattr(parent, name)

    def forward(self, input_ids=None, positions=None, result=None):
        for path, values in self.outputs.items():
            rows = positions[-1:] if path == "logits_processor" else positions
            self.get_submodule(path)(result=tuple(value[rows] for value in values))
        return self.last(positions) if self.outputs else result


@pytest.mark.parametrize("engine", ["vllm", "tensorrt-llm"])
def test_fused_residuals_give_each_layers_output(model, truth, engine):
    layers, outputs = [f"model.layers.{n}" for n in range(model.config.text.layers)], {}
    following = [*(f"{layer}.input_layernorm" for layer in layers[1:]), "model.norm"]
    for layer, norm in zip(layers, following, strict=True):
        middle = truth[f"{layer}.middle"]
        outputs |= {
            f"{layer}.self_attn": [truth[f"{layer}.self_attn"]],
            f"{layer}.post_attention_layernorm": [
                truth[f"{layer}.post_attention_layernorm"],
                middle,
            ],
            f"{layer}.mlp.shared_experts": [middle],  # means something else in an engine
            layer: [truth[f"{layer}.mlp"], middle]
            if engine == "vllm"
            else [truth[norm], truth[layer]],
        }
    if engine == "vllm":
        replay = Replay(outputs | {"logits_processor": [truth["logits"]]})
        replay.last = lambda positions: truth["model.norm"][positions]
    else:
        replay = Replay(outputs)
        replay.last = lambda positions: truth["logits"][positions[-1:]]
    with kimi_ref.record(replay, names=engine, taps="all") as recorded:
        for rows in STEPS:
            replay.forward(truth["input_ids"][rows], truth["positions"][rows])
    torch.testing.assert_close(recorded["model.layers.1"], truth["model.layers.1"])
    assert recorded["logit_positions"].tolist() == [[-3, -2, -1]]
    report = kimi_ref.diff(model, recorded)
    assert report.verdict == "pass"
    assert recorded.keys() - {tap.tap for tap in report.taps} <= INPUTS.keys()
    assert "model.layers.1.mlp.shared_experts" in recorded.set_aside


def test_conventions_that_only_k3_has():
    x, layer = torch.rand(2, 3, 4, 5), "language_model.model.layers."
    dump = open_dump({f"{layer}0.mlp": x, f"{layer}10.mlp": x}, "sglang-k3")
    assert list(dump) == [f"{layer}0.mlp", f"{layer}10"]
    dump = open_dump({f"{layer}0.self_attn.state": x}, "vllm")
    assert torch.equal(dump[f"{layer}0.self_attn.cache.state"], x.mT)


@pytest.mark.parametrize("names", [None, "sglang", ["sglang", {"rids": None}]])
def test_an_sglang_folder_whose_moe_adds_the_stream_gets_k3s_map(tmp_path, names):
    layer = "language_model.model.layers.1"
    dump_file(tmp_path, torch.arange(2), rank=0, dump_index=0, name="input_ids")
    for n, name in enumerate(["mlp.inputs.0", "mlp.inputs.prefix_sum", "mlp.output"], 1):
        name = f"non_intrusive__{layer}.{name}"
        dump_file(tmp_path, torch.ones(2, 4) * n, rank=0, dump_index=n, name=name)
    dump = open_dump(tmp_path, names)
    assert list(dump) == ["input_ids", f"{layer}.block_sparse_moe.input", layer]
    assert dump[layer].unique().tolist() == [3]
