"""Graphs that someone else exported: what is recognised, what a name map adds, what is refused."""

import pytest
import torch
from torch import nn

from kimi_ref import InputError
from kimi_ref.backends import Shape, check
from kimi_ref.export.toolchains import toolchain
from tests.export.small import small_model

EMBEDDING = "model.embed_tokens"
FIVE_TOKENS = [Shape(tokens=5)]


class Lookup(nn.Module):
    def __init__(self, table, output):
        super().__init__()
        self.table, self.output = table.float(), output

    def forward(self, inputs):
        return {self.output: self.table[next(iter(inputs.values()))]}


@pytest.fixture(scope="module")
def k2():
    return small_model("kimi-k2")


@pytest.fixture
def saved(k2, tmp_path):
    def save(inputs=("tokens",), output="vectors", dynamic=True, table=None):
        table = k2.decoder.embed_tokens.weight if table is None else table
        examples = {name: torch.zeros(1, 3, dtype=torch.long) for name in inputs}
        axes = {name: {1: torch.export.Dim.AUTO} if dynamic else None for name in inputs}
        with toolchain():
            program = torch.export.export(
                Lookup(table, output), (examples,), dynamic_shapes=(axes,)
            )
            torch.export.save(program, tmp_path / "foreign.pt2")
        return tmp_path / "foreign.pt2"

    return save


@pytest.mark.parametrize("output", [EMBEDDING, "inputs_embeds"])
def test_a_name_map_makes_a_graph_known(k2, saved, output):
    names = {"tokens": "input_ids", "vectors": output}
    result = check(k2, saved(), names=names, cases=FIVE_TOKENS)
    assert result.verdict == "pass", result


def test_a_graph_fixed_at_its_traced_length_fails(k2, saved):
    result = check(k2, saved(["input_ids"], EMBEDDING, dynamic=False), examples=0)
    assert result.verdict == "fail"
    assert "Guard failed" in result.failures[0].error


def test_a_graph_with_other_weights_fails_and_says_so(k2, saved):
    other = small_model("kimi-k2", seed=1).decoder.embed_tokens.weight
    result = check(k2, saved(["input_ids"], EMBEDDING, table=other), cases=FIVE_TOKENS)
    assert (result.verdict, result.first_failure) == ("fail", EMBEDDING)
    assert "other weights" in str(result)


@pytest.mark.parametrize(
    ("inputs", "names", "message"),
    [
        (["tokens"], {}, "cannot supply the input tokens"),
        (["input_ids", "segment"], {}, "cannot supply the input segment"),
        (["input_ids"], {}, "none of its outputs is known: vectors"),
        (["input_ids"], {"vectors": "logit"}, "vectors -> logit: no such tap"),
        (["input_ids"], {"vector": "logits"}, "no graph has vector; there are input_ids, vectors"),
        (["x"], {"x": "inputs_embeds", "vectors": "logits"}, "input x: it has 2 axes"),
        (["x"], {"x": "pixel_values"}, "this model has no tower"),
    ],
)
def test_what_cannot_be_matched_is_named(k2, saved, inputs, names, message):
    with pytest.raises(InputError, match=message):
        check(k2, saved(inputs), names=names, cases=FIVE_TOKENS)
