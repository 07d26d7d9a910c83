"""Raw files, flat inputs, and the C header that writes them."""

import shutil
import struct
import subprocess

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.parity.dumps import open_dump
from kimi_ref.parity.dumps.raw import C_HEADER, write_raw
from kimi_ref.parity.run.tracing import inputs_of
from tests.dumps.same import assert_same

IDS = torch.tensor([[5, 253, 9, 1], [0, 4, 253, 8]])
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
GRIDS = torch.tensor([[1, 2, 4], [1, 2, 2]])


@pytest.fixture(scope="module")
def k3():
    return kimi_ref.load("kimi-k3-tiny")


@pytest.fixture(scope="module")
def inputs():
    pixels = torch.linspace(-1, 1, 12 * 588).view(12, 3, 14, 14)
    return {"input_ids": IDS, "attention_mask": MASK, "pixel_values": pixels, "grid_thws": GRIDS}


@pytest.mark.parametrize(
    "suffix, data, dtype",
    [
        (".f64", struct.pack("<2d", 1, -2), torch.float64),
        (".f32", struct.pack("<2f", 1, -2), torch.float32),
        (".F16", struct.pack("<2e", 1, -2), torch.float16),
        (".bf16", b"\x80\x3f\x00\xc0", torch.bfloat16),
        (".i32", struct.pack("<2i", 1, -2), torch.int32),
        (".i64", struct.pack("<2q", 1, -2), torch.int64),
    ],
)
def test_each_type_is_little_endian(tmp_path, suffix, data, dtype):
    (tmp_path / f"model.layers.0{suffix}").write_bytes(data)
    taps = {"model.layers.0": torch.tensor([1, -2], dtype=dtype)}
    assert_same(open_dump(tmp_path), taps)
    write_raw(taps, tmp_path / "again")
    assert (tmp_path / f"again/model.layers.0{suffix.lower()}").read_bytes() == data


def test_flat_inputs_get_their_shapes_back(k3, inputs, tmp_path):
    kept = {"logit_positions": torch.tensor([[0, 1], [2, 3]])}
    embedded = {"inputs_embeds": torch.rand(2, 3, k3.config.text.width)}
    for n, given in enumerate([inputs | kept, embedded, {"input_ids": IDS[:1, :1]}]):
        write_raw(given, tmp_path / str(n))
        assert_same(kimi_ref.trace(k3, **open_dump(tmp_path / str(n))), kimi_ref.trace(k3, **given))
    stills = open_dump({"grid_hws": torch.tensor([2, 4, 2, 2, 2, 2])})
    assert inputs_of(k3, stills)["grid_thws"].tolist() == [[2, 4], [2, 2], [2, 2]]


@pytest.mark.parametrize(
    "name, size, cause",
    [
        ("input_ids.i64", 61, "61 bytes are not a whole number of 8-byte values"),
        ("input_ids.i64", 56, r"holds 7 values, which fill no shape \[2, n\]"),
        ("grid_thws.i64", 40, r"holds 5 values, which fill no shape \[n, 3\]"),
        ("pixel_values.f32", 400, r"holds 100 values, which fill no shape \[n, 3, 14, 14\]"),
        ("batch_size.i32", 0, "expected one positive number"),
    ],
)
def test_a_raw_input_of_the_wrong_size_is_named(k3, inputs, tmp_path, name, size, cause):
    write_raw(inputs, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        inputs_of(k3, open_dump(tmp_path))


def test_every_tap_of_a_padded_batch_with_media_is_judged_from_raw_files(inputs, tmp_path):
    model, port = (kimi_ref.load("kimi-k3.1-tiny", t) for t in (torch.float64, torch.float32))
    taps = kimi_ref.trace(port, "all", **inputs, logit_positions=torch.tensor([-1]))
    write_raw(taps, tmp_path)
    shaped, flat = (kimi_ref.diff(model, dump) for dump in (taps, tmp_path))
    assert flat.verdict == "pass" and flat.taps == shaped.taps


@pytest.mark.parametrize("size", [0, 8 * 79, 8 * 160])
def test_a_raw_tap_of_the_wrong_size_is_named(k3, tmp_path, size):
    write_raw(kimi_ref.trace(k3, "*.layers.0", input_ids=IDS[:1, :1]), tmp_path)
    path = tmp_path / "language_model.model.layers.0.f64"
    path.write_bytes(bytes(size))
    with pytest.raises(InputError, match=r"layers\.0\.f64: holds \d+ values"):
        kimi_ref.diff(k3, tmp_path)


def test_raw_files_are_not_joined_along_an_axis_that_they_lack(tmp_path):
    write_raw({"x": torch.ones(2, 3)}, tmp_path)
    assert open_dump([tmp_path] * 2, shards={"x": "sum"})["x"].tolist() == [2] * 6
    with pytest.raises(InputError, match=r"x\.f32: a raw file has no axes"):
        open_dump([tmp_path] * 2, shards={"x": -1})


PROGRAM = """
#include "kimi_dump.h"

int main(int argc, char **argv) {
    kimi_dump dump;
    kimi_dump_open(&dump, argv[1]);
    for (int32_t t = 0; t < 3; t++) {
        float row[2] = {(float)t, 0.5f};
        uint16_t bits = 0x3f80;
        kimi_dump_i32(&dump, &t, 1, "input_ids");
        for (int layer = 0; layer < 2; layer++)
            kimi_dump_f32(&dump, row, 2, "model.layers.%d", layer);
        if (argc > 2) kimi_dump_bf16(&dump, &bits, 1, "%s", argv[2]);
    }
    return kimi_dump_close(&dump) != 0;
}
"""


@pytest.mark.parametrize("compiler, source", [("cc -std=c99", "a.c"), ("c++ -std=c++11", "a.cpp")])
def test_the_header_appends_rows_and_a_rerun_starts_afresh(tmp_path, compiler, source):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    (tmp_path / source).write_text(PROGRAM)
    flags = ["-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{C_HEADER.parent}"]
    subprocess.run([*compiler.split(), *flags, source, "-o", "port"], cwd=tmp_path, check=True)

    def port(*words):
        return subprocess.run([tmp_path / "port", *words], cwd=tmp_path, capture_output=True)

    rows, folder = torch.tensor([0, 0.5, 1, 0.5, 2, 0.5]), tmp_path / "new/dump"
    taps = {"input_ids": torch.arange(3).int(), "model.layers.0": rows, "model.layers.1": rows}
    assert port("new/dump", "logits").returncode == 0
    assert_same(open_dump(folder), taps | {"logits": torch.ones(3).bfloat16()})

    write_raw(mine := {"position_ids": torch.arange(3)}, folder)
    assert port("new/dump").returncode == 0
    assert_same(open_dump(folder), taps | mine)  # the old logits are gone, and nothing else is

    (folder / ".kimi_dump").unlink()
    assert port("new/dump").returncode == 0
    assert_same(open_dump(folder), taps | mine)

    for words, cause in [([f"{source}/dump"], b"Not a directory"), (["dump", "a/b"], b"slash")]:
        failed = port(*words)
        assert failed.returncode == 1 and failed.stderr.count(cause) == 1
