"""GGUF under `compare`: its metadata, its types and layouts, and parts of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends.llamacpp import write_gguf
from kimi_ref.parity.port_weights.opening import open_port
from kimi_ref.weights.gguf.files import GgufTensor, open_gguf
from kimi_ref.weights.part import Part
from tests.export.small import small_model
from tests.weights.edits import ABSENT, rewrite
from tests.weights.makers.make_gguf import source

pytestmark = pytest.mark.parity
CONVERTED = Path(__file__).parent / "makers/llamacpp"


@pytest.fixture(autouse=True)
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def written(tmp_path):
    def write(release):
        write_gguf(model := small_model(release), tmp_path / "gguf")
        return model, tmp_path / "gguf"

    return write


@pytest.mark.parametrize(("file", "kind"), [("nvfp4", "NVFP4"), ("fp8", "F8_E4M3")])
def test_what_llamacpps_converter_wrote_is_sound_and_its_scales_count(file, kind, tmp_path):
    found = kimi_ref.compare(source(), path := CONVERTED / f"{file}.gguf")
    assert (found.verdict, found.not_compared) == ("sound", ()) and kind in str(found), found
    data = open_gguf(path).stored["blk.1.ffn_up_exps.scale"].data.tobytes()
    wrong = (np.frombuffer(data, "f") * np.float32([1, 1.1, 1])).tobytes()
    (tmp_path / "wrong.gguf").write_bytes(path.read_bytes().replace(data, wrong))
    (finding,) = kimi_ref.compare(source(), tmp_path / "wrong.gguf").findings
    assert finding.patterns == ("model.layers.1.mlp.experts.1.up_proj.weight",)


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "F8_E4M3"])
def test_newer_types_decode_as_llamacpp_does(kind):
    stored = open_gguf(CONVERTED / "types.gguf").stored
    ours, theirs = (stored[name].decode(slice(None)) for name in (kind, f"{kind} decoded"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("number", "name"), [(144, "ik_llama.cpp's IQ4_KS"), (77, "ggml type 77")])
def test_an_unknown_type_is_refused_by_name_only_where_it_is_read(written, number, name):
    model, folder = written("kimi-k2")
    file = folder / "model.gguf"
    fields = (x.field for x in open_gguf(file).tensors)
    field = next(x for x in fields if x.name == "blk.1.attn_output.weight")
    with file.open("r+b") as data:
        data.seek(field.offset + sum(part.nbytes for part in field.parts[:-2]))
        data.write(number.to_bytes(4, "little"))
    assert kimi_ref.compare(model, file, layers="0").verdict == "sound"
    with pytest.raises(InputError, match=f"attn_output.weight: is stored as {name}"):
        kimi_ref.compare(model, file)


def other_values(value):
    if isinstance(value, list):
        return [[not x if isinstance(x, bool) else type(x)(1 - x / 2) for x in value]]
    if isinstance(value, bool | str):
        return [not value if isinstance(value, bool) else "linear"]
    return [value + 1]


def verdict_with(model, folder, file, metadata):
    changed = shutil.copytree(folder, folder.with_name("changed"), dirs_exist_ok=True)
    rewrite(changed / file, metadata=metadata)
    try:
        part = {"only": "vision"} if "mmproj" in file else {"layers": "0"}
        return kimi_ref.compare(model, changed, **part).verdict
    except InputError:
        return "refused"


# Keys on which the function that llama.cpp computes does not depend; and those that may be absent,
# since its default is the source's value.
IDLE = ("vocab_size", "context_length", "projection_dim", "image_size", "_pixels")
OPTIONAL = ("group_count", "group_used_count", "yarn_beta_fast", "yarn_beta_slow", "indexer.types")
OPTIONAL += ("kimi-k31.attention.layer_norm_epsilon",)


@pytest.mark.parametrize("release", ["kimi-k2", "kimi-k2.5", "kimi-linear", "kimi-k3", "kimi-k3.1"])
def test_only_a_key_that_leaves_the_function_alone_may_change_or_go(written, release):
    model, folder = written(release)
    hybrid, sound = bool(model.config.text.kda), set()
    for file in (path.name for path in folder.iterdir()):
        keys = open_gguf(folder / file).keys
        for key in (key for key in keys if not key.startswith(("GGUF.", "general."))):
            for value in [ABSENT, *other_values(keys[key])]:
                if verdict_with(model, folder, file, {key: value}) == "sound":
                    sound.add((key, value is ABSENT))
    idle = IDLE + ("attention.value_length",) * hybrid
    idle += ("expert_weights_norm",) * (release == "kimi-linear")
    idle += ("expert_group_used_count",)  # of a single group
    optional = OPTIONAL + ("expert_weights_scale",) * (model.config.text.moe.routed_scale == 1)
    optional += ("attention.head_dim",) * (release == "kimi-k2.5")  # its width over its heads
    allowed = {x for x in sound if x[0].endswith(idle + optional * x[1])}
    assert sound == {x for x in allowed if "original_context" not in x[0]}


@pytest.mark.parametrize(
    ("release", "metadata", "said"),
    [
        ("kimi-k2", {"expert_gating_func": ABSENT}, "is absent, which llama.cpp takes as 1"),
        ("kimi-k2", {"expert_weights_scale": 1.0}, "is 1.0, but the source's is 2.827"),
        (
            "kimi-k3",
            {"attn_res.block_size": ABSENT, "attn_res_block_size": 2},
            "block_size is absent",
        ),
        ("kimi-k2", {"attention.causal": False}, "attention.causal is False"),
        ("kimi-k2", {"rope.scaling.attn_factor": 2.0}, "attn_factor is 2.0"),
        ("kimi-k2", {"attention.temperature_scale": 0.5}, "temperature_scale is 0.5"),
        ("kimi-vl", {"rope.scale_linear": 2.0}, "factor is absent, which llama.cpp takes as 2.0"),
    ],
)
def test_wrong_metadata_is_named(written, release, metadata, said):
    model, folder = written(release)
    prefix = open_gguf(folder / "model.gguf").keys["general.architecture"]
    rewrite(folder / "model.gguf", metadata={f"{prefix}.{key}": x for key, x in metadata.items()})
    found = kimi_ref.compare(model, folder, layers="0")
    assert found.verdict == "suspect" and said in str(found), found


def test_shards_in_a_folder_with_several_towers_above(written):
    model, folder = written("kimi-k3")
    rewrite(folder / "mmproj.gguf", metadata={"clip.projector_type": "kimik3"})
    (folder / "mmproj.gguf").rename(folder / "mmproj-F32.gguf")
    (folder / "mmproj-F16.gguf").write_bytes(b"smaller")
    (shards := folder / "UD-Q8_K_XL").mkdir()
    rewrite((folder / "model.gguf").rename(shards / "model.gguf"), split_max_tensors=20)
    for given in folder, shards, min(shards.iterdir()):
        found = kimi_ref.compare(model, given)
        assert (found.verdict, found.absent) == (
            "sound",
            (),
        ) and "mmproj-F16.gguf" in found.not_compared


def test_a_part_needs_only_its_shards_and_is_read_in_rows(written, monkeypatch):
    model, folder = written("kimi-linear")
    rewrite(folder / "model.gguf", split_max_tensors=30)
    max(folder.iterdir()).unlink()
    assert kimi_ref.compare(model, folder, layers="0").verdict == "sound"
    with pytest.raises(InputError, match=r"it may be in model-0000.*, which is absent"):
        kimi_ref.compare(model, folder, layers="1")

    sizes, decode = [], GgufTensor.decode
    monkeypatch.setattr(GgufTensor, "decode", lambda *x: sizes.append(len(y := decode(*x))) or y)
    weights = open_port(model, folder, Part.of(model.config, "0", None))
    name = "model.layers.0.mlp.up_proj.weight"
    assert weights.weights.read(name, rows=slice(3, 5)).equal(model.get_parameter(name)[3:5])
    assert sizes == [2]


def test_a_pruned_file_is_matched_and_a_stray_tensor_is_listed(written):
    model, folder = written("kimi-k2")
    kept = [n for n in range(model.config.text.moe.experts) if n != 1]

    def prune(tensors):
        routed = [
            name for name in tensors if any(x in name for x in ("_exps", "gate_inp", "probs"))
        ]
        tensors.update({name: tensors[name][kept] for name in routed})
        tensors["blk.0.attn_output.bias"] = np.ones(3, "f")

    rewrite(folder / "model.gguf", prune, {"deepseek2.expert_count": len(kept)})
    found = kimi_ref.compare(model, folder)
    assert (found.verdict, found.removed) == ("sound", {"model.layers.1.mlp": (1,)}), found
    assert found.foreign == ("blk.0.attn_output.bias",)
