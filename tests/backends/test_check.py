import json
import shlex
from dataclasses import replace

import pytest
import torch

import kimi_ref
from kimi_ref import InputError
from kimi_ref.backends import Capabilities, Shape, check
from kimi_ref.cli import main
from kimi_ref.weights.writing.writer import write_checkpoint
from tests.backends.ports import Port, one_layer

MEDIA = Shape(tokens=5, grids=[(1, 4, 4), (2, 4, 8)], batch=2, padding=2, steps=(1, 3))


@pytest.fixture(scope="module")
def model():
    return kimi_ref.load(one_layer())


def test_an_honest_backend_passes_on_shapes_that_leave_little_idle(model, tmp_path):
    port = Port(model)
    result = check(model, port, examples=2, out=tmp_path / "failures")
    assert (result.verdict, result.first_failure) == ("pass", None)
    assert [line.split(" (")[0] for line in result.idle] == ["long prompts", "an empty sequence"]
    assert len(port.seen) == len(result.runs) == 10
    assert 0 < result.budget_used < 1
    assert str(result).startswith("PASS: port")
    assert not (tmp_path / "failures").exists()


def test_a_pass_without_the_tower_says_so_in_its_first_line(model):
    result = check(model, Port(model), cases=[Shape(tokens=2)])
    assert str(result).startswith("PASS (only part of the model was judged: the text model)")


def test_a_runtime_error_fails_and_shrinks_to_the_first_length_that_raises(model):
    def overflow(taps):
        if taps["input_ids"].shape[1] > 20:
            raise RuntimeError("buffer\ntoo \x1b[31msmall")

    result = check(model, Port(model, spoil=overflow), cases=[replace(MEDIA, tokens=30)])
    assert result.verdict == "fail"
    assert [run.shape for run in result.failures] == [Shape(tokens=21)]
    assert "runtime error: RuntimeError: buffer too \\x1b[31msmall" in str(result)


def test_a_wrong_shape_fails_without_hiding_wrong_values(model):
    def spoil(taps):
        if "grid_thws" in taps:
            taps["vision_tower"] = taps["vision_tower"][:2]
            taps["vision_tower.patch_embed"] *= 1 + (len(taps["grid_thws"]) > 1)

    result = check(model, Port(model, spoil=spoil), cases=[MEDIA])
    values, shape = result.failures
    assert values.report.first_failure == "vision_tower.patch_embed"
    assert values.shape == Shape(grids=[(1, 2, 2), (1, 2, 2)])
    assert shape.malformed == {"vision_tower": "expected shape [3, 4, 32], but it is [2, 4, 32]"}
    assert shape.shape.patches == 12


@pytest.mark.parametrize(
    "spoil",
    [
        lambda taps: taps.update(logits=taps["logits"][:, :-1]),
        lambda taps: taps.update(logits=taps["logits"][:, :0]),
        lambda taps: taps.update(logits=taps["logits"].long()),
        lambda taps: taps.update(logits=taps["logits"] * torch.nan),
        lambda taps: taps.update(logits=None),
        lambda taps: taps.clear(),
    ],
)
def test_unusable_output_is_a_failure_and_not_bad_input(model, spoil, tmp_path):
    port = Port(model, spoil=spoil)
    result = check(model, port, cases=[Shape(tokens=4)], shrink=False, out=tmp_path)
    assert result.verdict == "fail"
    assert result.failures[0].dump.is_file()
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_backend_that_overwrites_its_inputs_is_judged_on_the_originals(model):
    class Overwriting(Port):
        def run(self, inputs):
            inputs["input_ids"].zero_()
            return {"logits": super().run(inputs)["logits"]}

    assert check(model, Overwriting(model), cases=[Shape(tokens=3)], shrink=False).verdict == "fail"


def test_sparse_taps_in_bfloat16_are_inconclusive():
    class LogitsAlone(Port):
        precision = "bfloat16"

        def run(self, inputs):
            return {"logits": low(**inputs).logits}

    model, low = (kimi_ref.load("kimi-k3-tiny", t) for t in (torch.float64, torch.bfloat16))
    result = check(model, LogitsAlone(model), cases=[Shape(tokens=24)])
    assert result.verdict == "inconclusive"
    assert "Add taps" in str(result)


def test_an_artifacts_own_weights_are_compared_and_the_arithmetic_judged_on_them(model):
    class Converted(Port):
        def weights(self):
            return self.network.state_dict()

    port, name = Converted(model), "language_model.model.layers.0.mlp.up_proj.weight"
    port.network.get_parameter(name).data *= 2
    result = check(model, port, cases=[Shape(tokens=2)], shrink=False)
    assert (result.verdict, result.first_failure) == ("fail", name)
    assert {tap.status for tap in result.report.taps} == {"pass"}


def test_a_failure_that_cannot_be_saved_is_still_reported(model):
    port = Port(model, spoil=lambda taps: 1 / 0)
    result = check(model, port, cases=[Shape()], out=f"{__file__}/failures")
    assert (result.verdict, "was not saved" in str(result)) == ("fail", True)


def test_other_weights_are_suspected(model):
    port = Port(model)
    port.network = kimi_ref.load(one_layer(), torch.float32, seed=1)
    assert "other weights" in str(check(model, port, cases=[Shape(tokens=3)], shrink=False))


def test_the_replay_command_survives_a_shell_and_fails_the_same_way(
    ports, tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "it's $(a) folder"
    write_checkpoint(kimi_ref.load(one_layer("kimi-k2")), folder / "checkpoint")
    (folder / "-a b.short").touch()
    (folder / "names.json").write_text('{"a": "b"}')
    monkeypatch.chdir(folder)
    options = ["--set", "latent_eps=1e-5", "--declare=tf32", "--names=names.json", "--examples=0"]

    assert main(["check", "checkpoint", "./-a b.short", "--json", *options]) == 1
    (failure,) = json.loads(capsys.readouterr().out)["failures"]
    assert failure["shape"]["tokens"] == 4
    assert kimi_ref.diff(kimi_ref.load("checkpoint"), failure["dump"]).verdict == "fail"

    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(failure["replay"])
    assert program == "kimi-ref"
    assert main([*words, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["failures"][0]["report"] == failure["report"]
    assert list(tmp_path.iterdir()) == [folder]


def test_a_presets_seed_is_in_the_replay_command(ports, tmp_path):
    model = kimi_ref.load("kimi-k2-tiny", seed=7)
    result = check(model, "short-port", cases=[Shape(tokens=4)], shrink=False, out=tmp_path)
    words = shlex.split(result.failures[0].replay)
    assert words[2:5] == ["kimi-k2-tiny", "short-port", "--seed=7"]


def test_given_inputs_get_their_placeholders_repeated(model):
    inputs = Shape(tokens=3, grids=[(1, 4, 4)]).inputs(model.config)
    single = inputs | {"input_ids": inputs["input_ids"].unique_consecutive()[None]}
    port = Port(model)
    assert check(model, port, inputs=single).verdict == "pass"
    assert port.seen[0]["input_ids"].equal(inputs["input_ids"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cases": []}, "nothing would be judged"),
        ({"cases": [Shape(batch=2)]}, "does not take batches"),
        ({"cases": [Shape(tokens=9)]}, "does not take more than 8 tokens"),
        ({"cases": [Shape(grids=[(1, 3, 2)])]}, "multiples of"),
        ({"inputs": {"input_ids": torch.tensor([[999]])}}, "out of range"),
        ({"inputs": {"logits": torch.ones(1, 1, 256)}}, "holds no input"),
        ({"examples": -1}, "examples"),
        ({"precision": "int4"}, "precision"),
        ({"declare": "anything"}, "anything"),
        ({"out": __file__}, "in the way"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(model, options, message):
    port = Port(model)
    port.capabilities = Capabilities(max_tokens=8)
    with pytest.raises(InputError, match=message):
        check(model, port, **options)
    assert not port.seen
