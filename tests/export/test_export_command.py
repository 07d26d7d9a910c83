import json
import shutil
import sys

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Shape, check
from kimi_ref.cli import main
from kimi_ref.export import export
from kimi_ref.export.manifest import MANIFEST, fingerprint
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.export.small import small_model

GRIDS = [Shape(tokens=0, grids=grids) for grids in ([(1, 2, 2)], [(1, 4, 6), (1, 2, 4)])]


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    out = tmp_path_factory.mktemp("tower") / "export"
    assert main(["export", "kimi-vl-tiny", "--only=vision", "--format=pt2", f"--out={out}"]) == 0
    return out


@pytest.fixture(scope="module")
def vl():
    return kimi_ref.load("kimi-vl-tiny")


@pytest.fixture
def copied(tower, tmp_path):
    return shutil.copytree(tower, tmp_path / "copy")


def test_a_tower_passes_on_other_grids_even_without_its_manifest(vl, copied):
    assert sorted(file.name for file in copied.iterdir()) == [MANIFEST, "vision.pt2"]
    (copied / MANIFEST).unlink()
    (copied / "._vision.pt2").write_bytes(b"left by macOS")
    result = check(vl, copied, cases=GRIDS)
    assert result.verdict == "pass", result
    assert [tap.name for tap in result.report.taps] == ["multi_modal_projector"]


@pytest.mark.parametrize("source", ["kimi-vl-tiny", "kimi-k2-tiny"])
@pytest.mark.parametrize("file", ["", "vision.pt2"])
def test_other_weights_are_named_as_the_cause(tower, source, file):
    with pytest.raises(InputError, match=r"exported from other weights \(kimi-vl-tiny\)"):
        check(kimi_ref.load(source, seed=1), tower / file)


def test_the_fingerprint_follows_the_weights_and_not_how_they_were_loaded(k31, tmp_path):
    write_checkpoint(k31, tmp_path / "saved")
    rounded = small_model("kimi-k3.1", dtype=torch.float16)
    streamed = kimi_ref.load(tmp_path / "saved", on_demand=True)
    assert len({fingerprint(model, "text") for model in (k31, rounded, streamed)}) == 1
    rounded.head.weight[-1, -1] += 1
    assert fingerprint(rounded, "text") != fingerprint(k31, "text")
    assert fingerprint(rounded, "vision") == fingerprint(k31, "vision")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2, but this kimi-ref reads 1"),
        ({"chunk": "8"}, "chunk is missing or malformed"),
        ({"weights": {}}, "weights is missing or malformed"),
        (
            {"graphs": {"../vision": {"inputs": [], "outputs": []}}},
            "graphs is missing or malformed",
        ),
        ({"graphs": {"decoder": {"inputs": [], "outputs": []}}}, "decoder.pt2: is missing"),
    ],
)
def test_a_damaged_manifest_is_refused(vl, copied, change, message):
    (copied / MANIFEST).write_text(json.dumps(json.loads((copied / MANIFEST).read_text()) | change))
    with pytest.raises(InputError, match=message):
        check(vl, copied)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kimi-k2-tiny --format=pt2 --chunk=0", "chunk: expected a whole number from 1"),
        ("kimi-k2-tiny --format=pt2 --max-tokens=99999999999", "max_tokens: expected"),
        ("kimi-vl-tiny --format=pt2 --max-patches=4", "max_patches: expected"),
        ("kimi-k2-tiny --format=pt2 --only=vision", "needs a model with a tower"),
        ("kimi-k2-tiny --format=onnx --precision=bfloat16", "onnx is exported in float32"),
        ("kimi-k3 --format=pt2", "GiB; --only vision exports the tower alone"),
        ("kimi-k2-tiny --format=executorch", "pip install 'kimi-ref[executorch]'"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(
    arguments, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "executorch", None)
    assert main(["export", *arguments.split(), f"--out={tmp_path / 'out'}"]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["", "notes.txt"])
def test_nothing_is_overwritten(k31, tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        export(k31, tmp_path / out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_model_loaded_in_part_is_refused(tmp_path):
    with pytest.raises(InputError, match="loaded in part"):
        export(small_model("kimi-k2", layers="1"), tmp_path / "out")
