import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kimi_ref
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.writer import TraceWriter
from kimi_ref.weights.safetensors_io import DTYPE_NAMES
from tests.dumps.same import assert_same

TAPS = {
    "input_ids": torch.tensor([[3, 1, 2]], dtype=torch.int32),
    "model.layers.0": torch.linspace(-1, 1, 600).view(1, 3, 200),
}
ARRAYS = {name: value.numpy() for name, value in TAPS.items()}


def folder_of(save, suffix):
    def write(path):
        path.mkdir()
        for name, value in TAPS.items():
            save(path / f"{name}{suffix}", value)

    return write


WRITERS = {
    "dump.safetensors": lambda path: save_file(TAPS, path),
    "dump.npz": lambda path: np.savez(path, **ARRAYS),
    "compressed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "dump.pt": lambda path: torch.save(TAPS, path),
    "legacy.PTH": lambda path: torch.save(TAPS, path, _use_new_zipfile_serialization=False),
    "npy": folder_of(lambda path, x: np.save(path, x.numpy()), ".npy"),
    "fortran": folder_of(lambda path, x: np.save(path, np.asfortranarray(x.numpy())), ".npy"),
    "big-endian": folder_of(
        lambda path, x: np.save(path, x.numpy().astype(x.numpy().dtype.newbyteorder(">"))), ".npy"
    ),
    "pt": folder_of(lambda path, x: torch.save(x, path), ".pt"),
}
FILES = [name for name in WRITERS if "." in name]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tensors(tmp_path, name):
    WRITERS[name](tmp_path / name)
    dump = open_dump(str(tmp_path / name))
    assert dump.where == str(tmp_path / name)
    assert_same(dump, TAPS)


@pytest.mark.parametrize("stored", [np.float32, np.uint16, np.int16, "V2"])
def test_bfloat16_as_people_get_it_into_numpy(tmp_path, stored):
    value = TAPS["model.layers.0"].bfloat16()
    bits = value.float().numpy() if stored is np.float32 else value.view(torch.int16).numpy()
    whole = np.array([[3, 1]], dtype=np.int16)
    arrays = {"hidden": bits.view(stored), "ids": whole, "gate.topk_idx": whole}
    np.savez(tmp_path / "dump.npz", **arrays)
    for source in (tmp_path / "dump.npz", arrays):
        dump = open_dump(source, {"ids": "input_ids"})
        assert torch.equal(dump["hidden"].float(), value.float())
        assert dump["input_ids"].tolist() == dump["gate.topk_idx"].tolist() == [[3, 1]]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_ids_become_ordinary_ones(dtype):
    ids = torch.tensor([[3, 65535]])
    for saved in (ids.to(dtype), ids.to(dtype).numpy()):
        assert_same(open_dump({"input_ids": saved}), {"input_ids": ids})


def test_what_hooks_collect_is_split_or_joined_and_nothing_is_dropped(tmp_path):
    x, chosen = torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.long)
    saved = {
        "input_ids": [[1, 2, 3]],
        "vision_tower": [torch.ones(1, 4), torch.ones(2, 4)],
        "model": {"layer": (x, None, 2 * x), "gate": (x, chosen)},
        "prompt": "a cat",
    }
    torch.save(saved, tmp_path / "dump.pt")
    (tmp_path / "logits.bin").touch()
    dump = open_dump(tmp_path)
    assert {name: dump.shape(name) for name in dump} == {
        "input_ids": (1, 3),
        "vision_tower": (3, 4),
        **{f"model.{n}": (3, 2) for n in ("layer", "layer:1", "gate.topk_idx", "gate.topk_weight")},
        "prompt": (),
        "logits.bin": (),
    }
    assert torch.equal(dump["model.gate.topk_idx"], chosen)
    with pytest.raises(InputError, match="prompt: expected a tensor, got str"):
        dump["prompt"]


def test_a_recording_saved_as_npy_gets_the_same_verdict(recordings, tmp_path):
    for name, value in load_file(recordings / "kimi-k2/bfloat16.safetensors").items():
        value = value.view(torch.uint16) if value.dtype == torch.bfloat16 else value
        np.save(tmp_path / f"{name}.npy", value.numpy())
    report = kimi_ref.diff(kimi_ref.load(recordings / "kimi-k2/checkpoint"), tmp_path)
    assert (report.verdict, report.precision["text"]) == ("pass", "bfloat16")


@pytest.mark.parametrize("name", [*FILES, "tap.npy"])
@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda data: data[: len(data) * 3 // 4], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<!doctype html>" * 9, "truncated, or not a"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_file_is_named_when_it_is_opened(tmp_path, name, damage, cause):
    path = tmp_path / name
    WRITERS.get(name, lambda path: np.save(path, ARRAYS["model.layers.0"]))(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        open_dump(path)


@pytest.mark.parametrize("real, claimed", [(a, b) for a in FILES[:4] for b in FILES[:4]])
def test_a_file_under_another_formats_suffix(tmp_path, real, claimed):
    WRITERS[real](tmp_path / real)
    path = (tmp_path / real).rename(tmp_path / f"x{claimed}")
    if path.suffix == (tmp_path / real).suffix:
        assert_same(open_dump(path), TAPS)
    else:
        with pytest.raises(InputError, match=f"x{claimed}: "):
            open_dump(path)


def test_damage_inside_an_archive_is_found_on_reading(tmp_path):
    np.savez(path := tmp_path / "dump.npz", x=np.ones(10**4))
    data = path.read_bytes()
    path.write_bytes(data[:50000] + b"\x01" + data[50001:])
    dump = open_dump(path)
    with pytest.raises(InputError, match=r"dump\.npz: .*CRC"):
        dump["x"]


@pytest.mark.parametrize("rows, cause", [(2**40, "over the limit"), (2**30, "truncated")])
def test_a_claimed_size_is_checked_before_anything_is_allocated(tmp_path, rows, cause):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "dump.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logits.npy", header.getvalue() + bytes(10**5))
    with pytest.raises(InputError, match=f"dump.npz: logits.*{cause}"):
        open_dump(tmp_path / "dump.npz")


def test_an_expanded_tensor_counts_at_its_full_size(tmp_path):
    torch.save({"logits": torch.zeros(1).expand(2**40)}, tmp_path / "dump.pt")
    with pytest.raises(InputError, match=r"dump\.pt: logits.*over the limit"):
        open_dump(tmp_path / "dump.pt")


def test_pickled_code_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"logits": MakesFolder()}, tmp_path / "dump.pt")
    np.savez(tmp_path / "dump.npz", logits=np.array([MakesFolder()]))
    for name in ("dump.pt", "dump.npz"):
        with pytest.raises(InputError, match=f"{name}: .*pickled"):
            open_dump(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_sources_that_are_no_dump(tmp_path):
    for source, cause in [
        (tmp_path / "absent.pt", "absent.pt: no such file"),
        (tmp_path, "holds no file of a dump"),
        (torch.ones(1), "expected a mapping"),
        ([], "empty"),
    ]:
        with pytest.raises(InputError, match=cause):
            open_dump(source)
    for rank in (0, 1):
        save_file(TAPS, tmp_path / f"rank{rank}.safetensors")
    with pytest.raises(InputError, match=r"appears twice, again in rank1\.safetensors"):
        open_dump(tmp_path)


def test_the_library_reads_what_the_writer_streams(tmp_path):
    taps = {str(dtype): torch.arange(15).view(3, 5).to(dtype).T for dtype in DTYPE_NAMES}
    taps |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "é": torch.ones(1).expand(3)}
    with TraceWriter(path := tmp_path / "new/trace.safetensors") as writer:
        for name, value in taps.items():
            writer.add(name, value)
    assert_same(load_file(path), taps)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format_version": "1"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "suffix, load",
    [(".npz", np.load), (".NPZ", np.load), (".pt", torch.load), (".pth", torch.load)]
    + [(suffix, load_file) for suffix in (".safetensors", ".bin", "")],
)
def test_a_trace_is_written_in_the_format_of_its_suffix(tmp_path, suffix, load):
    taps = {str(dtype): torch.arange(6).view(2, 3).to(dtype).T for dtype in DTYPE_NAMES}
    kimi_ref.save_trace(taps, path := tmp_path / f"trace{suffix}")
    assert list(tmp_path.iterdir()) == [path]
    for found in (load(path), open_dump(path)):
        values = {name: torch.as_tensor(found[name]).double().tolist() for name in found}
        assert values == {name: value.double().tolist() for name, value in taps.items()}


def test_run_writes_a_real_npz_that_passes(tmp_path):
    run = ["run", "kimi-k2-tiny", "--ids", "5,17,2", "--precision", "bfloat16", "--out"]
    path = tmp_path / "x.npz"
    assert main([*run, str(path)]) == 0
    assert np.load(path)["input_ids"].tolist() == [[5, 17, 2]]
    report = kimi_ref.diff(kimi_ref.load("kimi-k2-tiny"), path)
    assert (report.verdict, report.precision["text"]) == ("pass", "bfloat16")


@pytest.mark.parametrize("name", ["x.npy", "x.f32"])
def test_a_suffix_for_one_tensor_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"{name}: .* holds one tensor"):
        kimi_ref.save_trace(TAPS, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .* holds one tensor"):
        kimi_ref.record(torch.nn.Identity(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["x.npz", "x.pt", "x.npy"])
def test_a_trace_that_the_first_release_saved_under_another_suffix_opens(tmp_path, name):
    old = Path(__file__).parents[1] / "release/0.1.0/dumps/packed.safetensors"
    (tmp_path / name).write_bytes(old.read_bytes())
    assert_same(open_dump(tmp_path / name), load_file(old))


def test_an_interrupted_writer_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "trace.safetensors").write_text("old")
    with pytest.raises(KeyboardInterrupt), TraceWriter(path) as writer:
        writer.add("a", torch.ones(2))
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="already taken"), TraceWriter(path) as writer:
        writer.add("a", torch.ones(2))
        writer.add("a", torch.ones(2))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("version, cause", [("2", "version 2.*upgrade"), ("new", "whole number")])
def test_another_format_version_is_refused(tmp_path, version, cause):
    save_file(TAPS, tmp_path / "dump.safetensors", {"format_version": version})
    with pytest.raises(InputError, match=cause):
        open_dump(tmp_path / "dump.safetensors")
