"""Text becomes ids through the checkpoint's own tokenizer, and stays text."""

import base64
import json
import shutil

import pytest
from PIL import Image

import kimi_ref
from kimi_ref import InputError
from kimi_ref.cli import main
from kimi_ref.parity.dumps import open_dump

MARKS = ["<|media_begin|>", "<|media_content|>", "<|media_end|>"]


def checkpoint(folder, preset="kimi-k2-tiny"):
    assert main(["synth", preset, str(folder)]) == 0
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('it was run')")
    return folder


def ids_of(folder, text, *images):
    model = kimi_ref.load(folder, device="meta")
    return kimi_ref.tokenize(model, text, images)["input_ids"][0].tolist()


def test_the_released_tokenizer_gives_the_known_ids(released, tmp_path):
    shutil.copy(released / "tokenizer/tiktoken.model", checkpoint(tmp_path / "k2"))
    known = {
        "Hello, world!": [19180, 11, 2695, 0],
        "1234567": [6694, 12972, 22],
        "a  b\n\n c": [64, 220, 291, 382, 275],
        "}\n/// doc": [896, 5101, 8272],
        "GPU显存不够": [36399, 1905, 1967, 9475],
        "<|end_of_msg|>": [27, 91, 517, 5118, 14222, 91, 29],
    }
    assert {text: ids_of(tmp_path / "k2", text) for text in known} == known


def test_a_file_of_ranks_splits_digits_in_threes_and_long_runs_at_their_limit(tmp_path):
    tokens = [*(bytes([n]) for n in range(256)), b"34", b"aa", b"aaa"]
    lines = (b"%s %d\r\n" % (base64.b64encode(x), n) for n, x in enumerate(tokens))
    (ranks := checkpoint(tmp_path / "k2") / "tiktoken.model").write_bytes(b"".join(lines))
    assert ids_of(tmp_path / "k2", "34 1234") == [256, *b" 1234"]
    assert ids_of(tmp_path / "k2", "a" * 25_001)[-2:] == [257, ord("a")]
    ranks.write_text("not ranks")
    with pytest.raises(InputError, match="not a tokenizer in tiktoken's format"):
        ids_of(tmp_path / "k2", "a")


@pytest.mark.parametrize(
    ("preset", "label", "after"),
    [("kimi-k2.5-tiny", b"image", b"\n"), ("kimi-k3-tiny", b"image 60x40", b"")],
)
def test_a_picture_gets_its_releases_marks_and_a_users_mark_stays_text(
    preset, label, after, tmp_path
):
    folder = checkpoint(tmp_path / "model", preset)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    number = {token["content"]: token["id"] for token in added}
    begin, content, end = map(number.get, MARKS)
    found = ids_of(folder, "<|media_pad|>é", Image.new("RGB", (60, 40)))
    marked = [begin, *label, content, number["<|media_pad|>"], end, *after]
    assert found == [*marked, *"<|media_pad|>é".encode()]


def test_the_commands_take_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (56, 28), "teal").save("teal.png")
    assert main(["run", "kimi-k3-tiny", "--text", "What is it?", "--images", "teal.png"]) == 0
    assert bytes(open_dump("golden.safetensors")["input_ids"][0, -11:].tolist()) == b"What is it?"
    assert main(["diff", "kimi-k3-tiny", "golden.safetensors"]) == 0
    assert main(["compare", "kimi-k2-tiny", str(checkpoint(tmp_path / "k2")), "--text", "Hi"]) == 0
    assert main(["run", "kimi-k2-tiny", "--text", ""]) == 2
    assert "text: is empty" in capsys.readouterr().err
