"""The recorder runs in an engine's own environment: Python 3.10, torch 2.1 and NumPy.

Set KIMI_REF_ENGINE_PYTHON to such an interpreter to try it for real. Without that, this one
stands in, with every other package hidden, and the recorder's source is checked instead.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kimi_ref
from kimi_ref.parity.dumps import open_dump

SCRIPT = """
import sys

for package in ("einops", "safetensors", "PIL", "pytest", "hypothesis"):
    sys.modules[package] = None
import torch
from torch import nn

sys.modules["tqdm"] = None  # torch itself uses it where it is there
import kimi_ref


class Engine(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding.from_pretrained(torch.eye(8).bfloat16())
        self.model.layers = nn.ModuleList([nn.ReLU()])
        self.logits_processor = nn.ReLU()

    def forward(self, input_ids, positions):
        x = self.model.layers[0](self.model.embed_tokens(input_ids))
        return self.logits_processor(x[-1:])


names = ["vllm", {"*layers.{n}": "*layers.{n}"}]
for file in ("dump.safetensors", "dump.npz", "dump.pt"):
    with kimi_ref.record(engine := Engine(), file, names=names):
        engine.forward(torch.tensor([5, 1, 2]), torch.tensor([0, 1, 2]))
        engine.forward(torch.tensor([7]), torch.tensor([3]))
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("kimi_ref")), sep="\\n")
"""
# What Python 3.11 added to the modules that code like ours imports.
NEWER = {
    *("Self", "Never", "LiteralString", "Unpack", "TypeVarTuple", "Required", "NotRequired"),
    *("assert_never", "assert_type", "dataclass_transform", "override", "batched", "chdir"),
    *("StrEnum", "ExceptionGroup", "add_note", "tomllib", "file_digest", "UTC", "cbrt"),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of the dumps, and the package's files that recording imported."""
    folder = tmp_path_factory.mktemp("engine")
    python = os.environ.get("KIMI_REF_ENGINE_PYTHON", sys.executable)
    env = os.environ | {"PYTHONPATH": str(Path(kimi_ref.__file__).parents[1])}
    run = subprocess.run([python, "-c", SCRIPT], cwd=folder, env=env, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return folder, [Path(line) for line in run.stdout.decode().splitlines()]


@pytest.mark.parametrize("file", ["dump.safetensors", "dump.npz", "dump.pt"])
def test_recording_needs_only_torch_and_numpy(recorded, file):
    dump = open_dump(recorded[0] / file)
    assert torch.equal(dump["model.layers.0"].float(), torch.eye(8)[[5, 1, 2, 7]])
    assert torch.equal(dump["logits"].float(), torch.eye(8)[[2, 7]])
    assert dump["step_lengths"].tolist() == [3, 1] and "model.embed_tokens" in dump.set_aside


def test_the_recorders_source_keeps_to_python_3_10_and_leaves_the_model_out(recorded):
    assert "recorder.py" in {path.name for path in recorded[1]}
    for path in recorded[1]:
        assert path.name != "model.py" and path.parent.name not in ("text", "vision"), path
        nodes = list(ast.walk(ast.parse(path.read_text(), path.name, feature_version=(3, 10))))
        used = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
        assert not used & NEWER, path
