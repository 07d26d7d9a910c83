import pytest
from hypothesis import given
from hypothesis import strategies as st

import kimi_ref
from kimi_ref.backends import Capabilities, Shape
from kimi_ref.backends.checking.drawing import drawn_shapes, shapes, smallest, standard_shapes
from kimi_ref.backends.checking.reproduction import runnable_inputs
from tests.backends.ports import EVERYTHING, Port, one_layer

MODEL = kimi_ref.load(one_layer())
CONFIG = MODEL.config

capabilities = st.builds(
    Capabilities,
    **dict.fromkeys(["text", "images", "clips", "batches", "padding", "steps"], st.booleans()),
    **dict.fromkeys(["chunks", "positions", "packing"], st.booleans()),
    max_tokens=st.sampled_from([None, 1, 2, 9, 70]),
    max_patches=st.sampled_from([None, 4, 30]),
).filter(lambda able: able.text or able.images)


@given(capabilities, st.data())
def test_every_shape_is_valid_input_within_the_backends_claims(able, data):
    port = Port.__new__(Port)
    port.model, port.capabilities = MODEL, able
    for shape in [*standard_shapes(CONFIG, able), data.draw(shapes(CONFIG, able))]:
        inputs = shape.inputs(CONFIG)
        accepted = runnable_inputs(port, inputs)
        assert accepted.keys() == inputs.keys()
        assert all(accepted[name].equal(value) for name, value in inputs.items())


def test_the_standard_shapes_fill_a_small_cache_exactly():
    tried = standard_shapes(CONFIG, Capabilities(steps=True, max_tokens=200))
    assert max(shape.length(CONFIG) for shape in tried) == 200


def test_far_positions_packing_and_repeats_are_drawn_and_shrunk():
    drawn = drawn_shapes(CONFIG, EVERYTHING, 30, seed=0)
    assert any(s.stride > 1 for s in drawn) and any(s.repeated for s in drawn)
    assert any(s.packed for s in drawn)
    inputs = Shape(tokens=3, batch=2, padding=1, packed=True, stride=10, repeated=True).inputs(
        CONFIG
    )
    assert inputs["position_ids"].tolist() == [[0, 10, 20, 0, 10]]
    assert inputs["cu_seqlens"].tolist() == [0, 3, 5]
    assert len(inputs["input_ids"][0, :3].unique()) == 1
    large = Shape(tokens=40, batch=3, packed=True, stride=100, repeated=True)
    assert smallest(large, lambda s: s.packed and s.stride > 6, CONFIG) == Shape(
        batch=2, packed=True, stride=7
    )


def test_draws_follow_the_seed():
    first, again, other = (drawn_shapes(CONFIG, EVERYTHING, 4, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) == 4


@pytest.mark.parametrize(
    ("fails", "least"),
    [
        (lambda s: s.tokens > 64, Shape(tokens=65)),
        (lambda s: s.tokens + sum(s.steps) > 134, Shape(tokens=135)),
        (lambda s: s.padding > 2, Shape(tokens=4, batch=2, padding=3)),
        (lambda s: any(n > 1 for n in s.steps), Shape(steps=(2,))),
        (lambda s: any(t > 1 for t, _, _ in s.grids), Shape(grids=[(2, 2, 2)])),
        (lambda s: len(set(s.grids)) > 1, Shape(grids=[(1, 2, 2), (1, 2, 4)])),
    ],
)
def test_shrinking_finds_the_smallest_shape_in_few_runs(fails, least):
    large = Shape(tokens=131, grids=[(1, 4, 4), (3, 4, 8)], batch=3, padding=40, steps=(1, 5))
    tried = set()
    assert smallest(large, lambda s: tried.add(s) or fails(s), CONFIG) == least
    assert len(tried) < 40


@pytest.mark.parametrize(
    "sizes", [{"tokens": 0}, {"tokens": -1}, {"padding": 1}, {"steps": [0]}, {"tokens": 2**40}]
)
def test_an_impossible_shape_is_refused(sizes):
    with pytest.raises(kimi_ref.InputError):
        Shape(**sizes)
