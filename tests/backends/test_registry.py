import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Deviation, Options, backend_names, check, get_backend, registry
from kimi_ref.backends.registry import BUILT_IN, open_backend, resolve
from tests.backends.ports import Port, one_layer


@pytest.fixture(scope="module")
def model():
    return kimi_ref.load(one_layer("kimi-k2"))


def test_no_backend_imports_its_runtime_until_it_is_opened():
    runtimes = ["transformers", "onnxruntime", "openvino", "executorch", "mlx", "llama_cpp", "gguf"]
    script = (
        "import sys; from kimi_ref.backends import *;"
        f"assert all(get_backend(name).name == name for name in {list(BUILT_IN)});"
        f"assert not (found := set({runtimes}) & set(sys.modules)), found"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"pt2", "vllm", "sglang", "nemo"}))
def test_a_missing_extra_gives_an_install_command_that_exists(name, monkeypatch):
    monkeypatch.setattr(registry, "installed_version", lambda package: None)
    with pytest.raises(InputError, match=r"pip install 'kimi-ref\[\w+\]'") as refusal:
        check(kimi_ref.load("kimi-linear-tiny", device="meta"), name)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert str(refusal.value).split("[")[-1].removesuffix("]'") in project["optional-dependencies"]


def test_another_package_registers_a_backend_and_its_suffix(ports):
    assert "port" in backend_names()
    assert get_backend("port") is Port
    assert registry.backends_for(Path("model.port")) == ["port"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent-port", "pip install kimi-ref-absent-runtime$"),
        ("broken", "cannot load kimi_ref_absent_module"),
        ("not-a-backend", "not a subclass"),
        ("mlx", "has no kimi-k2, only"),
        ("vlm", "neither a file, a folder nor one of transformers"),
    ],
)
def test_a_backend_that_cannot_run_says_why(ports, model, name, message):
    with pytest.raises(InputError, match=message):
        check(model, name)


def test_a_folder_of_graphs_wins_over_the_backend_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("onnx").mkdir()
    assert resolve("onnx", None) == ("onnx", None)
    Path("onnx/decoder.onnx").touch()
    assert resolve("onnx", None) == ("onnx", Path("onnx"))
    assert resolve("onnx", "openvino") == ("openvino", Path("onnx"))
    Path("onnx/decoder.pte").touch()
    with pytest.raises(InputError, match="onnx and executorch; choose"):
        resolve("onnx", None)


def test_a_dump_is_sent_to_diff(recordings):
    with pytest.raises(InputError, match="kimi-ref diff"):
        resolve(recordings / "kimi-k2/float32.safetensors", None)


def test_deviations_are_declared_to_the_golden_model_or_left_to_the_backend(
    ports, model, monkeypatch
):
    deviations = (
        Deviation("eps", ("kimi-k2",), "", lambda config: {"latent_eps": 0.5}),
        Deviation("repaired", ("kimi-k2",), ""),
        Deviation("elsewhere", ("kimi-k3",), ""),
    )
    monkeypatch.setattr(Port, "deviations", deviations)
    port = open_backend("port", model, None, Options(corrections=("all",)))
    assert (port.model.config.text.mla.latent_eps, port.options.corrections) == (0.5, ("repaired",))
    assert open_backend("port", model, None, Options()).model is model
    with pytest.raises(InputError, match="has no typo; it is known for eps"):
        check(model, "port", correct="typo")
